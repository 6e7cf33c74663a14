import keras
import numpy as np
import pytest
from helpers import UPSTREAM_CHECKPOINT, build_inputs, build_tiny_lm, generate_token_ids, to_numpy

import keras_nanochat as kn
from keras_nanochat import backends


def compute_reference_attention(query, key, value, window):
    group_size = query.shape[2] // key.shape[2]
    key, value = (np.repeat(x, group_size, axis=2) for x in (key, value))
    distance = np.arange(query.shape[1])[:, None] - np.arange(query.shape[1])
    scores = np.einsum("bqhd,bkhd->bhqk", query, key)
    weights = np.where((distance >= 0) & (distance <= window), np.exp(scores), 0)
    return np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), value)


@pytest.mark.parametrize(
    ("sequence_length", "window", "kv_heads"), [(1, 4, 4), (300, 70, 2), (200, 512, 1)]
)
def test_attention_matches_reference(sequence_length, window, kv_heads):
    rng = np.random.default_rng(0)
    arrays = [
        rng.normal(0, 0.5, (2, sequence_length, h, 8)).astype("float32")
        for h in (4, kv_heads, kv_heads)
    ]
    result = backends.attention.compute_attention(*map(keras.ops.convert_to_tensor, arrays), window)
    np.testing.assert_allclose(
        to_numpy(result), compute_reference_attention(*arrays, window), atol=1e-5
    )


def test_padding_position_does_not_affect_real_tokens():
    lm, ids = build_tiny_lm(num_key_value_heads=1), generate_token_ids(1, 20)
    expected = to_numpy(lm(build_inputs(ids)))[0]
    mask = np.zeros((4, 28), bool)
    mask[0, :20] = mask[1, 8:] = mask[2, :9] = mask[2, 17:] = True
    padded = np.full(mask.shape, -7, "int32")
    padded[mask] = np.tile(ids[0], 3)
    logits = to_numpy(lm({"token_ids": padded, "padding_mask": mask}))
    assert np.isfinite(logits).all()
    for index in range(3):
        np.testing.assert_allclose(logits[index, mask[index]], expected, atol=1e-5)


def test_initialization_matches_upstream():
    backbone = kn.NanochatBackbone(1000, 4, 2, 128)
    weights = {weight.path: to_numpy(weight) for weight in backbone.weights}
    assert backbone.count_params() == backbone.architecture.parameters
    assert backbone.is_untrained()
    stddevs = {
        "token_embedding/embeddings": 0.8,
        "value_embedding_3/embeddings": 128**-0.5,
        "exit/head/kernel": 0.001,
        "transformer_layer_1/attention/query/kernel": 128**-0.5,
        "transformer_layer_1/attention/output/kernel": 0,
        "transformer_layer_1/feedforward_input/kernel": 0.4 * 128**-0.5,
        "transformer_layer_1/feedforward_output/kernel": 0,
    }
    for path, stddev in stddevs.items():
        assert weights[path].std() == pytest.approx(stddev, rel=0.03), path
    for name, endpoints in (("residual", (1.15, 1.05)), ("x0", (0.2, 0.05))):
        values = [weights[f"transformer_layer_{i}/{name}_lambda"] for i in range(4)]
        np.testing.assert_allclose(values, np.linspace(*endpoints, 4), rtol=1e-6)
    assert (weights["entry/smear_lambda"], weights["exit/backout_lambda"]) == (0, np.float32(0.2))
    gate = weights["transformer_layer_1/attention/gate/kernel"]
    assert gate.min() >= 0 and 0.01 < gate.max() <= 0.02
    query, key = (weights[f"transformer_layer_0/attention/{n}/kernel"] for n in ("query", "key"))
    assert not np.array_equal(query, key)


def test_bfloat16_keeps_float32_weights_and_logits():
    expected = np.load(UPSTREAM_CHECKPOINT / "forward.npz")
    lm = kn.from_preset(UPSTREAM_CHECKPOINT, dtype="bfloat16")
    inputs = build_inputs(expected["token_ids"])
    assert {weight.dtype for weight in lm.weights} == {"float32"}
    assert keras.backend.standardize_dtype(lm.backbone(inputs).dtype) == "bfloat16"
    logits = to_numpy(lm(inputs))
    assert logits.dtype == "float32"
    assert 1e-4 < np.abs(logits - expected["logits"]).mean() < 0.05


def test_lora_and_int8_change_logits():
    lm, inputs = build_tiny_lm(), build_inputs(generate_token_ids(4, 32))
    initial_logits = to_numpy(lm(inputs))
    lm.backbone.enable_lora(2)
    assert len(lm.trainable_weights) == 8
    lm.fit(inputs, epochs=3, verbose=0)
    lm.backbone.exit.trainable = True
    with pytest.raises(ValueError, match=r"Call `compile\(\)`"):
        lm.fit(inputs)
    assert np.abs(to_numpy(lm(inputs)) - initial_logits).max() > 1e-4
    lm = build_tiny_lm()
    lm.quantize("int8")
    assert lm.backbone.transformer_layers[0].feedforward_input.kernel.dtype == "int8"
    assert 0 < np.abs(to_numpy(lm(inputs)) - initial_logits).mean() < 0.05


def test_predict_accepts_texts_and_ids():
    lm = build_tiny_lm()
    inputs = keras.tree.map_structure(to_numpy, lm.preprocessor(["Tom ran.", "Hi"])[0])
    expected = to_numpy(lm(inputs))
    np.testing.assert_allclose(lm.predict(["Tom ran.", "Hi"], verbose=0), expected, atol=1e-5)
    np.testing.assert_allclose(lm.predict(inputs, verbose=0), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_query_heads": 5}, "num_query_heads=5 must divide hidden_dim=48"),
        ({"num_query_heads": 3, "num_key_value_heads": 2}, "num_key_value_heads=2 must divide"),
        ({"window_pattern": "SX"}, "window_pattern='SX'"),
        ({"num_layers": 0}, "num_layers"),
        ({"hidden_dim": 16}, "at least 24"),
        ({"logit_soft_cap": 0}, "logit_soft_cap"),
        ({"vocabulary_size": 600}, "tokenizer has 500 tokens and does not match"),
    ],
)
def test_invalid_architectures_are_rejected(overrides, message):
    with pytest.raises(ValueError, match=message):
        build_tiny_lm(**overrides)


@pytest.mark.parametrize("invalid_id", [-1, 500])
def test_out_of_range_ids_are_rejected(invalid_id):
    lm = build_tiny_lm()
    for call in (lm, lm.backbone, lm.predict, lm.fit, lm.evaluate):
        with pytest.raises(ValueError, match=f"id {invalid_id}, which is out of range"):
            call(build_inputs([[invalid_id, 2, 3]]))
