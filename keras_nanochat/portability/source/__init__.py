"""`check`: static analysis of PyTorch code for XLA incompatibilities."""
