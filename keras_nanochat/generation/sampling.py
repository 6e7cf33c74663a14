"""From logits to tokens. Every setting is a tensor, so a new one compiles nothing."""

import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from keras_nanochat.backends import Tensor, jit

# Sorting a vocabulary takes longer than a small model's step, so fewer candidates are tried first.
CANDIDATE_COUNTS = (64, 1024)
BLOCK_SIZE = 32  # adjacent tokens, which are skipped together if their maximum is too small
MIN_TEMPERATURE = 1e-20  # below it, sampling is greedy


class SamplingParameters(NamedTuple):
    """One sequence's settings. `top_k` of the vocabulary size and `top_p=1` filter nothing."""

    temperature: float
    top_k: int
    top_p: float


class Strategy(enum.IntEnum):
    """How much work a batch's settings need. It does not affect which tokens are drawn."""

    GREEDY = 0
    UNFILTERED = 1
    SMALL_TOP_K = 2
    GENERAL = 3


def select_strategy(parameters: Sequence[SamplingParameters], vocabulary_size: int) -> Strategy:
    """Returns the cheapest strategy that serves all of `parameters`."""
    sampled = [p for p in parameters if p.temperature >= MIN_TEMPERATURE]
    if not sampled:
        return Strategy.GREEDY
    if all(p.top_k >= vocabulary_size and p.top_p >= 1 for p in sampled):
        return Strategy.UNFILTERED
    if all(p.top_k <= min(CANDIDATE_COUNTS[0], vocabulary_size - 1) for p in sampled):
        return Strategy.SMALL_TOP_K
    return Strategy.GENERAL


def sample_tokens(
    logits: Tensor,
    uniforms: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    strategy: Tensor = Strategy.GENERAL,
) -> Tensor:
    """Returns a token for each sequence's `[B, V]` logits, or V where they are not finite.

    The token depends only on the sequence's logits, settings and number in (0, 1], and not on its
    batch. As in keras-hub, `top_p` is a fraction of the whole vocabulary's probability, whatever
    `top_k` is. The settings are `[B]` tensors or scalars.
    """
    vocabulary_size = logits.shape[1]
    max_logits = ops.max(logits, axis=1, keepdims=True)
    temperature, top_k, top_p = (x.reshape(-1, 1) for x in (temperature, top_k, top_p))
    is_greedy = temperature < MIN_TEMPERATURE
    is_filtered = ((top_k < vocabulary_size) | (top_p < 1)) & ~is_greedy

    def exponentiate_logits(values: Tensor) -> Tensor:
        return ops.exp((values - max_logits) / temperature.clip(MIN_TEMPERATURE))

    def draw_index(weights: Tensor) -> Tensor:
        totals = ops.cumsum(weights, axis=1)
        return _count_true(totals < uniforms[:, None] * totals[:, -1:])

    def draw_unfiltered() -> Tensor:
        return draw_index(exponentiate_logits(logits)).clip(0, vocabulary_size - 1)

    def draw_filtered(candidate_counts: Sequence[int]) -> Tensor:
        candidates, token_ids = select_top_k(logits, count := candidate_counts[0])
        weights = exponentiate_logits(candidates)
        mass_before = ops.cumsum(weights, axis=1) - weights
        total_mass = jit.select_branch(  # Only `top_p` needs it.
            (top_p < 1).any(),
            lambda: exponentiate_logits(logits).sum(1)[:, None],
            lambda: ops.ones_like(max_logits),
        )
        is_kept = ops.arange(count, dtype="int32") < top_k
        is_kept = is_kept & ((mass_before / total_mass < top_p) | (top_p >= 1))

        def draw_candidate() -> Tensor:
            rank = ops.minimum(draw_index(weights * is_kept), (_count_true(is_kept) - 1).clip(0))
            return ops.cast(ops.take_along_axis(token_ids, rank[:, None], axis=1)[:, 0], "int32")

        if len(candidate_counts) == 1:
            return draw_candidate()
        needs_more = (is_kept[:, -1:] & (top_k > count) & is_filtered).any()
        draw_from_more = functools.partial(draw_filtered, candidate_counts[1:])
        return jit.select_branch(needs_more, draw_from_more, draw_candidate)

    counts = [*(count for count in CANDIDATE_COUNTS if count < vocabulary_size), vocabulary_size]
    argmax = _compute_argmax(logits, max_logits)
    branches = (  # in the order of `Strategy`
        lambda: argmax,
        draw_unfiltered,
        lambda: draw_filtered(counts[:1]),
        lambda: ops.where(is_filtered[:, 0], draw_filtered(counts), draw_unfiltered()),
    )
    token_ids = ops.where(is_greedy[:, 0], argmax, jit.switch_branch(strategy, branches))
    return ops.where(ops.isfinite(ops.sum(logits, axis=1)), token_ids, vocabulary_size)


def score_targets(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each target's loss under `[N, V]` logits, and whether it is the argmax."""
    target_logits = ops.take_along_axis(logits, targets[:, None], axis=1)[:, 0]
    argmax_ids = _compute_argmax(logits, ops.max(logits, axis=1, keepdims=True))
    return ops.logsumexp(logits, axis=1) - target_logits, argmax_ids == targets


def select_top_k(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Computes `top_k` within the `count` blocks of the largest maxima, which hold all results."""
    batch_size, size = values.shape
    if size < 4 * count * BLOCK_SIZE:
        return ops.top_k(values, count)
    padded = ops.pad(values, [(0, 0), (0, -size % BLOCK_SIZE)], constant_values=-math.inf)
    blocks = ops.reshape(padded, (batch_size, -1, BLOCK_SIZE))
    # Sorted, so that ties keep their order.
    block_indices = ops.sort(ops.top_k(ops.max(blocks, axis=2), count)[1])
    candidates = blocks[ops.arange(batch_size, dtype="int32")[:, None], block_indices]
    top_values, indices = ops.top_k(ops.reshape(candidates, (batch_size, -1)), count)
    blocks = ops.take_along_axis(block_indices, indices // BLOCK_SIZE, axis=1)
    return top_values, blocks * BLOCK_SIZE + indices % BLOCK_SIZE


def _count_true(flags: Tensor) -> Tensor:
    return ops.cast(ops.sum(flags, axis=1), "int32")


def _compute_argmax(logits: Tensor, max_logits: Tensor) -> Tensor:
    """Replaces `ops.argmax`, which on a CPU is several times slower."""
    size = logits.shape[1]
    return ops.min(ops.where(logits == max_logits, ops.arange(size, dtype="int32"), size), axis=1)
