"""The forms of data that `fit` accepts give the batches of their plain equivalents."""

import itertools

import numpy as np
import pandas as pd
import pytest
from helpers import build_tiny_lm, generate_stories

from keras_nanochat.data import input_adapters
from keras_nanochat.data.input_adapters import InputAdapter, split_validation

TEXTS = generate_stories(40)
PAIRS = {"prompts": [f"Q{n}" for n in range(40)], "responses": ["Tom " * 5] * 40}
ROWS = [
    {"input_ids": [5, 6, 7, 8], "attention_mask": [1] * 4, "labels": [-100, -100, 7, 8]},
    {"input_ids": [9, 10, 11], "attention_mask": [1] * 3, "labels": [9, 10, -100]},
]
ARRAYS = {
    "input_ids": np.array([[5, 6, 7, 8], [9, 10, 11, 99]]),
    "attention_mask": np.array([[1, 1, 1, 1], [1, 1, 1, 0]]),
    "labels": np.array([[-100, -100, 7, 8], [9, 10, -100, 99]]),
}


@pytest.fixture(scope="module")
def lm():
    return build_tiny_lm(trained=False)


def read_batches(lm, data, **options):
    dataset = InputAdapter(lm, **options)(data)
    batches = itertools.islice(dataset.iterate_batches(), dataset.steps_per_epoch)
    return [(x["token_ids"].tolist(), y.tolist(), weights.tolist()) for x, y, weights in batches]


def load_torch(rows, batch_size):
    from torch.utils.data import DataLoader

    return DataLoader(rows, batch_size)


def load_tensorflow(columns, batch_size):
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices(columns)
    return dataset.batch(batch_size) if batch_size else dataset


@pytest.mark.one_backend
@pytest.mark.parametrize("load", [load_torch, load_tensorflow])
@pytest.mark.parametrize("batch_size", [None, 1, 2, 4])
def test_batched_texts_keep_their_batch_size(lm, load, batch_size):
    expected = read_batches(lm, TEXTS, batch_size=batch_size)
    assert read_batches(lm, load(TEXTS, batch_size)) == expected
    assert InputAdapter(lm, steps=1)(load(TEXTS, batch_size)).batch_shape[0] == (batch_size or 32)
    assert InputAdapter(lm, batch_size=8)(load(TEXTS, batch_size)).batch_shape[0] == 8


@pytest.mark.one_backend
def test_prompts_and_responses_are_conversations(lm):
    chats = [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        for prompt, response in zip(*PAIRS.values(), strict=True)
    ]
    frame = pd.DataFrame(PAIRS)
    records, arrays = frame.to_dict("records"), {k: np.array(v) for k, v in PAIRS.items()}
    for data in (PAIRS, arrays, frame, records, load_tensorflow(PAIRS, None)):
        assert read_batches(lm, data) == read_batches(lm, chats)
    for data in (load_tensorflow(PAIRS, 4), load_torch(records, 4)):
        assert read_batches(lm, data) == read_batches(lm, chats, batch_size=4)
    assert split_validation((PAIRS,), 0.05)[1][0]["prompts"] == ["Q38", "Q39"]
    with pytest.raises(ValueError, match="40 prompts and 1 responses"):
        read_batches(lm, PAIRS | {"responses": ["A"]})


def test_labels_are_shifted_and_masked_as_in_transformers(lm):
    import datasets

    table = datasets.Dataset.from_list([row | {"text": "unused"} for row in ROWS])
    padded_rows = [{name: array[index] for name, array in ARRAYS.items()} for index in range(2)]
    expected = [([[5, 6, 7], [9, 10, 11]], [[0, 7, 8], [10, 0, 0]], [[0, 1, 1], [1, 0, 0]])]
    tables = (table, table.to_dict(), table.with_format("torch"), pd.DataFrame(ROWS))
    for data in (ARRAYS, [ARRAYS], ROWS, load_torch(padded_rows, 2), *tables):
        assert read_batches(lm, data) == expected
    [(_, targets, weights)] = read_batches(lm, {"input_ids": table.to_dict()["input_ids"]})
    assert (targets, weights) == ([[6, 7, 8], [10, 11, 0]], [[1, 1, 1], [1, 1, 0]])


@pytest.mark.one_backend
def test_misaligned_token_columns_are_rejected(lm):
    for data, message in (
        ([ROWS[0], ROWS[1] | {"labels": [9]}], '"labels" must be a 2D array'),
        ([row | {"labels": 1} for row in ROWS], '"labels" must be a 2D array'),
        (load_torch([ROWS[0]] * 2, 2), "use a padding collate_fn"),
        (ARRAYS | {"position_ids": ARRAYS["labels"]}, 'Remove "position_ids"'),
    ):
        with pytest.raises(ValueError, match=message):
            read_batches(lm, data)


@pytest.mark.one_backend
def test_buffer_limit_counts_the_texts_in_object_arrays(lm, monkeypatch):
    monkeypatch.setattr(input_adapters, "MAX_BUFFERED_BYTES", 10_000)
    batches = (np.array(["a" * 1000] * 2, dtype=object) for _ in range(20))
    with pytest.raises(ValueError, match="too long to count"):
        InputAdapter(lm)(batches)
