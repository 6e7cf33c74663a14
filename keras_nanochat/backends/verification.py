"""Reference results, and the comparison of a device's fast path with them on first use."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_nanochat.backends.common import Tensor

MAX_RELATIVE_ERROR = 0.1  # well above bfloat16's rounding over many layers, and FP8's 0.06


def compute_relative_error(actual: Any, expected: Any) -> float:
    """Returns the largest error over two trees of tensors, relative to the norm of `expected`.

    A reference that is not finite is skipped: the caller reports non-finite weights itself.
    """
    errors = [0.0]
    for pair in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        result, reference = (ops.convert_to_numpy(ops.cast(x, "float32")) for x in pair)
        if np.isfinite(norm := np.linalg.norm(reference)):
            errors.append(float(np.linalg.norm(result - reference) / max(norm, 1e-30)))
    return float(np.max(errors))


def check_against_reference(
    name: str, actual: Any, expected: Any, fix: str = "Use KERAS_BACKEND=jax or another torch"
) -> None:
    """Raises RuntimeError, which suggests `fix`, if the relative error is too large."""
    if not (error := compute_relative_error(actual, expected)) <= MAX_RELATIVE_ERROR:
        raise RuntimeError(
            f"{name} differs from the reference path by {error:.2g} of its norm on this device. "
            f"{fix}, and report this with the output of `keras-nanochat doctor`."
        )


def compute_reference_attention(
    query: Tensor, key: Tensor, value: Tensor, window: int, document_ids: Tensor = None
) -> Tensor:
    """Computes `compute_attention`'s result from the full score matrix, for any sequence length."""
    positions = ops.arange(query.shape[1], dtype="int32")
    distances = positions[:, None] - positions
    is_visible = (distances >= 0) & (distances <= window)
    if document_ids is not None:
        is_visible = is_visible & (document_ids[:, None, :, None] == document_ids[:, None, None])
    key, value = (ops.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    scores = ops.where(is_visible, ops.einsum("bthd,bshd->bhts", query, key), -1e30)
    return ops.einsum("bhts,bshd->bthd", ops.softmax(scores), value)
