"""Sends a module's causal attention to this package's kernels: Splash on a TPU, cuDNN on a GPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor, fx

from keras_nanochat.backends.jax.attention import compute_attention

MAX_MASKED_BIAS = -1e4  # An additive mask at most this large gives a weight of exactly 0.


@torch.library.custom_op("keras_nanochat::attention", mutates_args=())
def _marker(operands: list[Tensor], is_causal: bool, scale: float, dropout: float) -> Tensor:
    """A graph node that holds torch's result, the query, the key, the value and any mask."""
    return operands[0].clone()


_marker.register_fake(lambda operands, *options: torch.empty_like(operands[0]))


def mark_call(
    result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Returns the `result` of `scaled_dot_product_attention`, marked for `replace_calls`."""
    operands = [x for x in (result, query, key, value, attn_mask) if x is not None]
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return _marker(operands, is_causal, scale, dropout_p)


def replace_calls(graph: fx.GraphModule, is_enabled: bool) -> list[dict[str, Any]]:
    """Replaces each marker with the kernel if possible, or else with torch's explicit matmuls.

    Returns:
        Each call's `location`, and the kernel's `window` or the `reason` why it is not used.
    """
    calls = []
    for node in graph.graph.find_nodes(op="call_function", target=_marker._opoverload):
        (result, *operands), is_causal, scale, dropout = node.args
        window = _find_window(operands, is_causal, dropout) if is_enabled else "it is disabled"
        if isinstance(window, str):
            calls.append({"location": node.stack_trace, "window": None, "reason": window})
            node.replace_all_uses_with(result)
        else:
            calls.append({"location": node.stack_trace, "window": window, "reason": None})
            dtype = str(node.meta["val"].dtype).removeprefix("torch.")
            node.target, node.args = _call_kernel, (operands[:3], scale, window, dtype)
    return calls


def _find_window(operands: list[fx.Node], is_causal: bool, dropout: float) -> int | str:
    """Returns how many earlier tokens a token attends to, or why the kernels do not apply."""
    query, key, value = (node.meta["val"].shape for node in operands[:3])
    if len(query) != 4 or key[:3] != value[:3] or (query[0], query[2]) != (key[0], key[2]):
        return "queries and keys differ in shape"
    if dropout:
        return "it has dropout"
    length = query[2]
    if len(operands) == 3:
        return length - 1 if is_causal else "it is not causal"
    if (mask := _evaluate_constant(operands[3])) is None:
        return "its mask depends on an input or a buffer"
    is_visible, is_hidden = mask, mask == 0
    if mask.is_floating_point():
        is_visible, is_hidden = mask == 0, mask <= MAX_MASKED_BIAS
    window = int(is_visible.reshape(-1, mask.shape[-1])[-1].sum()) - 1
    band = torch.ones(length, length, dtype=torch.bool).tril().triu(-window)
    is_band = window >= 0 and torch.where(band, is_visible, is_hidden).all()
    return window if is_band else "its mask is not a causal window"


def _evaluate_constant(target: fx.Node) -> Tensor | None:
    """Returns the value of a node, or None if it depends on an argument or on random numbers."""

    @functools.cache
    def evaluate_node(node: fx.Node) -> Any:
        if node.op == "placeholder" or is_random(node):
            raise LookupError
        if node.op == "get_attr":
            return getattr(node.graph.owning_module, node.target)
        args, kwargs = fx.map_arg((node.args, node.kwargs), evaluate_node)
        return node.target(*args, **kwargs)

    try:
        return evaluate_node(target)
    except (LookupError, RecursionError):  # Only activations have that many ancestors.
        return None


def is_random(node: fx.Node) -> bool:
    """Returns whether the operator of `node` draws random numbers."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _call_kernel(operands: list[jax.Array], scale: float, window: int, dtype: str) -> jax.Array:
    """The kernels take `[B, T, H, D]` arrays of one head size, and scaled queries."""
    query, key, value = operands
    head_dim = max(key.shape[-1], value.shape[-1])
    operands = [query.astype("float32") * scale, key, value]
    operands = [jnp.pad(x, [(0, 0)] * 3 + [(0, head_dim - x.shape[-1])]) for x in operands]
    query, key, padded_value = (x.astype(dtype).swapaxes(1, 2) for x in operands)
    outputs = compute_attention(query, key, padded_value, window)
    return outputs.swapaxes(1, 2)[..., : value.shape[-1]]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
) -> Tensor:
    """Replaces FlashAttention's CUDA function, for `[B, T, H, D]` tensors. -1 is no limit."""
    offset = k.shape[1] - q.shape[1]  # The last query is aligned with the last key.
    left, right = (k.shape[1] + q.shape[1] if size < 0 else size for size in window_size)
    mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
    mask = mask.tril(offset if causal else offset + right).triu(offset - left)
    heads = (x.transpose(1, 2) for x in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    outputs = attend(*heads, mask, dropout_p, scale=softmax_scale, enable_gqa=True)
    return outputs.transpose(1, 2).contiguous()
