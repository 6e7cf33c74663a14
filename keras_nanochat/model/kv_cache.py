"""The KV cache, in arrays of static shapes.

Each array is a ring buffer of S slots that stores position p in slot p % S. A layer needs no more
slots than its window plus one chunk of tokens, so the cache size is bounded for any sequence.
"""

import functools
from collections.abc import Callable

import numpy as np
from keras import ops

from keras_nanochat import backends
from keras_nanochat.backends import Tensor
from keras_nanochat.config.architecture import Architecture
from keras_nanochat.utils.integers import round_up

PREFILL_CHUNK_SIZE = 128  # the tokens per sequence that are written before attention reads them
# The token ids, followed by each layer's keys and values if the backbone `supports_kv_cache`, all
# [B, K, S, D]. With a document mask, each id is followed by the position of its document's start.
type KVCache = list[Tensor]


def _group_buffers(architecture: Architecture) -> list[list[int]]:
    """Returns the buffers that each array stacks on its head axis. Layer i has 2i and 2i + 1."""
    windows, buffers = architecture.windows, range(2 * architecture.num_layers)
    if not backends.jit.prefers_merged_arrays():
        return [[buffer] for buffer in buffers]
    return [[x for x in buffers if windows[x // 2] == window] for window in sorted(set(windows))]


def _list_buffer_windows(architecture: Architecture) -> list[int]:
    """Returns the number of earlier positions that a token reads from each array."""
    windows = architecture.windows
    return [max(windows), *(windows[group[0] // 2] for group in _group_buffers(architecture))]


def compute_buffer_sizes(
    architecture: Architecture, capacity: int, chunk_size: int = PREFILL_CHUNK_SIZE
) -> tuple[int, ...]:
    """Returns the slot count of each array, for positions below `capacity`."""
    windows = _list_buffer_windows(architecture)
    return tuple(min(capacity, round_up(window, chunk_size) + chunk_size) for window in windows)


def allocate_cache(
    architecture: Architecture, batch_size: int, sizes: tuple[int, ...], dtype: str
) -> KVCache:
    """Returns a zeroed cache with `sizes` slots per array, for layers that compute in `dtype`."""
    head_counts = [len(x) * architecture.num_key_value_heads for x in _group_buffers(architecture)]
    ids = ops.zeros((batch_size, 1, sizes[0], 1 + architecture.use_document_mask), "int32")
    shapes = zip(head_counts, sizes[1:], strict=False)
    layers = [ops.zeros((batch_size, *shape, architecture.head_dim), dtype) for shape in shapes]
    return [backends.kv_cache.shard_cache(array) for array in (ids, *layers)]


def resize_cache(cache: KVCache, indices: Tensor, sizes: tuple[int, ...]) -> KVCache:
    """Gathers sequences `indices`, and pads or truncates to `sizes`.

    A buffer whose size changes must not have wrapped, at the old size or the new one.
    """
    resized = []
    for array, slot_count in zip(cache, sizes, strict=True):
        entries = array[:, :, :slot_count][indices]
        padding = [(0, 0), (0, 0), (0, slot_count - entries.shape[2]), (0, 0)]
        resized.append(backends.kv_cache.shard_cache(ops.pad(entries, padding)))
    return resized


def compute_min_prefix_length(architecture: Architecture, cache: KVCache, end: int) -> int:
    """Returns the first position whose window is intact, after writes to positions below `end`."""
    pairs = zip(cache, _list_buffer_windows(architecture), strict=True)
    return max((end - x.shape[2] + window for x, window in pairs if end > x.shape[2]), default=0)


def check_write_range(
    architecture: Architecture, cache: KVCache, starts: np.ndarray, token_count: int
) -> None:
    """Raises ValueError if `token_count` tokens at `starts` would overwrite entries in use."""
    if starts.min() < 0:
        raise ValueError(f"The cache index {starts.min()} must be at least 0.")
    start = int(starts.max())
    for array, window in zip(cache, _list_buffer_windows(architecture), strict=False):
        if (slot_count := array.shape[2]) < min(start, window) + token_count:
            raise ValueError(
                f"Writing {token_count} tokens at cache index {start} goes past the end of the "
                f"cache, which has {slot_count} positions. Allocate it with a length of at least "
                f"{start + token_count}."
            )


class KVCacheWriter:
    """Updates a KV cache during one forward pass over `[B, T]` tokens at `[B]` start positions.

    `starts` may also hold all `[B, T]` positions, so that padding can repeat one position.

    Attributes:
        cache: The arrays, each replaced when its layer writes to it.
        positions: The `[B, T]` position of each token.
        previous_ids: The `[B, 1]` ids that precede `token_ids`. Undefined where `starts` is 0.
    """

    def __init__(
        self, architecture: Architecture, cache: KVCache, token_ids: Tensor, starts: Tensor
    ) -> None:
        self.cache = list(cache)
        self._groups = _group_buffers(architecture)
        self._pending: dict[int, Tensor] = {}
        self._attended_layers: list[int] = []
        offsets = ops.arange(token_ids.shape[1], dtype="int32")
        self.positions = starts if starts.ndim == 2 else starts[:, None] + offsets
        self._get_slots = functools.cache(lambda slot_count: self.positions % slot_count)
        self._get_mask = functools.cache(self._compute_visibility_mask)
        previous_slots = (self.positions[:, :1] - 1) % self.cache[0].shape[2]
        self.previous_ids = ops.take_along_axis(self.cache[0][:, 0, :, 0], previous_slots, axis=1)
        entries = token_ids[:, :, None, None]
        self._document_offsets = self.positions  # the count of earlier tokens in each document
        if architecture.use_document_mask:
            is_start = token_ids == architecture.bos_token_id
            document_starts = self._find_document_starts(is_start, previous_slots)
            self._document_offsets = self.positions - document_starts
            entries = ops.concatenate([entries, document_starts[:, :, None, None]], axis=3)
        self._write_entries(0, entries)

    def _find_document_starts(self, is_start: Tensor, previous_slots: Tensor) -> Tensor:
        """Returns the `[B, T]` position at which each token's document starts."""
        previous_start = ops.take_along_axis(self.cache[0][:, 0, :, 1], previous_slots, axis=1)
        previous_start = ops.where(self.positions[:, :1] > 0, previous_start, 0)
        candidates = ops.where(is_start, self.positions, previous_start)
        is_earlier = self.positions[:, None] <= self.positions[:, :, None]
        return ops.cast(ops.max(ops.where(is_earlier, candidates[:, None], 0), axis=2), "int32")

    def _write_entries(self, index: int, entries: Tensor, chunk: slice = slice(None)) -> Tensor:
        slots, entries = self._get_slots(self.cache[index].shape[2])[:, chunk], entries[:, chunk]
        self.cache[index] = backends.kv_cache.write_entries(self.cache[index], slots, entries)
        return self.cache[index]

    def _update_buffer(self, buffer: int, entries: Tensor, chunk: slice) -> Tensor:
        """Returns a layer's `[B, K, S, D]` keys or values, with `[B, T, K, D]` `entries` added."""
        index, group = next((i, x) for i, x in enumerate(self._groups, start=1) if buffer in x)
        if len(group) == 1:
            return self._write_entries(index, entries, chunk)
        first_head = group.index(buffer) * entries.shape[2]
        stored = self.cache[index][:, first_head : first_head + entries.shape[2]]
        slots, entries = self._get_slots(stored.shape[2]), ops.cast(entries, stored.dtype)
        if entries.shape[1] > 1:
            stored = backends.kv_cache.write_entries(stored, slots[:, chunk], entries[:, chunk])
            self.cache[index] = ops.slice_update(self.cache[index], (0, first_head, 0, 0), stored)
            return stored
        # A decode step writes all layers with one kernel. Until then, a select supplies the entry.
        self._pending[buffer] = entries
        if self._pending.keys() >= set(group):
            self._write_entries(index, ops.concatenate([self._pending[x] for x in group], axis=2))
        is_new = ops.arange(stored.shape[2], dtype="int32") == slots
        return ops.where(is_new[:, None, :, None], ops.swapaxes(entries, 1, 2), stored)

    def _compute_visibility_mask(self, slot_count: int, window: int) -> Tensor:
        # The distance back to each slot's entry. Future and stale entries exceed the limit.
        positions = self.positions[:, :, None]
        distance = (positions - ops.arange(slot_count, dtype="int32")) % slot_count
        return distance <= ops.minimum(self._document_offsets[:, :, None], window)

    def get_context(self) -> tuple[Tensor, Tensor]:
        """Returns the last `[B, S]` ids of each sequence, and the new tokens' `[B, T]` indices."""
        slot_count = self.cache[0].shape[2]
        first = (self.positions[:, -1:] + 1 - slot_count).clip(0)
        slots = (first + ops.arange(slot_count, dtype="int32")) % slot_count
        return ops.take_along_axis(self.cache[0][:, 0, :, 0], slots, axis=1), self.positions - first

    def make_attention_function(self, layer: int) -> Callable[..., Tensor]:
        """Returns the `attend` argument of the transformer layer with index `layer`."""

        def compute_attention(query: Tensor, key: Tensor, value: Tensor, window: int) -> Tensor:
            self._attended_layers.append(layer)
            attend, outputs = backends.kv_cache.compute_cached_attention, []
            for start in range(0, query.shape[1], PREFILL_CHUNK_SIZE):
                chunk = slice(start, start + PREFILL_CHUNK_SIZE)
                keys = self._update_buffer(2 * layer, key, chunk)
                values = self._update_buffer(2 * layer + 1, value, chunk)
                mask = self._get_mask(keys.shape[2], window)[:, chunk]
                outputs.append(attend(query[:, chunk], keys, values, mask))
            return ops.concatenate(outputs, axis=1) if len(outputs) > 1 else outputs[0]

        return compute_attention

    def check_layers(self) -> None:
        """Raises ValueError unless each layer has called its `attend` function exactly once."""
        for layer in range(sum(map(len, self._groups)) // 2):
            if (call_count := self._attended_layers.count(layer)) != 1:
                raise ValueError(
                    f"transformer_layer_{layer} called `attend` {call_count} times. To decode with "
                    "the KV cache, a custom attention layer must call it exactly once."
                )
