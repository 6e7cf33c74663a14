"""The flags of every command, as dataclasses. This package does not import Keras."""
