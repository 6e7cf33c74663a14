"""From logits to tokens. Every setting is a tensor, so a new one compiles nothing."""

import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_nanochat.backends import Tensor, jit

# Sorting a vocabulary takes longer than a small model's step, so fewer candidates are tried first.
CANDIDATE_COUNTS = (64, 1024)
BLOCK_SIZE = 32  # adjacent tokens, which are skipped together if their maximum is too small
MIN_TEMPERATURE = 1e-20  # below it, sampling is greedy
# A record of log probabilities holds the ids of the chosen token and of the `TOP_COUNT` most
# probable tokens, and then their log probabilities. It is float32, which is exact below 2**24.
TOP_COUNT = 20
RECORD_SIZE = 2 * (1 + TOP_COUNT)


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
    sampler = _Sampler(logits, uniforms, temperature, top_k, top_p)
    argmax_ids = _compute_argmax(logits, sampler.max_logits)
    branches = (  # in the order of `Strategy`
        lambda: argmax_ids,
        sampler.draw_unfiltered,
        lambda: sampler.draw_from_candidates(sampler.candidate_counts[0])[0],
        sampler.draw_general,
    )
    sampled_ids = jit.switch_branch(strategy, branches)
    token_ids = ops.where(temperature < MIN_TEMPERATURE, argmax_ids, sampled_ids)
    return ops.where(ops.isfinite(ops.sum(logits, axis=1)), token_ids, logits.shape[1])


class _Sampler:
    """Draws from `[B, V]` logits by inverse transform sampling. Its settings are `[B, 1]`."""

    def __init__(self, logits: Tensor, *settings: Tensor) -> None:
        self.logits, self.max_logits = logits, ops.max(logits, axis=1, keepdims=True)
        self.uniforms, self.temperature, self.top_k, self.top_p = (
            x.reshape(-1, 1) for x in settings
        )
        size = self.vocabulary_size = logits.shape[1]
        self.candidate_counts = [*(count for count in CANDIDATE_COUNTS if count < size), size]

    def compute_weights(self, logits: Tensor) -> Tensor:
        """Returns unnormalized probabilities."""
        return ops.exp((logits - self.max_logits) / self.temperature.clip(MIN_TEMPERATURE))

    def draw_index(self, weights: Tensor) -> Tensor:
        totals = ops.cumsum(weights, axis=1)
        return _count_true(totals < self.uniforms * totals[:, -1:])

    def draw_unfiltered(self) -> Tensor:
        return self.draw_index(self.compute_weights(self.logits)).clip(0, self.vocabulary_size - 1)

    def draw_from_candidates(self, count: int) -> tuple[Tensor, Tensor]:
        """Draws among the top `count` tokens. Also returns whether the filters keep any others."""
        candidates, token_ids = select_top_k(self.logits, count)
        weights = self.compute_weights(candidates)
        total_mass = jit.cond(  # Only `top_p` needs it.
            (self.top_p < 1).any(),
            lambda: self.compute_weights(self.logits).sum(1)[:, None],
            lambda: ops.ones_like(self.max_logits),
        )
        mass_before = (ops.cumsum(weights, axis=1) - weights) / total_mass
        is_kept = ops.arange(count, dtype="int32") < self.top_k
        is_kept = is_kept & ((mass_before < self.top_p) | (self.top_p >= 1))
        rank = ops.minimum(self.draw_index(weights * is_kept), (_count_true(is_kept) - 1).clip(0))
        drawn_ids = ops.take_along_axis(token_ids, rank[:, None], axis=1)[:, 0]
        return ops.cast(drawn_ids, "int32"), is_kept[:, -1:] & (self.top_k > count)

    def draw_general(self) -> Tensor:
        """Draws under any settings, from more candidates as long as a sequence needs them."""
        is_filtered = (self.top_k < self.vocabulary_size) | (self.top_p < 1)
        is_filtered = is_filtered & (self.temperature >= MIN_TEMPERATURE)
        result = self.draw_from_candidates(self.candidate_counts[0])
        for count in self.candidate_counts[1:]:
            draw_again = functools.partial(self.draw_from_candidates, count)
            result = jit.cond((result[1] & is_filtered).any(), draw_again, lambda x=result: x)
        return ops.where(is_filtered[:, 0], result[0], self.draw_unfiltered())


def score_targets(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each target's loss under `[N, V]` logits, and whether it is the argmax."""
    target_logits = ops.take_along_axis(logits, targets[:, None], axis=1)[:, 0]
    argmax_ids = _compute_argmax(logits, ops.max(logits, axis=1, keepdims=True))
    return ops.logsumexp(logits, axis=1) - target_logits, argmax_ids == targets


def compute_logprob_records(logits: Tensor, token_ids: Tensor) -> Tensor:
    """Returns the `[B, RECORD_SIZE]` records of `[B]` tokens, chosen from `[B, V]` logits."""
    _, top_ids = select_top_k(logits, TOP_COUNT)
    ids = ops.concatenate([token_ids[:, None], ops.cast(top_ids, token_ids.dtype)], axis=1)
    logprobs = ops.take_along_axis(logits, ids, axis=1) - ops.logsumexp(logits, axis=1)[:, None]
    return ops.concatenate([ops.cast(ids, "float32"), logprobs], axis=1)


def parse_record(record: np.ndarray, top_count: int) -> list[tuple[int, float]]:
    """Returns (id, log probability) of the chosen token, and then of the most probable tokens."""
    ids, logprobs = record.reshape(2, -1)[:, : 1 + top_count].tolist()
    return list(zip(map(int, ids), logprobs, strict=True))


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
