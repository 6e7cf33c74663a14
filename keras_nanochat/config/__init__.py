"""Dataclasses for models, recipes and flags. They do not import Keras."""
