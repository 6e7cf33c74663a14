"""Validation of one element of user data: texts, or a batch of token ids."""

from collections.abc import Mapping

import keras
import numpy as np

from keras_nanochat.data.conversations.records import is_conversation
from keras_nanochat.data.dataset import TrainingBatch
from keras_nanochat.model.backbone import NanochatBackbone

type WeightedText = tuple[str, float]  # a document and its weight
MASKED_TARGET = -1  # upstream's ignore index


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
    texts = x if isinstance(x, list | tuple) else np.asarray(x, dtype=object).ravel().tolist()
    weights = _read_sample_weights(sample_weight, len(texts)).ravel()
    if len(weights) != len(texts):
        raise ValueError(f"sample_weight has {len(weights)} values for {len(texts)} texts.")
    for index, text in enumerate(texts):
        if not isinstance(text, str | bytes):
            raise ValueError(f"Item {index} of the texts is {text!r:.80}. Expected str or bytes.")
    texts = [text.decode() if isinstance(text, bytes) else text for text in texts]
    return [(text, weight) for text, weight in zip(texts, weights, strict=True) if text]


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


def read_batch(
    backbone: NanochatBackbone, x: object, y: object, sample_weight: object
) -> TrainingBatch:
    """Returns a validated batch with defaults filled in. Without `y`, targets are next tokens."""
    inputs = x if isinstance(x, Mapping) else {"token_ids": x}
    if "token_ids" not in inputs or set(inputs) - {"token_ids", "padding_mask"}:
        raise ValueError(f'`x` takes "token_ids" and "padding_mask", and has {list(inputs)}.')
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
    if y is None:
        ids, mask = _read_token_ids(ids[:, :-1], "token_ids"), mask[:, :-1]
        targets, weights = targets[:, 1:], np.where(mask, weights[:, 1:], 0)
    ids, targets = np.where(mask, ids, 0), np.where(weights != 0, targets, 0)
    backbone.check_ids(ids)
    backbone.check_ids(targets, "The array of targets")
    model_inputs = {"token_ids": ids.astype("int32"), "padding_mask": mask}
    return model_inputs, targets.astype("int32"), weights
