"""A variant of the decode step that also records log probabilities.

It is compiled apart from the default step, which therefore does none of this work. In its state,
`output_ids` is `[N, B, RECORD_SIZE]` float32, which represents ids below 2**24 exactly. A record
holds 1 + K ids and then their log probabilities: the new token's, and the K most probable tokens'.
"""

import numpy as np
from keras import ops

from keras_nanochat.backends import Tensor
from keras_nanochat.generation import decode_step, sampling
from keras_nanochat.generation.decode_step import MAX_STEPS, DecodeInputs, DecodeState

TOP_COUNT = 20  # K
RECORD_SIZE = 2 * (1 + TOP_COUNT)


def widen_state(state: DecodeState) -> DecodeState:
    """Returns a new call's state, on the host, with a record for each output id."""
    records = np.repeat(state.output_ids[:, :, None].astype("float32"), RECORD_SIZE, axis=2)
    return state._replace(output_ids=records)


def advance_state(
    logits: Tensor, state: DecodeState, inputs: DecodeInputs, strategy: Tensor
) -> DecodeState:
    """Like `decode_step.advance_state`, for a widened state."""
    records = state.output_ids
    narrow_state = state._replace(output_ids=ops.cast(records[:, :, 0], "int32"))
    next_state = decode_step.advance_state(logits, narrow_state, inputs, strategy)
    top_logits, top_ids = sampling.select_top_k(logits, TOP_COUNT)
    token_logits = ops.take_along_axis(logits, next_state.token_ids[:, None], axis=1)
    logprobs = ops.concatenate([token_logits, top_logits], 1) - ops.logsumexp(logits, 1)[:, None]
    ids = next_state.output_ids[state.step][0][:, None], top_ids
    record = ops.concatenate([*(ops.cast(x, "float32") for x in ids), logprobs], axis=1)
    is_output = (ops.arange(MAX_STEPS, dtype="int32")[:, None] == state.step) & state.is_active
    return next_state._replace(output_ids=ops.where(is_output[:, :, None], record, records))


def parse_record(record: np.ndarray, top_count: int) -> list[tuple[int, float]]:
    """Returns (id, log probability) of the new token, and then of the most probable tokens."""
    ids, logprobs = record.reshape(2, -1)[:, : 1 + top_count].tolist()
    return list(zip(map(int, ids), logprobs, strict=True))
