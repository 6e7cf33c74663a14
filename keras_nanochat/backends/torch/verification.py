"""Moved to `backends.verification`."""

from keras_nanochat.backends.verification import check_against_reference  # noqa: F401
