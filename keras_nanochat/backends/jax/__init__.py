"""The backend interface on JAX, with its documentation."""
