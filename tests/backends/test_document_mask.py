import jax
import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    build_inputs,
    build_tiny_lm,
    compute_loss_and_gradients,
    generate_token_ids,
    jax_only,
    to_numpy,
)

import keras_nanochat as kn
from keras_nanochat import backends

BOUNDARIES = [0, 1, 130, 200]


def compute_outputs_and_gradients(attend, *arrays):
    """Returns the outputs, and the gradients of their sum of squares."""
    operands = [keras.ops.convert_to_tensor(x) for x in arrays]
    if BACKEND == "jax":

        def run_passes(*operands):
            outputs, pull_back = jax.vjp(attend, *operands)
            return outputs, *pull_back(2 * outputs)

        return jax.jit(run_passes)(*operands)
    outputs = attend(*(x.requires_grad_() for x in operands))
    outputs.square().sum().backward()
    return outputs, *(x.grad for x in operands)


@pytest.mark.parametrize("window", [70, 512])
def test_masked_attention_equals_attention_over_each_document(window):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(0, 0.5, (1, 200, heads, 8)).astype("float32") for heads in (4, 2, 2)]
    ids = keras.ops.convert_to_tensor(np.repeat([1, 2, 3], np.diff(BOUNDARIES))[None], "int32")
    attend = backends.attention.compute_attention

    def attend_separately(*operands):
        slices = map(slice, BOUNDARIES[:-1], BOUNDARIES[1:])
        parts = [attend(*(x[:, part] for x in operands), window) for part in slices]
        return keras.ops.concatenate(parts, axis=1)

    actual = compute_outputs_and_gradients(lambda *x: attend(*x, window, document_ids=ids), *arrays)
    expected = compute_outputs_and_gradients(attend_separately, *arrays)
    for left, right in zip(actual, expected, strict=True):
        np.testing.assert_allclose(to_numpy(left), to_numpy(right), atol=2e-5)


def test_kernel_selection_explains_the_document_mask(monkeypatch):
    if BACKEND == "jax":
        monkeypatch.setattr(backends.devices, "get_platform", lambda: "gpu")
    kernel = backends.attention.select_attention_kernel("bfloat16", 128, use_document_mask=True)
    assert "document mask" in kernel.reason


@jax_only
@pytest.mark.verify
def test_sharded_splash_step_matches_one_device_with_all_options():
    options = {"use_document_mask": True, "tie_embeddings": True, "use_norm_scales": True}
    options |= {"mlp_activation": "swiglu", "hidden_dim": 64, "num_layers": 3, "short_window": 70}
    ids = generate_token_ids(4, 100)
    ids[np.arange(4), [10, 50, 0, 99]] = 491
    batch = build_inputs(ids), np.roll(ids, -1, axis=1), np.ones(ids.shape, "float32")
    lm = build_tiny_lm(sequence_length=100, **options)
    expected_logits = lm.predict(batch[0], verbose=0)
    expected = compute_loss_and_gradients(lm.backbone, batch, 1)[2]
    kn.distribute("fsdp", 2)
    with backends.devices.override_platform("tpu", interpret=True):
        lm = build_tiny_lm(sequence_length=100, **options)
        actual = compute_loss_and_gradients(lm.backbone, batch, 1)[2]
        logits = backends.train_step.compile_stateless(lm, lm.weights)(batch[0])
    np.testing.assert_allclose(logits, expected_logits, atol=1e-4)
    for weight, left, right in zip(lm.backbone.weights, actual, expected, strict=True):
        left, right = to_numpy(left), to_numpy(right)
        assert np.linalg.norm(left - right) <= 1e-4 * np.linalg.norm(right), weight.path
        if weight.path.endswith(("feedforward_gate/kernel", "tied_embedding/embeddings")):
            assert weight.value.addressable_shards[0].data.size == weight.value.size // 8


@jax_only
@pytest.mark.verify
def test_masked_splash_lowers_for_a_tpu():
    def compute_gradient(heads, ids):
        attend = backends.attention.compute_attention
        return jax.grad(lambda x: attend(x, x, x, 512, document_ids=ids).sum())(heads)

    heads = jax.ShapeDtypeStruct((2, 2048, 2, 128), "bfloat16")
    ids = jax.ShapeDtypeStruct((2, 2048), "int32")
    with backends.devices.override_platform("tpu"):
        exported = jax.export.export(jax.jit(compute_gradient), platforms=["tpu"])(heads, ids)
    assert "splash_mha_fwd_segmented" in exported.mlir_module()
