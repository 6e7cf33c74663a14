"""Reads the data of `fit`: texts, batches of token ids, and iterables of them."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_nanochat.data.conversations.records import is_conversation
from keras_nanochat.data.dataset import TrainingBatch
from keras_nanochat.model.backbone import NanochatBackbone

type WeightedText = tuple[str, float]  # a document and its weight
MASKED_TARGET = -1  # upstream's ignore index
# The columns of transformers, each with its padding value. Labels are aligned with the ids.
TOKEN_COLUMNS = {"input_ids": 0, "attention_mask": 0, "labels": -100}


def _convert_to_array(value: object) -> np.ndarray:
    return keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)


def is_in_memory(x: object) -> bool:
    """Returns whether `x` is texts, conversations or ids in memory, and not a series of batches."""
    if isinstance(x, list | tuple):
        first_item = x[0] if x else ""
        if isinstance(first_item, str | bytes) or is_conversation(first_item):
            return True
        if isinstance(first_item, Mapping | tuple) or is_text(first_item):
            return False
        return np.ndim(first_item) <= 1
    return isinstance(x, Mapping) or hasattr(x, "__array__")


def is_text(x: object) -> bool:
    """Returns whether `x` is a text or a collection of texts."""
    if isinstance(x, list | tuple):
        return not x or isinstance(x[0], str | bytes)
    if isinstance(x, Mapping) or keras.ops.is_tensor(x):
        return False
    return isinstance(x, str | bytes) or np.asarray(x).dtype.kind in "OSUT"


def unpack_validation_data(data: object) -> tuple:
    """Returns `x` and any `y` and `sample_weight` of the argument `validation_data`."""
    is_ambiguous = isinstance(data, list) and len(data) in (2, 3) and not is_in_memory(data)
    if is_ambiguous and len(getattr(data[1], "shape", ())) == 2:  # type: ignore[index]
        raise ValueError(
            "validation_data is a list of arrays, which could be batches or (x, y). Pass (x, y) as "
            "a tuple, or batches as `iter(batches)`."
        )
    return data if isinstance(data, tuple) else (data,)


def read_texts(x: object, y: object, sample_weight: object) -> list[WeightedText]:
    """Returns the non-empty texts, each with its sample weight."""
    if y is not None:
        raise ValueError("Texts are their own targets. Omit `y`.")
    texts = _decode_texts(x)
    weights = _read_sample_weights(sample_weight, len(texts)).ravel()
    if len(weights) != len(texts):
        raise ValueError(f"sample_weight has {len(weights)} values for {len(texts)} texts.")
    return [(text, weight) for text, weight in zip(texts, weights, strict=True) if text]


def _decode_texts(x: object) -> list[str]:
    texts = x if isinstance(x, list | tuple) else np.asarray(x, dtype=object).ravel().tolist()
    for index, text in enumerate(texts):
        if not isinstance(text, str | bytes):
            raise ValueError(f"Item {index} of the texts is {text!r:.80}. Expected str or bytes.")
    return [text.decode() if isinstance(text, bytes) else text for text in texts]


def _read_sample_weights(sample_weight: object, sample_count: int) -> np.ndarray:
    sample_weight = np.ones(sample_count) if sample_weight is None else sample_weight
    return _convert_to_array(sample_weight).astype("float32")


def _read_token_ids(value: object, name: str) -> np.ndarray:
    ids = _convert_to_array(value)
    if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
        raise ValueError(
            f"{name} must be integers of shape [batch_size, sequence_length], and is {ids.dtype} "
            f"of shape {ids.shape}. Batch the dataset, with at least two tokens per sequence."
        )
    return ids


def complete_model_inputs(x: object) -> object:
    """Adds a padding mask to token ids that have none. Texts and datasets are unchanged."""
    if not is_in_memory(x) or is_text(x):
        return x
    inputs = x if isinstance(x, Mapping) else {"token_ids": x}
    if set(inputs) != {"token_ids"}:
        return x
    ids = _read_token_ids(inputs["token_ids"], "token_ids")
    return {"token_ids": ids, "padding_mask": np.ones(ids.shape, bool)}


def _read_token_columns(columns: Mapping, y: object) -> tuple[dict[str, np.ndarray], object]:
    """Returns the model's inputs and the targets for `TOKEN_COLUMNS`, whose rows are padded."""
    if "position_ids" in columns or ("labels" in columns and y is not None):
        raise ValueError('Remove "position_ids" from `x`, and pass only one of "labels" and `y`.')
    arrays = {name: columns[name] for name in TOKEN_COLUMNS if name in columns}
    if not hasattr(rows := arrays["input_ids"], "shape"):
        # torch's default collate function turns lists of ids into one tensor for each position.
        lengths = [len(row) if isinstance(row, list | tuple | np.ndarray) else -1 for row in rows]
        arrays.setdefault("attention_mask", [[1] * length for length in lengths])
        for name, column in arrays.items():
            if [len(row) if np.ndim(row) else 0 for row in column] != lengths:
                raise ValueError(
                    f'"{name}" must be a 2D array, or lists as long as those of "input_ids". For '
                    'a DataLoader, use a padding collate_fn or `dataset.with_format("torch")`.'
                )
            options = {"dtype": "int64", "padding": "post", "value": TOKEN_COLUMNS[name]}
            arrays[name] = keras.utils.pad_sequences(column, **options)
    if "labels" in arrays:
        labels = _read_token_ids(arrays["labels"], "labels")
        y = np.where(labels == TOKEN_COLUMNS["labels"], MASKED_TARGET, labels)
    mask = arrays.get("attention_mask", np.ones(np.shape(arrays["input_ids"])))
    return {"token_ids": arrays["input_ids"], "padding_mask": mask}, y


