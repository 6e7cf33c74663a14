"""Meshes, accelerators, and estimates of what fits on them."""
