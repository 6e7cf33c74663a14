"""Comparing a GPU-only fast path with its reference path, on first use."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

MAX_RELATIVE_ERROR = 0.1  # well above bfloat16's rounding over many layers


def check_against_reference(name: str, actual: Any, expected: Any) -> None:
    """Raises RuntimeError if a tensor of `actual` differs from that of `expected`.

    NaN passes, because the caller reports non-finite weights with a better message.
    """
    for result, reference in zip(*map(pytree.tree_leaves, (actual, expected)), strict=True):
        result, reference = result.detach().float(), reference.detach().float()
        error = torch.dist(result, reference)
        if error > MAX_RELATIVE_ERROR * reference.norm():
            raise RuntimeError(
                f"{name} differs from the reference path by {error / reference.norm():.2g} of its "
                f"norm on torch {torch.__version__}. Use KERAS_BACKEND=jax or another release of "
                "torch, and report this with the output of `keras-nanochat doctor`."
            )
