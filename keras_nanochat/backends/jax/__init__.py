"""The backend interface on JAX. `backends.protocol` documents it."""
