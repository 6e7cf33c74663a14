"""Property tests on seeded random inputs."""

import math
import random

import numpy as np
import pytest
from helpers import UPSTREAM_CHECKPOINT, build_inputs, build_tiny_lm, generate_token_ids, to_numpy

import keras_nanochat as kn
from keras_nanochat.data.packing import pack_documents
from keras_nanochat.generation.detokenizer import detokenize_reply, evaluate_expression
from keras_nanochat.generation.model_runner import get_model_runner


@pytest.fixture(scope="module")
def tokenizer():
    return kn.NanochatTokenizer.from_preset(UPSTREAM_CHECKPOINT)


@pytest.mark.one_backend
def test_any_text_round_trips_and_its_bytes_are_counted(tokenizer):
    rng, byte_counts = random.Random(0), tokenizer.get_token_byte_counts()
    parts = [*" \t\r\n\0'", "the", "12345", "é", "e\u0301", "語", "🙂", *tokenizer.special_tokens]
    parts += ["'S", "'ll", "!?", "\xa0", "\u2028", "\x85", "²"]
    upstream_encoding = tokenizer.build_upstream_encoding()
    for _ in range(5000):
        candidates = [*parts, chr(rng.randrange(0xD800)), chr(rng.randrange(0xE000, 0x110000))]
        ids = tokenizer(text := "".join(rng.choices(candidates, k=rng.randrange(30))))
        assert ids == upstream_encoding.encode_ordinary(text)
        assert tokenizer.decode(ids) == detokenize_reply(tokenizer, ids) == text
        assert set(tokenizer.special_token_ids).isdisjoint(ids)
        assert byte_counts[ids].sum() == len(text.encode())


@pytest.mark.one_backend
def test_long_whitespace_run_and_lone_surrogate(tokenizer):
    text = f"a{' ' * 2_000_000}b"
    assert tokenizer.decode(tokenizer(text)) == text
    assert tokenizer.decode(tokenizer("a\ud83d")) == "a\ufffd"
    assert kn.NanochatTokenizer.train([text, "a\ud83d"], 270).vocabulary_size() == 270


@pytest.mark.one_backend
def test_packing_preserves_token_order_and_document_weights():
    rng, bos = np.random.default_rng(0), 99
    for _ in range(300):
        sequence_length, sizes = rng.integers(1, 20), rng.integers(1, 40, rng.integers(1, 9))
        documents = [np.array([bos, *rng.integers(0, bos, size)]) for size in sizes]
        ids, weights = pack_documents(documents, sequence_length, np.arange(1, 1 + len(sizes)))
        is_real = (ids[:, 1:] != bos) & (weights > 0)
        assert (ids[:, 0] == bos).all() and (weights[:-1] > 0).all()
        assert ids[:, 1:][is_real].tolist() == [token for d in documents for token in d[1:]]
        assert weights[is_real].tolist() == np.repeat(np.arange(1, 1 + len(sizes)), sizes).tolist()


def test_kv_cache_matches_full_logits_for_any_lengths():
    lm, rng = build_tiny_lm(num_layers=1), np.random.default_rng(0)
    runner, ids = get_model_runner(lm), generate_token_ids(4, 600)
    expected = to_numpy(lm(build_inputs(ids)))
    for _ in range(10):
        lengths = rng.integers(1, 590, 4).astype("int32")
        texts = [x[:length].tolist() for x, length in zip(ids, lengths, strict=True)]
        cache = runner.prefill(runner.get_packed_weights(), runner.allocate_cache(4, 1024), texts)
        for positions in lengths + np.arange(3, dtype="int32")[:, None]:
            logits, cache = runner.compute_next_logits(
                runner.get_packed_weights(), cache, ids[range(4), positions], positions
            )
            np.testing.assert_allclose(to_numpy(logits), expected[range(4), positions], atol=1e-4)


@pytest.mark.one_backend
def test_calculator_returns_finite_number_or_none():
    rng = random.Random(0)
    expressions = (
        "".join(rng.choices("0129.,+-*/() '\"e_\n", k=rng.randrange(9))) for _ in range(9999)
    )
    values = [float(value) for value in map(evaluate_expression, expressions) if value is not None]
    assert len(values) > 100 and all(map(math.isfinite, values))
