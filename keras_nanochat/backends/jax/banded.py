"""Attention from plain matmuls on blocks of queries, so that its cost follows the window size."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from keras_nanochat.backends.common import Tensor, split_query_blocks
from keras_nanochat.backends.jax.matmul import (
    compute_matmul,
    compute_rounded_matmul,
    force_row_major,
)


def compute_banded_attention(
    query: Tensor, key: Tensor, value: Tensor, window: int, document_ids: Tensor = None
) -> Tensor:
    """Computes causal attention of scaled `[B, T, H, D]` queries over `[B, T, K, D]` keys."""
    group_size = query.shape[2] // key.shape[2]
    key, value = (jnp.repeat(x, group_size, axis=2) for x in (key, value))
    operands = (x.swapaxes(1, 2) for x in (query, key, value))
    return _compute_attention(*operands, document_ids, window).swapaxes(1, 2)


def _multiply(left: Tensor, right: Tensor, transpose_right: bool = False) -> Tensor:
    """Returns float32, rounded to float16 for such operands. bfloat16 would round too much."""
    matmul = compute_rounded_matmul if left.dtype == jnp.float16 else compute_matmul
    return matmul(left, right, transpose_right).astype(jnp.float32)


def _iterate_block_scores(
    query: Tensor, key: Tensor, document_ids: Tensor, window: int
) -> Iterator[tuple]:
    """Yields each block's slice of queries, slice of keys and masked scores."""
    for queries, keys in split_query_blocks(query.shape[2], window):
        positions = jnp.arange(queries.start, queries.stop)
        distance = positions[:, None] - jnp.arange(keys.start, keys.stop)
        scores = _multiply(query[:, :, queries], key[:, :, keys], transpose_right=True)
        visible = (distance >= 0) & (distance <= window)
        if document_ids is not None:
            visible &= document_ids[:, None, queries, None] == document_ids[:, None, None, keys]
        yield queries, keys, jnp.where(visible, scores, -jnp.inf)


def _compute_forward(
    query: Tensor, key: Tensor, value: Tensor, document_ids: Tensor, window: int
) -> tuple:
    outputs, log_sums = [], []
    for _, keys, scores in _iterate_block_scores(query, key, document_ids, window):
        max_scores = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - max_scores)
        total = weights.sum(-1, keepdims=True)
        outputs.append(compute_matmul(weights.astype(value.dtype), value[:, :, keys]) / total)
        log_sums.append(max_scores + jnp.log(total))
    output = jnp.concatenate(outputs, axis=2).astype(value.dtype)
    return output, (query, key, value, document_ids, output, jnp.concatenate(log_sums, axis=2))


def _compute_backward(window: int, residuals: tuple, d_output: Tensor) -> tuple:
    """Recomputes the weights as FlashAttention does (arXiv:2205.14135), and so stores none."""
    query, key, value, document_ids, output, log_sum = residuals
    dtype = query.dtype
    # The barrier stops XLA from sharing the scores with the forward pass, which would keep them.
    query, d_output = jax.lax.optimization_barrier((query, d_output))
    offset = (d_output.astype(jnp.float32) * output).sum(-1, keepdims=True)
    d_query = []
    d_key = d_value = jnp.zeros(key.mT.shape, jnp.float32)  # [B, H, D, T]
    for queries, keys, scores in _iterate_block_scores(query, key, document_ids, window):
        weights = jnp.exp(scores - log_sum[:, :, queries])
        d_weights = _multiply(d_output[:, :, queries], value[:, :, keys], transpose_right=True)
        d_scores = (weights * (d_weights - offset[:, :, queries])).astype(dtype)
        d_query.append(_multiply(d_scores, key[:, :, keys]))
        padding = [(0, 0)] * 3 + [(keys.start, key.shape[2] - keys.stop)]
        d_key += jnp.pad(_multiply(query[:, :, queries].mT, d_scores), padding)
        d_value += jnp.pad(_multiply(d_output[:, :, queries].mT, weights.astype(dtype)), padding)
    # XLA would fold these transposes into a single block's matmuls, and then have no fast kernel.
    d_key, d_value = (force_row_major(x.astype(dtype)).mT for x in (d_key, d_value))
    return jnp.concatenate(d_query, axis=2).astype(dtype), d_key, d_value, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _compute_attention(
    query: Tensor, key: Tensor, value: Tensor, document_ids: Tensor, window: int
) -> Tensor:
    return _compute_forward(query, key, value, document_ids, window)[0]


_compute_attention.defvjp(_compute_forward, _compute_backward)
