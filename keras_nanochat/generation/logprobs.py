"""Records of log probabilities, for the server's `logprobs` option.

A record holds 1 + K token ids and then their log probabilities: the chosen token's, and the K most
probable tokens'. Its dtype is float32, which represents ids below 2**24 exactly.
"""

import numpy as np
from keras import ops

from keras_nanochat.backends import Tensor
from keras_nanochat.generation import sampling

TOP_COUNT = 20  # K
RECORD_SIZE = 2 * (1 + TOP_COUNT)


def compute_records(logits: Tensor, token_ids: Tensor) -> Tensor:
    """Returns the `[B, RECORD_SIZE]` records of `[B]` tokens, chosen from `[B, V]` logits."""
    _, top_ids = sampling.select_top_k(logits, TOP_COUNT)
    ids = ops.concatenate([token_ids[:, None], ops.cast(top_ids, token_ids.dtype)], axis=1)
    logprobs = ops.take_along_axis(logits, ids, axis=1) - ops.logsumexp(logits, axis=1)[:, None]
    return ops.concatenate([ops.cast(ids, "float32"), logprobs], axis=1)


def parse_record(record: np.ndarray, top_count: int) -> list[tuple[int, float]]:
    """Returns (id, log probability) of the chosen token, and then of the most probable tokens."""
    ids, logprobs = record.reshape(2, -1)[:, : 1 + top_count].tolist()
    return list(zip(map(int, ids), logprobs, strict=True))
