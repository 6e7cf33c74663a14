import keras
import numpy as np
import pytest
from helpers import build_inputs, build_tiny_lm, generate_token_ids, to_numpy

import keras_nanochat as kn

INPUTS = build_inputs(generate_token_ids(2, 16))


def assert_same_values(actual, expected):
    assert [x.path for x in actual.weights] == [x.path for x in expected.weights]
    for left, right in zip(actual.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_array_equal(left, right)


def test_int8_model_with_adapters_reloads_with_its_loss(tmp_path):
    lm = build_tiny_lm(num_layers=1)
    lm.quantize("int8")
    lm.backbone.enable_lora(2)
    lm.compile()
    initial_loss = lm.fit(INPUTS, epochs=3, verbose=0).history["loss"][0]
    loss = lm.evaluate(INPUTS, verbose=0)
    assert loss < initial_loss
    lm.save_to_preset(tmp_path / "preset")
    loaded = kn.from_preset(tmp_path / "preset")
    assert loaded.evaluate(INPUTS, verbose=0) == loss
    assert len(loaded.trainable_weights) == 4
    lm.save(tmp_path / "model.keras")
    assert_same_values(keras.saving.load_model(tmp_path / "model.keras").backbone, lm.backbone)


@pytest.mark.one_backend
def test_adapters_enabled_before_int8_are_saved(tmp_path):
    backbone = build_tiny_lm(num_layers=1).backbone
    backbone.enable_lora(2, ["query", "head"])
    for dense in backbone.get_lora_layers().values():
        dense.lora_kernel_b.assign(np.full(dense.lora_kernel_b.shape, 0.1))
    hidden = keras.ops.zeros(1)
    float_head = to_numpy(backbone.exit.get_head_kernel(hidden))
    backbone.quantize("int8")
    np.testing.assert_allclose(
        to_numpy(backbone.exit.get_head_kernel(hidden)), float_head, atol=2e-3
    )
    backbone.save_to_preset(tmp_path, max_shard_size=5e-5)
    assert (tmp_path / "model.weights.json").exists()
    assert_same_values(kn.NanochatBackbone.from_preset(tmp_path), backbone)


@pytest.mark.one_backend
def test_mixed_precision_merges_adapters_in_float32(tmp_path):
    backbone = build_tiny_lm(num_layers=1, dtype="mixed_bfloat16").backbone
    dense = backbone.transformer_layers[0].attention.query_dense
    kernel = to_numpy(dense.kernel).copy()
    backbone.enable_lora(2)
    dense.lora_kernel_b.assign(np.full((2, 48), 1e-4))
    expected = kernel + to_numpy(dense.lora_kernel_a) @ to_numpy(dense.lora_kernel_b)
    backbone.save_to_preset(tmp_path)
    loaded = kn.NanochatBackbone.from_preset(tmp_path).transformer_layers[0].attention.query_dense
    np.testing.assert_allclose(to_numpy(loaded.kernel), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("has_adapters", [True, pytest.param(False, marks=pytest.mark.verify)])
def test_keras_file_resumes_with_the_same_trainable_weights_and_optimizer(has_adapters, tmp_path):
    lm = build_tiny_lm(num_layers=1)
    if has_adapters:
        lm.backbone.enable_lora(2)
        lm.backbone.exit.head.trainable = True
    else:
        lm.backbone.transformer_layers[0].attention.trainable = False
    lm.compile(keras.optimizers.Adam(0.01))
    lm.fit(INPUTS, epochs=2, verbose=0)
    lm.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [x.path for x in loaded.trainable_weights] == [x.path for x in lm.trainable_weights]
    for model in (lm, loaded):
        model.fit(INPUTS, epochs=2, verbose=0)
    assert_same_values(loaded.backbone, lm.backbone)


@pytest.mark.one_backend
def test_weights_file_is_merged_and_leaves_adapters_that_can_train(tmp_path):
    backbone, plain = (build_tiny_lm(num_layers=1).backbone for _ in range(2))
    backbone.enable_lora(2, ["head"])
    dense = backbone.exit.head
    dense.lora_kernel_b.assign(np.full(dense.lora_kernel_b.shape, 0.1))
    expected = to_numpy(dense.kernel).copy()
    backbone.save_weights(tmp_path / "model.weights.h5")
    for model in (backbone, plain):
        model.load_weights(tmp_path / "model.weights.h5")
        np.testing.assert_allclose(to_numpy(model.exit.head.kernel), expected, atol=1e-7)
    assert to_numpy(dense.lora_kernel_a).any()
