"""Conversion of the data arguments of `fit` and `evaluate` to a `BatchDataset`."""

import dataclasses
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import keras
import numpy as np

from keras_nanochat import backends
from keras_nanochat.data import dataset as datasets
from keras_nanochat.data import input_checks, packing
from keras_nanochat.data.conversations.dataset import ChatDataset, tokenize_conversations
from keras_nanochat.data.conversations.records import enumerate_conversations, is_conversation
from keras_nanochat.data.dataset import BatchDataset, TrainingBatch
from keras_nanochat.data.discovery.resolve import is_table
from keras_nanochat.data.input_checks import WeightedText, is_in_memory, is_text, read_texts
from keras_nanochat.data.pretraining_dataset import Pretraining, get_sequence_length
from keras_nanochat.language_model import LanguageModel
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.integers import check_range

DEFAULT_BATCH_SIZE = 32  # as in Keras
SHUFFLE_CHARACTERS = 2**20  # minimum size of the shuffle buffer for a stream of texts
# Data of unknown length is buffered up to these limits, and treated as infinite beyond them.
MAX_BUFFERED_BYTES, MAX_BUFFERED_ELEMENTS = 2**27, 2**17


@dataclasses.dataclass
class IteratorDataset(BatchDataset):
    """Batches that cannot seek. Resuming replays and discards the earlier ones."""

    make_iterator: Callable[[], Iterator[TrainingBatch]]
    steps_per_epoch: int
    batch_shape: tuple[int, int]
    compute_config: Callable[[], dict[str, object]]
    first_step: int = 0  # the index of the first batch that `make_iterator` yields

    def iterate_batches(self, start_step: int = 0, state: object = None) -> Iterator[TrainingBatch]:
        return itertools.islice(self.make_iterator(), max(0, start_step - self.first_step), None)

    def get_resume_config(self) -> dict[str, object]:
        return self.compute_config()


