"""The layers, the backbone and the KV cache."""
