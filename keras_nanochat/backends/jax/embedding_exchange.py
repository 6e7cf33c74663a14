"""Lookups in embedding tables whose columns are sharded over the replicas, inside `shard_map`.

The tables are never gathered. Each replica looks up its columns for all replicas' tokens, and one
all-to-all delivers them. The local shards are concatenated once a step, so that a micro-batch has
one gather, one scatter and one collective in each direction, whatever the number of tables.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from keras_nanochat.backends.common import Tensor

LANE_COUNT = 128  # A TPU gathers and scatters fastest in rows of a multiple of this.


def _concatenate_columns(arrays: Sequence[Tensor]) -> Tensor:
    padding = -sum(x.shape[-1] for x in arrays) % LANE_COUNT
    zeros = jnp.zeros((*arrays[0].shape[:-1], padding), arrays[0].dtype)
    return jnp.concatenate([*arrays, zeros], axis=-1)


def _split_columns(array: Tensor, widths: Sequence[int]) -> list[Tensor]:
    return jnp.split(array, list(itertools.accumulate(widths)), axis=-1)[:-1]


class EmbeddingExchange:
    """One step's lookups and gradients for R replicas.

    Args:
        shards: This replica's `[V, C/R]` columns of each table, by path.
        trainable_paths: The tables that need a gradient.
        axis: The mesh axis of the replicas.
        dtype: The dtype of the embeddings.
    """

    def __init__(
        self,
        shards: dict[str, Tensor],
        trainable_paths: Sequence[str],
        axis: str | None,
        dtype: str,
    ) -> None:
        self.axis = axis
        self.widths = {path: shard.shape[1] for path, shard in shards.items()}
        self.trainable_widths = {p: w for p, w in self.widths.items() if p in trainable_paths}
        self.table = _concatenate_columns([shard.astype(dtype) for shard in shards.values()])

    def gather_embeddings(self, token_ids: Tensor) -> dict[str, Tensor]:
        """Returns each table's `[B, T, C]` embeddings, given all replicas' `[R, B, T]` ids."""
        columns = jax.lax.all_to_all(self.table[token_ids], self.axis, 0, 0)
        parts = _split_columns(columns, list(self.widths.values()))
        return {
            path: jnp.moveaxis(part, 0, 2).reshape(*token_ids.shape[1:], -1)
            for path, part in zip(self.widths, parts, strict=True)
        }

    def create_accumulator(self) -> Tensor:
        """Returns zeros for the gradients of the trainable tables' shards."""
        width = sum(self.trainable_widths.values())
        return jnp.zeros((len(self.table), width + -width % LANE_COUNT), jnp.float32)

    def add_gradients(self, total: Tensor, token_ids: Tensor, gradients: dict) -> Tensor:
        """Adds the gradients of the result of `gather_embeddings` to the accumulator `total`."""
        if not self.trainable_widths:
            return total
        parts = [
            jnp.moveaxis(gradients[path].reshape(*token_ids.shape[1:], -1, width), 2, 0)
            for path, width in self.trainable_widths.items()
        ]
        columns = jax.lax.all_to_all(_concatenate_columns(parts), self.axis, 0, 0)
        return total.at[token_ids].add(columns.astype(jnp.float32))

    def split_accumulator(self, total: Tensor) -> dict[str, Tensor]:
        """Returns the gradient of each trainable table's shard."""
        parts = _split_columns(total, list(self.trainable_widths.values()))
        return dict(zip(self.trainable_widths, parts, strict=True))
