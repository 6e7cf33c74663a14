"""Support for users' subclasses of the backbone: checks, sizes and lookup by name."""

import collections
import functools
import math
import os
import sys
from collections.abc import Iterator, Mapping
from typing import NoReturn

import keras

from keras_nanochat.backends import keras_compat
from keras_nanochat.config.architecture import Architecture
from keras_nanochat.model.base import BaseBackbone
from keras_nanochat.utils.code_hash import PYTHON_TAG, compute_code_hash
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.logging import logger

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


def describe_origin(cls: type[BaseBackbone]) -> dict[str, str | None]:
    """Returns what a stored model records to tell `cls` from other classes of its name."""
    path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    file_hash = path and compute_fingerprint([os.fsencode(os.path.realpath(path))])
    code_hash = compute_code_hash(cls)
    return {"python": PYTHON_TAG, "module": cls.__module__, "file": file_hash, "code": code_hash}


def find_backbone_class(
    cls: type[BaseBackbone], registered_name: str | None, origin: Mapping[str, str | None]
) -> type[BaseBackbone]:
    """Returns the class of a stored model, among those already defined. It imports nothing.

    That is `cls` if it has the stored name, or else the class of that name whose code or, failing
    that, whose file is the one in `origin`.
    """
    get_name, name = keras.saving.get_registered_name, registered_name or BASE_CLASS_NAME
    base_class = next(x for x in cls.__mro__ if get_name(x) == BASE_CLASS_NAME)
    if name in (get_name(cls), BASE_CLASS_NAME):
        return cls if name == get_name(cls) else base_class
    classes: Iterator[type[BaseBackbone]] = _iterate_subclasses(base_class)
    candidates = [candidate for candidate in classes if get_name(candidate) == name]
    # Code hashes differ between Python versions, and release 0.3.0 stored at most the module.
    is_comparable = origin.get("python") == PYTHON_TAG
    for key in ("code", "file") if is_comparable else ("module",):
        for candidate in candidates:
            if describe_origin(candidate)[key] == origin.get(key):
                if key == "file":
                    logger.warning(f"The code of {name} has changed since this model was saved.")
                return candidate
    modules = sorted({candidate.__module__ for candidate in candidates})
    if len(modules) == 1 and not is_comparable and origin.get("module") in (None, "__main__"):
        return candidates[0]
    others = f" The class of that name in {', '.join(modules)} is another one." if modules else ""
    raise ValueError(
        f"The model is a custom subclass, {name!r}, which this process has not defined.{others} "
        f"Loading never runs a preset's code: import {origin.get('module') or 'its module'} first, "
        "pass `--import-file FILE.py` on the command line, or call the class's own `from_preset`."
    )
