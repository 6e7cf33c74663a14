"""What the device does between two forward passes: sampling, forced tokens and the stop check.

One compiled call repeats this for up to N = `MAX_STEPS` tokens without the host. Every array has a
fixed shape, so no setting causes a recompilation.
"""

from typing import NamedTuple

from keras import ops

from keras_nanochat.backends import Tensor
from keras_nanochat.generation import sampling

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
        min_active_count: The call ends when fewer sequences than this are active.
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
    """

    step: Tensor
    token_ids: Tensor
    positions: Tensor
    is_active: Tensor
    output_ids: Tensor


def advance_state(
    logits: Tensor, state: DecodeState, inputs: DecodeInputs, strategy: Tensor
) -> DecodeState:
    """Returns the state after each active sequence has taken a token from `[B, V]` logits."""
    settings = inputs.temperature, inputs.top_k, inputs.top_p
    token_ids = sampling.sample_tokens(logits, inputs.uniforms[state.step][0], *settings, strategy)
    is_finite, forced_ids = token_ids < logits.shape[1], inputs.forced_ids[state.step][0]
    token_ids = ops.where(is_finite & (forced_ids != NO_TOKEN), forced_ids, token_ids)
    is_output = (ops.arange(MAX_STEPS, dtype="int32")[:, None] == state.step) & state.is_active
    advances = state.is_active & is_finite
    pauses = (token_ids[:, None] == inputs.pause_ids).any(1)
    return DecodeState(
        step=state.step + 1,
        token_ids=ops.where(advances, token_ids, state.token_ids),
        positions=state.positions + advances,
        is_active=advances & ~pauses & (state.step + 1 < inputs.step_limits),
        output_ids=ops.where(is_output, token_ids, state.output_ids),
    )


def should_continue(state: DecodeState, inputs: DecodeInputs) -> Tensor:
    """Returns whether enough sequences are active for another step."""
    return state.is_active.sum() >= inputs.min_active_count
