"""What is optional in a model: LoRA, 8-bit weights and matmuls, subclasses and saving."""