@dataclasses.dataclass
class InputAdapter:
    """Validates `(x, y, sample_weight)` and converts it to a `BatchDataset`."""

    lm: LanguageModel
    batch_size: int | None = None
    steps: int | None = None
    steps_name: str = "steps"  # the caller's name for `steps`, for error messages
    seed: int | None = None  # None disables shuffling
    single_batch: bool = False  # whether all the data forms one batch
    repeat: bool = False  # whether `steps` may exceed one pass over the data
    first_epoch: int = 0  # `initial_epoch`: an iterator has yielded `first_epoch * steps` batches

    def __post_init__(self) -> None:
        for name, value in (("batch_size", self.batch_size), (self.steps_name, self.steps)):
            if value is not None:
                check_range(name, value, 1)

    def __call__(self, x: Any, y: object = None, sample_weight: object = None) -> BatchDataset:
        if isinstance(x, str | bytes) or x is None:
            raise ValueError(
                "`x` must be a list of texts, arrays or a dataset. Wrap one text in a list, and "
                "read files with `keras_nanochat.data.pretraining(path, lm)`."
            )
        if isinstance(x, Mapping) and input_checks.get_text_batch_size(x) is not None:
            x = input_checks.read_pairs(x)
        if is_conversation(x):
            raise ValueError("`x` is a single conversation. Wrap it in a list.")
        if is_table(x) and is_in_memory(x) and is_text(x):
            if "input_ids" in x.columns:
                x = x.to_dict("list")
            elif len(x.columns) > 1:  # As an array, each cell of a DataFrame would be a text.
                x = x.to_dict("records")
        has_conversations = isinstance(x, list | tuple) and x and is_conversation(x[0])
        if is_in_memory(x) and not has_conversations:
            if is_text(x):
                return self._adapt_texts(read_texts(x, y, sample_weight))
            return self._adapt_arrays(self._read_batch((x, y, sample_weight)))
        if y is not None or sample_weight is not None:
            raise ValueError("Omit `y` and `sample_weight` if `x` is conversations or a dataset.")
        if isinstance(x, Pretraining):
            if self.steps is None:
                raise self._make_infinite_data_error()
            self._check_batch_size(x.batch_size)
            self.lm.check_tokenizer(x.tokenizer)
        return x if hasattr(x, "iterate_batches") else self._adapt_iterable(x)

    @property
    def _max_batch_size(self) -> int:
        return sys.maxsize if self.single_batch else self.batch_size or DEFAULT_BATCH_SIZE

    def _make_infinite_data_error(self) -> ValueError:
        return ValueError(f"The data is infinite or too long to count. Pass `{self.steps_name}`.")

    def _check_batch_size(self, data_batch_size: int) -> None:
        if self.batch_size is not None and self.batch_size < data_batch_size:
            raise ValueError(
                f"batch_size={self.batch_size} conflicts with the dataset's batches of "
                f"{data_batch_size} sequences. Omit it, and set the dataset's batch size."
            )

    def _read_batch(self, element: object) -> TrainingBatch:
        return input_checks.read_batch(self.lm.backbone, *_unpack_element(element))

    def _adapt_conversations(self, records: Iterable) -> BatchDataset:
        length, batch_size = get_sequence_length(self.lm), self._max_batch_size
        records = itertools.chain.from_iterable(map(input_checks.read_pairs, records))
        located_records = enumerate_conversations(records)
        conversations = tokenize_conversations(located_records, self.lm.tokenizer, length)
        return ChatDataset(conversations, length, batch_size, self.seed, max_sequences=sys.maxsize)

    def _pack_texts(
        self, texts: list[WeightedText], rng: np.random.Generator | None
    ) -> TrainingBatch:
        if not texts:
            raise ValueError("The data is empty: it contains no text.")
        if rng:
            texts = [texts[i] for i in rng.permutation(len(texts))]
        strings, weights = zip(*texts, strict=True)
        documents = packing.tokenize_documents(strings, self.lm.tokenizer)
        sequence_length = get_sequence_length(self.lm)
        return datasets.build_batch(*packing.pack_documents(documents, sequence_length, weights))

    def _make_rng(self) -> np.random.Generator | None:
        return None if self.seed is None else np.random.default_rng(self.seed)

    def _adapt_texts(self, texts: list[WeightedText]) -> BatchDataset:
        return self._adapt_arrays(self._pack_texts(texts, self._make_rng()))

    def _adapt_arrays(self, sequences: TrainingBatch) -> BatchDataset:
        sequence_count, sequence_length = _get_batch_shape(sequences)
        batch_size = min(self._max_batch_size, sequence_count)

        def iterate_batches() -> Iterator[TrainingBatch]:
            rng = self._make_rng()
            while True:
                yield from _split_into_batches(sequences, batch_size, rng)

        arrays = (array.tobytes() for array in jax.tree.leaves(sequences))
        config: dict[str, object] = {"batch_size": batch_size, "seed": self.seed}
        get_config = _make_config_getter(config, arrays, "data")
        step_count, shape = -(-sequence_count // batch_size), (batch_size, sequence_length)
        return IteratorDataset(iterate_batches, step_count, shape, get_config)

    def _adapt_iterable(self, dataset: Iterable) -> BatchDataset:
        element_count = input_checks.get_dataset_length(dataset)
        if self.steps is None and element_count == sys.maxsize:
            raise self._make_infinite_data_error()
        if self.steps is None and element_count is None:
            dataset = self._read_all_elements(dataset)
            element_count = len(dataset)
        first_step = self.first_epoch * (self.steps or 0) if isinstance(dataset, Iterator) else 0
        first_element, epochs = input_checks.peek_epochs(dataset, self.steps_name, self.repeat)
        known_elements = dataset if isinstance(dataset, list | tuple) else [first_element]
        kind = self._classify_element(first_element)
        if kind in ("text", "conversation"):
            first_inputs = _unpack_element(first_element)[0]
            self.batch_size = self.batch_size or input_checks.get_text_batch_size(first_inputs)
        if kind in ("row", "conversation"):
            if element_count == sys.maxsize:
                raise ValueError("Conversations and rows are packed in advance. Remove `repeat`.")
            epoch = next(epochs())
            rows = list(epoch) if element_count else self._read_all_elements(epoch)
            if kind == "conversation":
                return self._adapt_conversations(rows)
            columns = {name: [row[name] for row in rows] for name in rows[0]}
            columns["input_ids"] = list(map(np.asarray, columns["input_ids"]))
            return self._adapt_arrays(self._read_batch(columns))
        if kind == "text":
            if self.steps is None:
                return self._adapt_texts(list(_iterate_texts(dataset)))
            shape = self.batch_size or DEFAULT_BATCH_SIZE, get_sequence_length(self.lm)
            config: dict[str, object] = {"batch shape": shape, "seed": self.seed}
            stream = functools.partial(self._stream_texts, epochs, *shape)
            texts = (f"{x:g} {text}".encode() for text, x in _iterate_texts(known_elements))
            get_config = _make_config_getter(config, texts)
            return IteratorDataset(stream, self.steps, shape, get_config, first_step)

        def iterate_batches() -> Iterator[TrainingBatch]:
            return map(self._read_batch, itertools.chain.from_iterable(epochs()))

        shape = _get_batch_shape(self._read_batch(first_element))
        self._check_batch_size(shape[0])
        step_count = element_count if element_count and element_count < sys.maxsize else 0
        batches = map(self._read_batch, known_elements)
        arrays = (array.tobytes() for batch in batches for array in jax.tree.leaves(batch))
        get_config = _make_config_getter({"batch shape": shape}, arrays)
        return IteratorDataset(iterate_batches, step_count, shape, get_config, first_step)

    def _classify_element(self, element: object) -> str:
        """Returns the kind of `element`. A "row" is one of a tokenized `datasets.Dataset`."""
        ids = element.get("input_ids", []) if isinstance(element, Mapping) else []
        if len(ids) > 0 and np.ndim(ids[0]) == 0:
            return "row"
        if is_conversation(element):
            return "conversation"
        return "text" if is_text(_unpack_element(element)[0]) else "batch"

    def _read_all_elements(self, dataset: Iterable) -> list:
        elements, byte_count = [], 0
        for element in dataset:
            elements.append(element)
            byte_count += sum(map(input_checks.get_byte_count, keras.tree.flatten(element)))
            if byte_count > MAX_BUFFERED_BYTES or len(elements) > MAX_BUFFERED_ELEMENTS:
                raise self._make_infinite_data_error()
        return elements

    def _stream_texts(
        self, epochs: Callable[[], Iterator[Iterable]], batch_size: int, sequence_length: int
    ) -> Iterator[TrainingBatch]:
        rng = self._make_rng()
        character_count = max(SHUFFLE_CHARACTERS, 64 * batch_size * sequence_length)
        for texts in map(_iterate_texts, epochs()):
            buffer = _take_characters(texts, character_count)
            while True:
                yield from _split_into_batches(self._pack_texts(buffer, rng), batch_size, rng)
                if not (buffer := _take_characters(texts, character_count)):
                    break


def split_validation(data: tuple, fraction: float) -> tuple[tuple, tuple]:
    """Splits off the last `fraction` of `(x, y, sample_weight)`, as `validation_split` does."""
    x = next(iter(data[0].values()), ()) if isinstance(data[0], Mapping) else data[0]
    sample_count = len(x) if is_in_memory(data[0]) else 0
    split_index = int(sample_count * (1 - fraction))
    if not 0 < split_index < sample_count:
        raise ValueError(
            f"validation_split={fraction} needs a list or arrays with enough samples for both "
            "splits. Pass `validation_data` instead."
        )

    def slice_value(value: Any, indices: slice) -> object:
        if isinstance(value, Mapping):
            return {name: array[indices] for name, array in value.items()}
        return None if value is None else value[indices]

    training_data = tuple(slice_value(value, slice(split_index)) for value in data)
    return training_data, tuple(slice_value(value, slice(split_index, None)) for value in data)


def _make_config_getter(
    config: dict[str, object], contents: Iterable[bytes], key: str = "data identity"
) -> Callable[[], dict[str, object]]:
    """Returns a function that adds the fingerprint of `contents` to `config`, computed once."""

    @functools.cache
    def get_config() -> dict[str, object]:
        # Processes have different sequences, but all compare with the primary's checkpoint.
        is_distributed = backends.distributed.get_data_shard()[1] > 1
        return config | {key: compute_fingerprint([] if is_distributed else contents)}

    return get_config


def _iterate_texts(elements: Iterable) -> Iterator[WeightedText]:
    return (text for element in elements for text in read_texts(*_unpack_element(element)))


def _take_characters(texts: Iterator[WeightedText], character_count: int) -> list[WeightedText]:
    buffer = []
    for text in texts:
        buffer.append(text)
        if (character_count := character_count - len(text[0])) <= 0:
            break
    return buffer


def _split_into_batches(
    sequences: TrainingBatch, batch_size: int, rng: np.random.Generator | None
) -> Iterator[TrainingBatch]:
    row_count = _get_batch_shape(sequences)[0]
    order = rng.permutation(row_count) if rng else np.arange(row_count)
    for start in range(0, row_count, batch_size):
        yield jax.tree.map(operator.itemgetter(order[start : start + batch_size]), sequences)


def _get_batch_shape(batch: tuple) -> tuple[int, int]:
    """Returns the first array's row count and its next dimension, which is 1 for a vector."""
    shape = jax.tree.leaves(batch)[0].shape
    return shape[0], shape[1] if len(shape) > 1 else 1


def _unpack_element(element: object) -> tuple:
    """Returns `(x, y, sample_weight)`."""
    if isinstance(element, Mapping) and "text" in element and "input_ids" not in element:
        return element["text"], None, None
    if isinstance(element, list) and len(element) in (2, 3) and not is_in_memory(element):
        element = tuple(element)  # A torch DataLoader converts tuples to lists.
    if isinstance(element, tuple):
        return keras.utils.unpack_x_y_sample_weight(element)
    return element, None, None
