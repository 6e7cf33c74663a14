"""`port`: runs a PyTorch model as XLA would, and locates what stalls, recompiles or differs."""
