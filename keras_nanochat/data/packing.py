"""Packing of documents and conversations into sequences of a fixed length.

A packer that starts from the state after a batch continues with exactly the same sequences.
"""

import bisect
import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_nanochat.data.readers.chunks import CorpusChunk
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils.processes import THREAD_COUNT, map_in_threads, prefetch_map

WINDOW_BYTES = 2**24  # the text that `keep` shuffles at once, which bounds its memory
DOCUMENT_BUFFER_SIZE = 1000  # `crop` selects among this many documents, as upstream does
REFILL_DOCUMENT_COUNT = 128

CONVERSATION_BUFFER_SIZE = 100  # `pack_best_fit` selects among this many, as upstream does

# "position" is an epoch, a unit and an item offset. "tokens" counts those that were packed and
# dropped, without BOS. Only `crop` has a "buffer" of documents, and their untruncated "lengths".
INITIAL_STATE = {"position": (0, 0, 0), "tokens": (0, 0), "lengths": (), "buffer": ()}
type PackedBatch = tuple[np.ndarray, np.ndarray, dict]  # ids, target weights, the next state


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
    return list(map_in_threads(tokenizer.encode_document, texts, group_size))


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


@dataclasses.dataclass
class Packer:
    """Base class that reads `chunks` in units (groups of chunks), epoch after epoch."""

    chunks: Sequence[CorpusChunk]
    tokenizer: NanochatTokenizer
    sequence_length: int
    seed: Sequence[int]

    def group_epoch_chunks(self, epoch: int) -> list[list[CorpusChunk]]:
        """Returns the units of `epoch`, in reading order."""
        return [[chunk] for chunk in self.chunks]

    def prepare_items(self, documents: list[np.ndarray], epoch: int, unit: int) -> list[tuple]:
        """Converts a unit's documents to the items that `iterate_batches` consumes."""
        raise NotImplementedError

    def iterate_batches(self, batch_size: int, state: dict[str, Any]) -> Iterator[PackedBatch]:
        """Yields batches of sequences of `sequence_length + 1` ids, starting from `state`."""
        raise NotImplementedError

    def iterate_items(self, position: Sequence[int], max_count: int) -> Iterator[tuple[list, list]]:
        """Yields up to `max_count` items of one unit at a time, and the position after them."""
        first_epoch, first_unit, offset = position
        units = (
            (epoch, unit, chunks)
            for epoch in itertools.count(first_epoch)
            for unit, chunks in enumerate(self.group_epoch_chunks(epoch))
            if (epoch, unit) >= (first_epoch, first_unit)
        )
        for epoch, unit, items in prefetch_map(self._load_unit, units, prefetch_count=1):
            for start in range(offset, len(items), max_count):
                stop = min(start + max_count, len(items))
                yield items[start:stop], [epoch, unit, stop]
            offset = 0

    def _load_unit(self, unit_spec: tuple) -> tuple[int, int, list[tuple]]:
        epoch, unit, chunks = unit_spec
        documents = tokenize_chunks(chunks, self.tokenizer)
        return epoch, unit, self.prepare_items(documents, epoch, unit) if documents else []


class ConcatenatingPacker(Packer):
    """Shuffles chunks, then documents, then sequences, and drops no token."""

    def group_epoch_chunks(self, epoch: int) -> list[list[CorpusChunk]]:
        if self.chunks[0].is_planned:  # Shuffled shards, which arrive one after another.
            return super().group_epoch_chunks(epoch)
        order = np.random.default_rng([*self.seed, epoch]).permutation(len(self.chunks))
        return group_chunks([self.chunks[i] for i in order])

    def prepare_items(self, documents: list[np.ndarray], epoch: int, unit: int) -> list[tuple]:
        rng = np.random.default_rng([*self.seed, epoch, unit + 1])
        order = rng.permutation(len(documents))
        ids, weights = pack_documents([documents[i] for i in order], self.sequence_length)
        return [(ids[i], weights[i]) for i in rng.permutation(len(ids))]

    def iterate_batches(self, batch_size: int, state: dict[str, Any]) -> Iterator[PackedBatch]:
        packed_count, _ = state["tokens"]
        for group in itertools.batched(self.iterate_items(state["position"], 1), batch_size):
            sequences = (items[0] for items, _ in group)
            ids, weights = (np.stack(column) for column in zip(*sequences, strict=True))
            packed_count += int((ids != self.tokenizer.start_token_id).sum())
            yield ids, weights, {"position": group[-1][1], "tokens": [packed_count, 0]}


class BestFitPacker(Packer):
    """Upstream's best-fit packing, in corpus order. Every sequence starts at a document start.

    It repeatedly adds the longest buffered document that fits. If none fits, it truncates the
    shortest one and drops the remainder.
    """

    def prepare_items(self, documents: list[np.ndarray], epoch: int, unit: int) -> list[tuple]:
        return [(len(ids), ids[: self.sequence_length + 1].copy()) for ids in documents]

    def iterate_batches(self, batch_size: int, state: dict[str, Any]) -> Iterator[PackedBatch]:
        position, (packed_count, dropped_count) = state["position"], state["tokens"]
        refills = self.iterate_items(position, REFILL_DOCUMENT_COUNT)
        # Sorted by length, and then by arrival. Only the start of a long document is kept.
        buffer = list(zip(state["lengths"], state["buffer"], strict=True))
        get_length = operator.itemgetter(0)
        while True:
            ids = np.empty((batch_size, self.sequence_length + 1), "int32")
            for sequence in ids:
                capacity = len(sequence)
                while capacity:
                    while len(buffer) < DOCUMENT_BUFFER_SIZE:
                        documents, position = next(refills)
                        buffer = sorted(buffer + documents, key=get_length)
                    fitting_count = bisect.bisect_right(buffer, capacity, key=get_length)
                    length, _ = buffer[max(0, fitting_count - 1)]
                    _, tokens = buffer.pop(bisect.bisect_left(buffer, length, key=get_length))
                    tokens = tokens[:capacity]
                    sequence[-capacity:][: len(tokens)] = tokens
                    capacity -= len(tokens)
                    packed_count += len(tokens) - 1
                    dropped_count += length - len(tokens)
            state = {"position": position, "tokens": [packed_count, dropped_count]}
            state |= {"lengths": [x for x, _ in buffer], "buffer": [x for _, x in buffer]}
            yield ids, np.ones((batch_size, self.sequence_length), "float32"), state


PACKERS = {"keep": ConcatenatingPacker, "crop": BestFitPacker}
