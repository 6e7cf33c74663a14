"""The dataset interface of `fit`, and operations on its batches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import keras
import numpy as np

# Keras's `(x, y, sample_weight)`, where `x` has "token_ids" and "padding_mask".
type TrainingBatch = tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]
type DatasetState = dict[int, dict[str, Any]]  # the packer state of each local stream


class BatchDataset(Protocol):
    """A deterministic series of batches that continues from one epoch to the next.

    Attributes:
        steps_per_epoch: Batches in an epoch, or 0 if the data is infinite.
        batch_shape: `(batch_size, sequence_length)`. Smaller batches are padded to it.
        on_policy: Whether a batch depends on the weights, so that it cannot be prefetched.
        is_chat_data: Whether the batches hold conversations, in which many targets are masked.
        is_replicated: Whether every process yields the global batch, and not its own shard.
        local_streams: The keys of `get_state` on this process.
    """

    steps_per_epoch: int
    batch_shape: tuple[int, int]
    on_policy: bool = False
    is_chat_data: bool = False
    is_replicated: bool = False
    local_streams: Sequence[int] = ()

    def iterate_batches(
        self, start_step: int = 0, state: DatasetState | None = None
    ) -> Iterator[TrainingBatch]:
        """Yields the batches from index `start_step`, where `state` is `get_state(start_step)`."""

    def get_state(self, step: int) -> DatasetState:
        """Returns the state needed to resume after `step` batches, apart from `step` itself."""
        return {}

    def get_resume_config(self) -> Mapping[str, object]:
        """Returns the values that determine the batches, which must not change on resume."""


def build_batch(ids: np.ndarray, sample_weights: np.ndarray) -> TrainingBatch:
    """Returns a batch from `[B, T + 1]` token ids and the `[B, T]` weights of their targets."""
    padding_mask = np.logical_or.accumulate(sample_weights[:, ::-1] != 0, axis=1)[:, ::-1]
    return {"token_ids": ids[:, :-1], "padding_mask": padding_mask}, ids[:, 1:], sample_weights


def pad_batch(batch: TrainingBatch, batch_size: int) -> TrainingBatch:
    """Returns `batch` with at least `batch_size` sequences. Added ones are masked."""
    if (padding_count := batch_size - len(batch[1])) <= 0:
        return batch
    return keras.tree.map_structure(lambda x: np.pad(x, [(0, padding_count), (0, 0)]), batch)
