"""Helpers that any package may import. They do not import Keras."""
