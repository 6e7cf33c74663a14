"""keras-hub's test harnesses, LoRA and int8."""

import keras
import numpy as np
import pytest
from helpers import UPSTREAM_CHECKPOINT, build_inputs, build_tiny_lm, generate_token_ids, to_numpy

import keras_nanochat as kn

GREEDY = {"max_new_tokens": 8, "temperature": 0, "stop_token_ids": None}
SIZES = {"vocabulary_size": 500, "num_layers": 1, "num_query_heads": 2, "hidden_dim": 32}
TEXTS = ["the cat sat", "a bird"]


@pytest.fixture
def harness():
    pytest.importorskip("tensorflow")
    from keras_hub.src.tests.test_case import TestCase

    return TestCase()


@pytest.fixture
def tokenizer():
    return kn.NanochatTokenizer.from_preset(UPSTREAM_CHECKPOINT)


@pytest.mark.verify
def test_backbone_harness(harness):
    harness.run_backbone_test(
        kn.NanochatBackbone, SIZES, build_inputs(generate_token_ids(2, 5)), (2, 5, 32)
    )


@pytest.mark.verify
def test_task_harness(harness, tokenizer):
    arguments = {
        "backbone": kn.NanochatBackbone(**SIZES),
        "preprocessor": kn.NanochatCausalLMPreprocessor(tokenizer, 8),
    }
    harness.run_task_test(kn.NanochatCausalLM, arguments, (TEXTS,), (2, 8, 500))


def test_tokenizer_and_preprocessor_harnesses(harness, tokenizer):
    ids = [tokenizer.encode(text) for text in TEXTS]
    arguments = {"vocabulary": tokenizer.get_ordinary_tokens()}
    harness.run_preprocessing_layer_test(kn.NanochatTokenizer, arguments, TEXTS, ids)
    harness.init_kwargs = {"tokenizer": tokenizer, "sequence_length": 8}
    harness.run_preprocessor_test(kn.NanochatCausalLMPreprocessor, harness.init_kwargs, TEXTS)


def test_lora_adapters_train_decode_and_round_trip(tmp_path):
    lm, batch = build_tiny_lm(num_layers=1), build_inputs(generate_token_ids(1, 9))
    initial_logits = to_numpy(lm(batch))
    with pytest.raises(ValueError, match="target_layer_names"):
        lm.backbone.enable_lora(2, ["q_proj"])
    lm.backbone.enable_lora(2)
    assert len(lm.trainable_weights) == 4
    lm.compile(keras.optimizers.Adam(0.3))
    lm.fit(generate_token_ids(4, 9), epochs=2, verbose=0)
    tuned_logits = to_numpy(lm(batch))
    assert np.abs(tuned_logits - initial_logits).max() > 0.1
    ((first_token, *_),) = kn.Engine(lm).generate(batch["token_ids"], **GREEDY)
    assert first_token == tuned_logits[0, -1].argmax()
    lm.backbone.save_lora_weights(tmp_path / "a.lora.h5")
    base_lm = build_tiny_lm(num_layers=1)
    base_lm.backbone.load_lora_weights(tmp_path / "a.lora.h5")
    lm.save_to_preset(tmp_path / "merged")
    for other in (base_lm, kn.from_preset(tmp_path / "merged")):
        np.testing.assert_allclose(to_numpy(other(batch)), tuned_logits, atol=1e-4)
    with pytest.raises(ValueError, match="do not match the model"):
        build_tiny_lm().backbone.load_lora_weights(tmp_path / "a.lora.h5")


def test_int8_round_trip(tmp_path):
    lm, batch = build_tiny_lm(num_layers=1), build_inputs(generate_token_ids(1, 9))
    lm.save_to_preset(tmp_path / "float32")
    with pytest.raises(ValueError, match="not supported"):
        lm.quantize("int4")
    lm.quantize("int8")
    lm.save_to_preset(tmp_path / "int8")
    reloaded = kn.from_preset(tmp_path / "int8")
    np.testing.assert_array_equal(to_numpy(reloaded(batch)), to_numpy(lm(batch)))
    int8_bytes, float32_bytes = (
        (tmp_path / n / "model.weights.h5").stat().st_size for n in ("int8", "float32")
    )
    assert int8_bytes < 0.5 * float32_bytes
    with pytest.raises(ValueError, match="int8 model's matrices cannot be trained"):
        reloaded.fit(generate_token_ids(4, 9))
