"""The backend interface on torch. `backends.jax` documents it."""