def get_text_batch_size(element: object) -> int | None:
    """Returns the number of texts or pairs in a dataset's element, or None if it is not a batch."""
    texts = element.get("prompts") if isinstance(element, Mapping) else element
    if texts is None or is_conversation(texts):
        return None
    shape = np.asarray(texts, dtype=object).shape
    return shape[0] if shape else None


def read_pairs(element: object) -> list:
    """Returns the records in a batch of keras-hub's "prompts" and "responses", else `[element]`."""
    if not (isinstance(element, Mapping) and {"prompts", "responses"} <= element.keys()):
        return [element]
    prompts, responses = (_decode_texts(element[name]) for name in ("prompts", "responses"))
    if len(prompts) != len(responses):
        raise ValueError(f"There are {len(prompts)} prompts and {len(responses)} responses.")
    if get_text_batch_size(element) is None:
        return [{**element, "prompts": prompts[0], "responses": responses[0]}]
    return [{"prompts": p, "responses": r} for p, r in zip(prompts, responses, strict=True)]


def read_batch(
    backbone: NanochatBackbone, x: object, y: object, sample_weight: object
) -> TrainingBatch:
    """Returns a validated batch with defaults filled in. Without `y`, targets are next tokens."""
    inputs, is_shifted = x if isinstance(x, Mapping) else {"token_ids": x}, y is not None
    if "input_ids" in inputs:
        inputs, y = _read_token_columns(inputs, y)
    if "token_ids" not in inputs or set(inputs) - {"token_ids", "padding_mask"}:
        raise ValueError(
            f'`x` has {list(inputs)}, and takes "token_ids" and "padding_mask", or "prompts" and '
            f'"responses", or {list(TOKEN_COLUMNS)}.'
        )
    ids = _read_token_ids(inputs["token_ids"], "token_ids")
    mask = _convert_to_array(inputs.get("padding_mask", np.ones(ids.shape))).astype(bool)
    targets = ids if y is None else _read_token_ids(y, "The targets")
    weights = _read_sample_weights(sample_weight, len(ids))
    has_valid_weights = weights.shape in (ids.shape, ids.shape[:1])
    if not (ids.shape == mask.shape == targets.shape and has_valid_weights):
        raise ValueError(
            f"token_ids has shape {ids.shape}, which padding_mask {mask.shape} and the targets "
            f"{targets.shape} must share. sample_weight {weights.shape} needs one value for each "
            "token or each sequence."
        )
    weights = np.where(mask & (targets != MASKED_TARGET), weights.reshape(len(ids), -1), 0)
    if not is_shifted:
        ids, mask = _read_token_ids(ids[:, :-1], "token_ids"), mask[:, :-1]
        targets, weights = targets[:, 1:], np.where(mask, weights[:, 1:], 0)
    ids, targets = np.where(mask, ids, 0), np.where(weights != 0, targets, 0)
    backbone.check_ids(ids)
    backbone.check_ids(targets, "The array of targets")
    model_inputs = {"token_ids": ids.astype("int32"), "padding_mask": mask}
    return model_inputs, targets.astype("int32"), weights


def get_byte_count(leaf: object) -> int:
    """Returns the approximate memory of an array, a tensor or a Python value."""
    if not hasattr(leaf, "shape"):
        return sys.getsizeof(leaf)
    array = _convert_to_array(leaf)
    return sum(map(sys.getsizeof, array.flat)) if array.dtype == object else array.nbytes


def get_dataset_length(dataset: Any) -> int | None:
    """Returns the length: `sys.maxsize` if it is infinite, as in grain, and None if unknown."""
    if hasattr(dataset, "cardinality"):
        cardinality = int(dataset.cardinality())
        return {-1: sys.maxsize, -2: None}.get(cardinality, cardinality)
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def _iterate_epoch(dataset: Iterable) -> Iterator:
    """Yields the elements of one epoch, and calls the hooks of a `PyDataset` as Keras does."""
    if has_hooks := isinstance(dataset, keras.utils.PyDataset):
        dataset.on_epoch_begin()  # type: ignore[attr-defined]
    for element in dataset:  # noqa: UP028 (`yield from` would close the caller's generator)
        yield element
    if has_hooks:
        dataset.on_epoch_end()  # type: ignore[attr-defined]


def peek_epochs(
    dataset: Iterable, steps_name: str, repeat: bool
) -> tuple[object, Callable[[], Iterator[Iterable]]]:
    """Returns the first element without consuming it, and a function that iterates over epochs."""
    iterator, is_iterator = _iterate_epoch(dataset), isinstance(dataset, Iterator)
    if (first_element := next(iterator, None)) is None:
        raise ValueError("The data is empty: it yields no batch.")
    started_epochs = [itertools.chain([first_element], iterator)]

    def iterate_epochs() -> Iterator[Iterable]:
        while started_epochs or not is_iterator:
            yield started_epochs.pop() if started_epochs else _iterate_epoch(dataset)
            if not repeat:
                break
        raise ValueError(
            f"The data is exhausted: it has fewer than `{steps_name}` batches for every epoch. "
            f"Reduce or omit `{steps_name}`, or make a generator repeat."
        )

    return first_element, iterate_epochs
