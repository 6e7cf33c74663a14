"""Support for users' subclasses of the backbone: checks, sizes and lookup by name."""

import collections
import functools
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import keras
import numpy as np

from keras_nanochat import backends
from keras_nanochat.backends import Tensor, keras_compat
from keras_nanochat.config.architecture import Architecture
from keras_nanochat.model import kv_cache
from keras_nanochat.model.base import BaseBackbone
from keras_nanochat.model.ops import cast_to_float32, gather_embeddings
from keras_nanochat.utils.hashing import PYTHON_TAG, compute_code_hash, compute_fingerprint
from keras_nanochat.utils.logging import logger

BASE_CLASS_NAME = "keras_nanochat>NanochatBackbone"
KERNEL_STACK_PATH = re.compile(r"transformer_layer_\d+/(?!.*conv).*(expert|kernel$)")
# An odd chunk size splits every aligned block of positions that a layer might pool.
CHECK_LENGTH, CHUNK_SIZE, CHECK_ID_COUNT = 63, 7, 64
# Relative errors. Accelerators round the operands of a float32 matmul.
FLOAT32_TOLERANCE, ROUNDED_TOLERANCE = 1e-4, 2e-2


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


def check_position_mixing(backbone: BaseBackbone) -> None:
    """Rejects a model that reads future tokens, and tests whether the KV cache reproduces it.

    The check uses random weights, because zero projections would hide what a layer computes.
    """
    architecture, dtype = backbone.architecture, backbone.compute_dtype
    rng = np.random.default_rng(0)
    weights, values = zip(*_draw_weights(backbone, rng), strict=True)

    @backends.jit.jit_function
    def run_backbone(values: tuple, ids: Tensor, cache: Any, starts: Tensor) -> tuple:
        with keras.StatelessScope() as scope:
            for update in zip(weights, values, strict=True):
                scope.add_update(update)
            if cache is not None:
                hidden, cache = backbone.compute_cached_hidden_states(ids, cache, starts)
            else:
                embeddings = [gather_embeddings(x, ids, dtype) for x in backbone.embedding_tables]
                hidden = backbone.compute_hidden_states(embeddings, token_ids=ids)
        return backends.jit.replicate_array(cast_to_float32(hidden)), cache

    def compute_error(actual: Tensor, expected: Tensor) -> float:
        actual, expected = map(keras.ops.convert_to_numpy, (actual, expected))
        return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))

    length = min(CHECK_LENGTH, architecture.max_sequence_length)
    id_count = min(CHECK_ID_COUNT, architecture.vocabulary_size)
    ids = rng.integers(id_count, size=(1, length), dtype="int32")
    expected = run_backbone(values, ids, None, None)[0]
    for split in range(1, length, 3 * CHUNK_SIZE):
        other_ids = np.concatenate([ids[:, :split], (ids[:, split:] + 1) % id_count], axis=1)
        hidden = run_backbone(values, other_ids, None, None)[0]
        if compute_error(hidden[:, :split], expected[:, :split]) > FLOAT32_TOLERANCE:
            raise ValueError(
                f"{type(backbone).__name__} reads future tokens: its outputs before position "
                f"{split} change with the tokens from there on. Make each layer causal."
            )
    try:
        sizes = kv_cache.compute_buffer_sizes(architecture, length)
        cache, chunks = kv_cache.allocate_cache(architecture, 1, sizes, dtype), []
        for start in range(0, length, CHUNK_SIZE):
            chunk_ids, starts = ids[:, start : start + CHUNK_SIZE], np.array([start], "int32")
            hidden, cache = run_backbone(values, chunk_ids, cache, starts)
            chunks.append(hidden)
        error = compute_error(keras.ops.concatenate(chunks, axis=1), expected)
        reason = f"differs from its forward pass by {error:.1e}"
    except Exception as exception:  # A custom layer may fail in any way.
        error, reason = math.inf, f"fails ({str(exception).strip()[:200]})"
    is_float32 = dtype == "float32" and backends.devices.get_device_info().platform == "cpu"
    backbone.supports_kv_cache = error <= (FLOAT32_TOLERANCE if is_float32 else ROUNDED_TOLERANCE)
    if not backbone.supports_kv_cache:
        logger.warning(
            f"With the KV cache, {type(backbone).__name__} {reason}, so it decodes without the "
            "cache, more slowly. To use the cache, mix positions only through one `attend` call."
        )


def _draw_weights(backbone: BaseBackbone, rng: np.random.Generator) -> Iterator[tuple]:
    """Yields `(weight, random value)`, without the head and most of the tables' rows."""
    state_paths = {weight.path for weight in keras_compat.get_state_weights(backbone)}
    table_paths = {table.embeddings.path for table in backbone.embedding_tables}
    for weight in backbone.weights:
        shape = (CHECK_ID_COUNT, weight.shape[1]) if weight.path in table_paths else weight.shape
        if weight.path in state_paths:
            yield weight, weight.value
        elif len(shape) < 2:
            yield weight, keras.ops.array(rng.uniform(0.5, 1.5, shape), weight.dtype)
        elif "exit/head/" not in weight.path:
            yield weight, keras.ops.array(rng.normal(0, shape[-2] ** -0.5, shape), weight.dtype)


def measure_architecture(backbone: BaseBackbone) -> Architecture:
    """Returns the backbone's architecture, with sizes counted from its weights.

    A kernel's parameter costs 6 FLOPs per token, unless its layer sets `flops_per_token`.
    """

    def count_kernel_parameters(layer: keras.Layer) -> int:
        shapes = {weight.path: weight.shape for weight in layer.weights}
        paths = [x for x in shapes if x.endswith("/kernel") or is_kernel_stack(x, shapes[x])]
        return sum(math.prod(shapes[path]) for path in paths)

    layers = [x for x in keras_compat.flatten_layers(backbone) if hasattr(x, "flops_per_token")]
    added_flops = sum(x.flops_per_token - 6 * count_kernel_parameters(x) for x in layers)
    kernel_parameters = sum(map(count_kernel_parameters, backbone.transformer_layers))
    sizes = backbone.count_params(), kernel_parameters, added_flops
    return backbone.architecture.with_measured_sizes(*sizes)


def is_kernel_stack(path: str, shape: Sequence[int]) -> bool:
    """Returns whether a weight is a stack of kernels, `[experts, in, out]`."""
    return len(shape) == 3 and min(shape[1:]) > 1 and bool(KERNEL_STACK_PATH.search(path))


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
