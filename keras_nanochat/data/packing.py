"""Packing of documents and conversations into sequences of a fixed length.

A packer created with another's `get_state()` continues with exactly the same sequences.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from keras_nanochat.data.discovery.climbmix import has_planned_chunks
from keras_nanochat.data.readers.chunks import CorpusChunk
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils.processes import THREAD_COUNT, prefetch_map

WINDOW_BYTES = 2**24  # the text that `keep` shuffles at once, which bounds its memory
DOCUMENT_BUFFER_SIZE = 1000  # `crop` selects among this many documents, as upstream does
REFILL_DOCUMENT_COUNT = 128

CONVERSATION_BUFFER_SIZE = 100  # `pack_best_fit` selects among this many, as upstream does

type PackedSequences = tuple[np.ndarray, np.ndarray]  # token ids and target weights


def pack_best_fit(lengths: Sequence[int], order: Iterable[int], capacity: int) -> list[list[int]]:
    """Returns the item indices of each sequence, repeatedly adding the longest item that fits."""
    pending_indices, remaining_capacity = iter(order), 0
    sequences: list[list[int]] = []
    buffer: list[tuple[int, int]] = []
    while True:
        for index in itertools.islice(pending_indices, CONVERSATION_BUFFER_SIZE - len(buffer)):
            bisect.insort(buffer, (lengths[index], index))
        if not buffer:
            return sequences
        if buffer[0][0] > remaining_capacity:
            sequences.append([])
            remaining_capacity = capacity
        length, index = buffer.pop(bisect.bisect_left(buffer, (remaining_capacity + 1,)) - 1)
        sequences[-1].append(index)
        remaining_capacity -= length


def tokenize_documents(texts: Sequence[str], tokenizer: NanochatTokenizer) -> list[np.ndarray]:
    """Returns each text's ids after a BOS. It uses threads, because tiktoken releases the GIL."""
    group_size = max(1, len(texts) // (4 * THREAD_COUNT))
    groups = itertools.batched(texts, group_size)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        results = pool.map(lambda group: list(map(tokenizer.encode_document, group)), groups)
        return list(itertools.chain.from_iterable(results))


def pack_documents(
    documents: Sequence[np.ndarray], length: int, weights: Sequence[float] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Concatenates documents into sequences that start with BOS. Each token is a target once.

    Returns `[N, length + 1]` ids and the `[N, length]` weights of their targets: the document's
    weight, or 0 for the padding of the last sequence.
    """
    stream = np.concatenate(documents)
    bos = stream[0]
    document_weights = np.ones(len(documents)) if weights is None else np.asarray(weights)
    stream_weights = np.repeat(document_weights.astype("float32"), [len(d) for d in documents])
    starts, position = [], 0
    while position < len(stream):
        if stream[position] == bos:  # The sequence already starts with BOS.
            position += 1
        starts.append(position)
        position += length
    ids = np.full((len(starts), length + 1), bos, "int32")
    target_weights = np.zeros((len(starts), length), "float32")
    for index, start in enumerate(starts):
        tokens = stream[start : start + length]
        ids[index, 1 : 1 + len(tokens)] = tokens
        target_weights[index, : len(tokens)] = stream_weights[start : start + length]
    return ids, target_weights


def group_chunks(chunks: Sequence[CorpusChunk]) -> list[list[CorpusChunk]]:
    """Groups consecutive chunks into about equal sizes of at most about `WINDOW_BYTES`."""
    ends = np.cumsum([chunk.byte_count for chunk in chunks])
    group_count = -(-ends[-1] // WINDOW_BYTES)
    group_indices = (ends - 1) * group_count // ends[-1]
    groups = itertools.groupby(zip(chunks, group_indices, strict=True), lambda pair: pair[1])
    return [[chunk for chunk, _ in group] for _, group in groups]


def tokenize_chunks(
    chunks: Sequence[CorpusChunk], tokenizer: NanochatTokenizer
) -> list[np.ndarray]:
    """Returns the tokenized documents of `chunks`."""
    texts = [text for chunk in chunks for text in chunk.read_documents()]
    return tokenize_documents(texts, tokenizer)


class Packer:
    """Base class that prefetches units (groups of chunks) epoch after epoch, from `state`."""

    def __init__(
        self,
        chunks: Sequence[CorpusChunk],
        tokenizer: NanochatTokenizer,
        length: int,
        seed: Sequence[int],
        state: dict[str, Any] | None,
    ) -> None:
        self.chunks, self.tokenizer = chunks, tokenizer
        self.sequence_length, self.seed = length, seed
        state = state or {"position": (0, 0, 0), "tokens": (0, 0)}
        self.epoch, self.unit, self.offset = map(int, state["position"])
        # Both counts exclude BOS.
        self.packed_token_count, self.dropped_token_count = map(int, state["tokens"])
        units = self._iterate_units(self.epoch, self.unit)
        self._loaded_units = prefetch_map(self._load_unit, units, prefetch_count=1)
        self._items: list[tuple] | None = None

    def group_epoch_chunks(self, epoch: int) -> list[list[CorpusChunk]]:
        """Returns the units of `epoch`, in reading order."""
        return [[chunk] for chunk in self.chunks]

    def prepare_items(self, documents: list[np.ndarray], epoch: int, unit: int) -> list[tuple]:
        """Converts a unit's documents to the items that `take_sequences` consumes."""
        raise NotImplementedError

    def take_sequences(self, batch_size: int) -> PackedSequences:
        """Returns `batch_size` sequences of `length + 1` ids, and their targets' weights."""
        raise NotImplementedError

    def get_state(self) -> dict[str, Any]:
        """Returns a snapshot of the position and the token counts."""
        return {
            "position": [self.epoch, self.unit, self.offset],
            "tokens": [self.packed_token_count, self.dropped_token_count],
        }

    def _iterate_units(self, first_epoch: int, first_unit: int) -> Iterator[tuple]:
        for epoch in itertools.count(first_epoch):
            for unit, chunks in enumerate(self.group_epoch_chunks(epoch)):
                if (epoch, unit) >= (first_epoch, first_unit):
                    yield epoch, unit, chunks

    def _load_unit(self, unit_spec: tuple) -> tuple[int, int, list[tuple]]:
        epoch, unit, chunks = unit_spec
        documents = tokenize_chunks(chunks, self.tokenizer)
        return epoch, unit, self.prepare_items(documents, epoch, unit) if documents else []

    def _take_items(self, max_count: int) -> list[tuple]:
        """Returns from 1 to `max_count` items, all from one unit."""
        if self._items is None:
            *_, self._items = next(self._loaded_units)
        while self.offset >= len(self._items):
            self.epoch, self.unit, self._items = next(self._loaded_units)
            self.offset = 0
        items = self._items[self.offset : self.offset + max_count]
        self.offset += len(items)
        return items


class ConcatenatingPacker(Packer):
    """Shuffles chunks, then documents, then sequences, and drops no token."""

    def group_epoch_chunks(self, epoch: int) -> list[list[CorpusChunk]]:
        if has_planned_chunks(self.chunks):  # Shuffled shards, which arrive one after another.
            return super().group_epoch_chunks(epoch)
        order = np.random.default_rng([*self.seed, epoch]).permutation(len(self.chunks))
        return group_chunks([self.chunks[i] for i in order])

    def prepare_items(self, documents: list[np.ndarray], epoch: int, unit: int) -> list[tuple]:
        rng = np.random.default_rng([*self.seed, epoch, unit + 1])
        order = rng.permutation(len(documents))
        ids, weights = pack_documents([documents[i] for i in order], self.sequence_length)
        return [(ids[i], weights[i]) for i in rng.permutation(len(ids))]

    def take_sequences(self, batch_size: int) -> PackedSequences:
        sequences: list[tuple] = []
        while len(sequences) < batch_size:
            sequences += self._take_items(batch_size - len(sequences))
        ids, weights = (np.stack(column) for column in zip(*sequences, strict=True))
        self.packed_token_count += int((ids != self.tokenizer.start_token_id).sum())
        return ids, weights


class BestFitPacker(Packer):
    """Upstream's best-fit packing, in corpus order. Every sequence starts at a document start.

    It repeatedly adds the longest buffered document that fits. If none fits, it truncates the
    shortest one and drops the remainder.
    """

    def __init__(self, *args: Any, state: dict[str, Any] | None) -> None:
        super().__init__(*args, state=state)  # type: ignore[misc]
        # Sorted by length, and then by arrival. Only the start of a long document is kept.
        self.lengths: list[int] = list(state["lengths"]) if state else []
        self.buffer: list[np.ndarray] = list(state["buffer"]) if state else []

    def prepare_items(self, documents: list[np.ndarray], epoch: int, unit: int) -> list[tuple]:
        return [(len(ids), ids[: self.sequence_length + 1].copy()) for ids in documents]

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"lengths": list(self.lengths), "buffer": list(self.buffer)}

    def take_sequences(self, batch_size: int) -> PackedSequences:
        ids = np.empty((batch_size, self.sequence_length + 1), "int32")
        for sequence in ids:
            capacity = len(sequence)
            while capacity:
                self._refill_buffer()
                index = 0
                if fitting_count := bisect.bisect_right(self.lengths, capacity):
                    index = bisect.bisect_left(self.lengths, self.lengths[fitting_count - 1])
                full_length, tokens = self.lengths.pop(index), self.buffer.pop(index)[:capacity]
                sequence[-capacity:][: len(tokens)] = tokens
                capacity -= len(tokens)
                self.packed_token_count += len(tokens) - 1
                self.dropped_token_count += full_length - len(tokens)
        return ids, np.ones((batch_size, self.sequence_length), "float32")

    def _refill_buffer(self) -> None:
        while len(self.buffer) < DOCUMENT_BUFFER_SIZE:
            for full_length, tokens in self._take_items(REFILL_DOCUMENT_COUNT):
                index = bisect.bisect_right(self.lengths, full_length)
                self.lengths.insert(index, full_length)
                self.buffer.insert(index, tokens)


PACKERS = {"keep": ConcatenatingPacker, "crop": BestFitPacker}
