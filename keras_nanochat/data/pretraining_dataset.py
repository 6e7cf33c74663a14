"""Batches from a corpus on disk, tokenized in a background thread."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from keras_nanochat import backends
from keras_nanochat.data import packing as packers
from keras_nanochat.data.dataset import (
    BatchDataset,
    DatasetState,
    TrainingBatch,
    build_batch,
    pad_batch,
)
from keras_nanochat.data.discovery import corpus
from keras_nanochat.data.discovery.data_files import format_names
from keras_nanochat.data.discovery.resolve import DataSource
from keras_nanochat.data.readers.chunks import CorpusChunk
from keras_nanochat.language_model import LanguageModel
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.integers import check_range
from keras_nanochat.utils.logging import log_once
from keras_nanochat.utils.processes import prefetch_map

PREFETCH_BATCH_COUNT = 2
STATE_HISTORY_LENGTH = 16  # exceeds the number of batches that Keras and the device prefetch


class Pretraining(BatchDataset):
    """An infinite, deterministic series of batches. Create it with `kn.data.pretraining`.

    Each process yields its own shard of every batch, and reads only that shard's text.

    Args:
        pieces: The chunks of the corpus.
        tokenizer: A `NanochatTokenizer`. The other arguments are those of `kn.data.pretraining`.

    Example:
    ```python
    with open("corpus.txt", "w") as file:
        file.writelines(f"Line {index} of the corpus.\\n" for index in range(500))
    lm = kn.from_preset()
    dataset = kn.data.pretraining("corpus.txt", lm, batch_size=2)
    inputs, targets, sample_weights = next(iter(dataset))
    ```
    """

    def __init__(
        self,
        pieces: Sequence[CorpusChunk],
        tokenizer: NanochatTokenizer,
        batch_size: int,
        sequence_length: int,
        packing: str,
        seed: int,
        streams: int,
    ) -> None:
        process_index, process_count = backends.distributed.get_data_shard()
        if packing not in packers.PACKERS:
            raise ValueError(f'packing={packing!r} must be "keep" or "crop".')
        check_range("batch_size", batch_size, 1)
        check_range("sequence_length", sequence_length, 1)
        check_range("streams", streams, 1)
        check_range("seed", seed, 0)
        if batch_size % streams or streams % process_count:
            raise ValueError(
                f"streams={streams} must divide batch_size={batch_size}, and be a multiple "
                f"of the number of processes, {process_count}."
            )
        self.chunks, self.tokenizer = pieces, tokenizer
        self.batch_size, self.sequence_length = batch_size, sequence_length
        self.packing, self.seed, self.streams = packing, seed, streams
        local_count = streams // process_count
        self.local_streams = range(process_index * local_count, (process_index + 1) * local_count)
        for stream in self.local_streams:
            if not any(c.is_planned or c.read_documents() for c in pieces[stream::streams]):
                raise ValueError(
                    f"The corpus has too few row groups or files for streams={streams}. "
                    "Use more data, or fewer streams or processes."
                )
        self.steps_per_epoch, self.batch_shape = 0, (batch_size // process_count, sequence_length)
        self._states: dict[int, DatasetState] = {}

    def __iter__(self) -> Iterator[TrainingBatch]:
        return self.iterate_batches()

    def iterate_batches(
        self, start_step: int = 0, state: DatasetState | None = None
    ) -> Iterator[TrainingBatch]:
        packer_class = packers.PACKERS[self.packing]

        def iterate_shards(stream: int) -> Iterator[packers.PackedBatch]:
            chunks, seed = self.chunks[stream :: self.streams], (self.seed, stream)
            packer = packer_class(chunks, self.tokenizer, self.sequence_length, seed)
            stream_state = (state or {}).get(stream, packers.INITIAL_STATE)
            return packer.iterate_batches(self.batch_size // self.streams, stream_state)

        def build_next_batch(step: int) -> tuple[int, TrainingBatch, DatasetState]:
            ids, weights, new_states = zip(*map(next, iterators), strict=True)
            batch = build_batch(np.concatenate(ids), np.concatenate(weights))
            return step, batch, dict(zip(self.local_streams, new_states, strict=True))

        iterators = list(map(iterate_shards, self.local_streams))
        self._states = states = {}
        steps = itertools.count(start_step + 1)
        for step, batch, new_state in prefetch_map(build_next_batch, steps, PREFETCH_BATCH_COUNT):
            states[step] = new_state
            states.pop(step - STATE_HISTORY_LENGTH, None)
            yield batch

    def get_state(self, step: int) -> DatasetState:
        return self._states[step]

    def get_token_usage(self, step: int) -> dict[str, int]:
        """Returns the epoch and this process's packed and dropped tokens after a recent `step`."""
        states = self.get_state(step).values()
        return {
            "epoch": 1 + max(state["position"][0] for state in states),
            "tokens_packed": sum(state["tokens"][0] for state in states),
            "tokens_dropped": sum(state["tokens"][1] for state in states),
        }

    def get_resume_config(self) -> dict[str, object]:
        names = ("batch_size", "sequence_length", "packing", "seed", "streams")
        return {
            **corpus.get_corpus_resume_config(self.chunks),
            "tokenizer": compute_fingerprint(self.tokenizer.get_ordinary_tokens()),
        } | {name: getattr(self, name) for name in names}


def get_sequence_length(lm: LanguageModel) -> int:
    """Returns the length of the sequences into which the texts for `lm` are packed."""
    if lm.preprocessor is None:
        raise ValueError("The model has no preprocessor, so its data must be token ids.")
    return lm.preprocessor.sequence_length


