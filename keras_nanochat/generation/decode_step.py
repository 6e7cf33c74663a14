"""The decode loop: a forward pass, sampling, forced tokens and the stop check, for each token.

One compiled call runs up to N = `MAX_STEPS` steps without the host. Every array has a fixed shape,
so no setting causes a recompilation.
"""

from typing import Any, NamedTuple

from keras import ops

from keras_nanochat.backends import Tensor, jit
from keras_nanochat.backends.common import Function
from keras_nanochat.generation import sampling
from keras_nanochat.model.kv_cache import KVCache

MAX_STEPS = 16
NO_TOKEN = -1


class DecodeInputs(NamedTuple):
    """The inputs of one call, for B batch slots.

    Attributes:
        uniforms: `[N, B]` random numbers in (0, 1], from each sequence's own generator.
        forced_ids: `[N, B]` tokens that replace the sampled ones, or `NO_TOKEN`.
        step_limits: `[B]` maximum token counts.
        pause_ids: `[B, P]` tokens after which a sequence waits for the host, or `NO_TOKEN`.
        temperature: `[B]`, as are `top_k` and `top_p`.
        min_active_count: The call may end when fewer sequences than this are active.
    """

    uniforms: Tensor
    forced_ids: Tensor
    step_limits: Tensor
    pause_ids: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_active_count: Tensor


class DecodeState(NamedTuple):
    """What changes from one step to the next, apart from the KV cache.

    Attributes:
        step: `[1]` count of completed steps.
        token_ids: `[B]` last tokens, which the model has yet to process.
        positions: `[B]` positions of those tokens.
        is_active: `[B]`. An inactive sequence only rewrites the cache entry of its last token.
        output_ids: `[N, B]` new tokens, or `NO_TOKEN`. The vocabulary size marks non-finite logits.
        logprob_records: `[N, B, R]` records of log probabilities. R = 0 skips them.
    """

    step: Tensor
    token_ids: Tensor
    positions: Tensor
    is_active: Tensor
    output_ids: Tensor
    logprob_records: Tensor


def compile_decode_loop(compute_next_logits: Function) -> Function:
    """Returns a function that repeats `decode_token` on the device. See `jit_loop`."""
    advance_state = jit.fuse_kernels(compute_next_state)

    def decode_token(
        weights: Any, cache: KVCache, state: DecodeState, inputs: DecodeInputs, strategy: Tensor
    ) -> tuple[DecodeState, KVCache]:
        logits, cache = compute_next_logits(weights, cache, state.token_ids, state.positions)
        return advance_state(logits, state, inputs, strategy), cache

    def should_continue(state: DecodeState, inputs: DecodeInputs) -> Tensor:
        return state.is_active.sum() >= inputs.min_active_count

    return jit.jit_loop(decode_token, should_continue, MAX_STEPS)


def compute_next_state(
    logits: Tensor, state: DecodeState, inputs: DecodeInputs, strategy: Tensor
) -> DecodeState:
    """Returns the state after each active sequence has taken a token from `[B, V]` logits."""
    settings = inputs.temperature, inputs.top_k, inputs.top_p
    token_ids = sampling.sample_tokens(logits, inputs.uniforms[state.step][0], *settings, strategy)
    is_finite, forced_ids = token_ids < logits.shape[1], inputs.forced_ids[state.step][0]
    token_ids = ops.where(is_finite & (forced_ids != NO_TOKEN), forced_ids, token_ids)
    advances = state.is_active & is_finite
    pauses = (token_ids[:, None] == inputs.pause_ids).any(1)
    next_ids = ops.where(advances, token_ids, state.token_ids)
    is_output = (ops.arange(MAX_STEPS, dtype="int32")[:, None] == state.step) & state.is_active
    records = state.logprob_records
    if records.shape[2]:
        new_records = sampling.compute_logprob_records(logits, next_ids)
        records = ops.where(is_output[:, :, None], new_records, records)
    return DecodeState(
        step=state.step + 1,
        token_ids=next_ids,
        positions=state.positions + advances,
        is_active=advances & ~pauses & (state.step + 1 < inputs.step_limits),
        output_ids=ops.where(is_output, token_ids, state.output_ids),
        logprob_records=records,
    )
