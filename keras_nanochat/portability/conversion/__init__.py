"""Converts a PyTorch module to a Keras model on JAX."""
