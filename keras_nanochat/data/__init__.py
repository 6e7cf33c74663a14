"""Datasets, packing and input validation."""

from keras_nanochat.data.pretraining_dataset import Pretraining, pretraining, validation

__all__ = ["Pretraining", "pretraining", "validation"]