def pretraining(
    path: DataSource,
    lm: LanguageModel,
    *,
    batch_size: int | None = None,
    sequence_length: int | None = None,
    packing: str = "keep",
    seed: int = 0,
    split: str = "train",
    streams: int | None = None,
    check: bool = True,
    text_column: str | None = None,
) -> Pretraining:
    """Creates an infinite training dataset from a corpus, in bounded memory.

    Args:
        path: A file, a directory that is searched recursively, a `gs://` URL, a Hub dataset id, a
            `datasets.Dataset` or a DataFrame.
        lm: The `NanochatCausalLM` whose tokenizer, context length and recipe to use.
        batch_size: Sequences per step, over all processes. Defaults to the recipe's.
        sequence_length: Tokens per sequence. Defaults to the preprocessor's.
        packing: "keep" shuffles and drops no token. "crop" is upstream's best-fit packing.
        seed: The shuffle seed for "keep".
        split: "train" excludes the text that `validation` reads, and "all" includes it. Test data
            is always excluded.
        streams: The number of independent shards of the corpus. Defaults to one per process. For
            a fixed value, the batches do not depend on the number of processes.
        check: Whether to validate all the text first, so that errors are raised before training.
        text_column: The column or JSON key of the documents. Defaults to "text", or else to the
            only column of strings.

    Returns:
        A `Pretraining` dataset.

    Example:
    ```python
    with open("corpus.txt", "w") as file:
        file.writelines(f"Line {index} of the corpus.\\n" for index in range(500))
    lm = kn.from_preset()
    lm.fit(kn.data.pretraining("corpus.txt", lm, batch_size=2), steps_per_epoch=2)
    ```
    """
    splits = corpus.find_corpus_splits(path, text_column)
    log_once(splits.format_summary())
    if splits.validation_is_fallback and split == "validation":
        raise ValueError(
            f"split='validation' would train on test data in {splits.root}: "
            f"{format_names(splits.validation, splits.root)}. Use split='train', or pass a file "
            "directly as `path` to train on it."
        )
    if splits.validation_is_fallback and split == "all":
        split = "train"
    chunks = corpus.load_split(splits, split)
    options = packing, seed, streams, batch_size, sequence_length
    dataset = build_pretraining_dataset(chunks, lm, *options)
    if check:
        corpus.check_corpus(chunks)
    return dataset


def build_pretraining_dataset(
    chunks: Sequence[CorpusChunk],
    lm: LanguageModel,
    packing: str,
    seed: int,
    streams: int | None,
    batch_size: int | None = None,
    sequence_length: int | None = None,
) -> Pretraining:
    """Returns the dataset of `pretraining` for already selected `chunks`."""
    if not hasattr(lm, "recipe") and (batch_size is None or lm.tokenizer is None):
        raise ValueError("A converted model needs batch_size, and `convert(..., tokenizer=...)`.")
    length = get_sequence_length(lm) if sequence_length is None else sequence_length
    if batch_size is None:
        batch_size = max(1, lm.recipe.compute_batch_tokens(lm.backbone.architecture) // length)
    streams = streams or backends.distributed.get_data_shard()[1]
    return Pretraining(chunks, lm.tokenizer, batch_size, length, packing, seed, streams)


def validation(
    path: DataSource,
    lm: LanguageModel,
    *,
    max_tokens: int = 2**22,
    batch_size: int = 32,
    split: str = "validation",
    text_column: str | None = None,
) -> list[TrainingBatch]:
    """Reads the validation text once, in order and without dropping tokens.

    Args:
        path: A file, a directory that is searched recursively, a `gs://` URL, a Hub dataset id, a
            `datasets.Dataset` or a DataFrame.
        lm: The `NanochatCausalLM` whose tokenizer and context length to use.
        max_tokens: The maximum number of tokens to read.
        batch_size: Sequences per batch.
        split: The split to read. "all" includes training and test data.
        text_column: The column or JSON key of the documents. Defaults to "text", or else to the
            only column of strings.

    Returns:
        A list of `(x, y, sample_weight)` batches.

    Example:
    ```python
    with open("corpus.txt", "w") as file:
        file.writelines(f"Line {index} of the corpus.\\n" for index in range(500))
    lm = kn.from_preset()
    loss = lm.evaluate(kn.data.validation("corpus.txt", lm))
    ```
    """
    chunks = corpus.load_corpus(path, split, text_column)
    return build_validation_batches(chunks, lm, max_tokens, batch_size)


def build_validation_batches(
    chunks: Sequence[CorpusChunk], lm: LanguageModel, max_tokens: int, batch_size: int = 32
) -> list[TrainingBatch]:
    """Returns the batches of `validation` for already selected `chunks`."""
    length = get_sequence_length(lm)
    remaining_sequences = max(1, max_tokens // length)
    parts = []
    for group in packers.group_chunks(chunks):
        if remaining_sequences > 0 and (documents := packers.tokenize_chunks(group, lm.tokenizer)):
            arrays = packers.pack_documents(documents, length)
            parts.append([array[:remaining_sequences] for array in arrays])
            remaining_sequences -= len(parts[-1][0])
    ids, weights = (np.concatenate(part) for part in zip(*parts, strict=True))
    size = min(batch_size, len(ids))
    starts = range(0, len(ids), size)
    return [pad_batch(build_batch(ids[i : i + size], weights[i : i + size]), size) for i in starts]
