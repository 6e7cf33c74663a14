"""Support for users' subclasses of the backbone: checks, sizes and lookup by name."""

import collections
import functools
import math
from collections.abc import Iterator
from typing import NoReturn

import keras

from keras_nanochat.backends import keras_compat
from keras_nanochat.config.architecture import Architecture
from keras_nanochat.model.base import BaseBackbone

BASE_CLASS_NAME = "keras_nanochat>NanochatBackbone"


def _reject_direct_call(path: str, *args: object, **kwargs: object) -> NoReturn:
    raise ValueError(
        f"{path} was called as `dense(x)`. Use `linear(dense, x)`: decoding passes kernels only "
        "through the layer's `linear` argument."
    )


def check_custom_layers(backbone: BaseBackbone) -> None:
    """Raises ValueError for layers that training, saving or decoding would get wrong."""
    for path, count in collections.Counter(weight.path for weight in backbone.weights).items():
        if count > 1:
            raise ValueError(
                f"{count} weights have the path {path}, and would be used as one. Give each weight "
                "and sublayer its own name, and build none in `__init__`."
            )
    for parent in (*backbone.transformer_layers, backbone.exit):
        for layer in keras_compat.flatten_layers(parent):
            if not layer.built and type(layer).build is not keras.Layer.build:
                raise ValueError(
                    f"The layer {layer.name!r} in {parent.name} is not built, so its weights would "
                    "not be trained or saved. Call its `build` where you create it."
                )
            if not isinstance(layer, keras.layers.Dense):
                continue
            if layer.use_bias or layer.activation is not keras.activations.linear:
                raise ValueError(
                    f"{layer.path} has a bias or an activation, which `linear` does not apply. "
                    "Create it with `add_dense`, and apply those yourself."
                )
            if parent is not backbone.exit:
                layer.call = functools.partial(_reject_direct_call, layer.path)
            elif layer is not backbone.exit.head:
                raise ValueError(
                    f"{layer.path} is a Dense in the exit layer, which has no `linear` argument "
                    "for decoding to pass its kernel through. Use `add_weight` and `ops.matmul`."
                )


def measure_architecture(backbone: BaseBackbone) -> Architecture:
    """Returns the backbone's architecture, with sizes counted from its weights.

    FLOPs assume that each token is multiplied once by each kernel of the transformer layers.
    """
    weights = [weight for layer in backbone.transformer_layers for weight in layer.weights]
    kernel_parameters = sum(math.prod(x.shape) for x in weights if x.name == "kernel")
    return backbone.architecture.with_measured_sizes(backbone.count_params(), kernel_parameters)


def _iterate_subclasses[T](cls: type[T]) -> Iterator[type[T]]:
    """Yields `cls`, and then its subclasses. A redefined class precedes its earlier version."""
    yield cls
    for subclass in reversed(cls.__subclasses__()):
        yield from _iterate_subclasses(subclass)


def find_backbone_class(cls: type[BaseBackbone], registered_name: str | None) -> type[BaseBackbone]:
    """Returns the class that a preset names, among those already defined. It imports nothing."""
    get_name, name = keras.saving.get_registered_name, registered_name or BASE_CLASS_NAME
    base_class = next(x for x in cls.__mro__ if get_name(x) == BASE_CLASS_NAME)
    for candidate in (*_iterate_subclasses(cls), *_iterate_subclasses(base_class)):
        if get_name(candidate) == name:
            return candidate
    raise ValueError(
        f"The model is a custom subclass, {name!r}, which this process has not defined. Loading "
        "never runs a preset's code: import the file that defines the class first, or pass "
        "`--import-file FILE.py` on the command line."
    )
