"""The backend interface on torch. `backends.protocol` documents it."""
