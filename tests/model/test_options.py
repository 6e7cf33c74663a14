import dataclasses
import functools
import json
import math

import keras
import numpy as np
import pytest
from helpers import (
    assert_same_weights,
    build_inputs,
    build_tiny_lm,
    compute_loss_and_gradients,
    generate_token_ids,
    to_numpy,
)

import keras_nanochat as kn
from keras_nanochat import backends
from keras_nanochat.cli.main import parse_arguments
from keras_nanochat.config.architecture import ARCHITECTURE_FIELDS
from keras_nanochat.config.commands.diagnostics import PlanSettings
from keras_nanochat.model import kv_cache
from keras_nanochat.model.ops import apply_linear

BOS = 491
OPTIONS = {
    "gelu": {"mlp_activation": "gelu"},
    "swiglu": {"mlp_activation": "swiglu"},
    "mlp_ratio": {"mlp_ratio": 1.5},
    "norm_scales": {"use_norm_scales": True},
    "norm_epsilon": {"norm_epsilon": 1e-2},
    "tied": {"tie_embeddings": True},
    "document_mask": {"use_document_mask": True},
    "value_embedding_interval": {"value_embedding_interval": 1},
}
ALL_OPTIONS = functools.reduce(dict.__or__, OPTIONS.values(), {"num_key_value_heads": 1})
# The fast suite tests the options together, and `make verify` also tests each alone.
each_option = pytest.mark.parametrize(
    "options",
    [
        pytest.param(ALL_OPTIONS, id="all"),
        *(pytest.param(x, id=name, marks=pytest.mark.verify) for name, x in OPTIONS.items()),
    ],
)


def generate_documents():
    """Two sequences. The first starts inside a document, and the second has an empty document."""
    ids = generate_token_ids(2, 24)
    ids[0, [5, 18]] = ids[1, [0, 12, 13]] = BOS
    return ids


def compute_logits(lm, ids):
    return lm.predict(build_inputs(ids), verbose=0)


def compute_cached_logits(lm, ids, chunk_size):
    """Decodes through ring buffers that are as small as the windows allow."""
    backbone = lm.backbone
    sizes = kv_cache.compute_buffer_sizes(backbone.architecture, ids.shape[1], chunk_size)
    cache = kv_cache.allocate_cache(backbone.architecture, len(ids), sizes, "float32")

    def call_chunk(chunk, cache, starts):
        hidden, cache = backbone.call_with_cache(chunk, cache, starts)
        return backbone.exit.compute_logits(hidden), cache

    call_chunk, outputs = backends.jit.jit_function(call_chunk), []
    for start in range(0, ids.shape[1], chunk_size):
        starts = np.full(len(ids), start, "int32")
        logits, cache = call_chunk(ids[:, start : start + chunk_size], cache, starts)
        outputs.append(to_numpy(logits))
    return np.concatenate(outputs, axis=1)


@each_option
def test_cached_decoding_equals_full_forward_pass(options):
    lm, ids = build_tiny_lm(**options), generate_documents()
    assert lm.backbone.count_params() == lm.backbone.architecture.parameters
    expected = compute_logits(lm, ids)
    np.testing.assert_allclose(compute_cached_logits(lm, ids, 4), expected, atol=2e-5)
    prompt = ids[0, :20].tolist()
    tokens = kn.Engine(lm).generate([prompt], 4, temperature=0, stop_token_ids=None)
    sequence = np.array([[*prompt, *tokens[0]]] * 2)
    assert compute_logits(lm, sequence)[0, 19:-1].argmax(-1).tolist() == tokens[0]


@each_option
def test_training_updates_every_weight_and_saving_keeps_them(options, tmp_path):
    lm, ids = build_tiny_lm(**options), generate_documents()
    inputs, targets = build_inputs(ids), np.roll(ids, -1, axis=1)
    logits = compute_logits(lm, ids)
    log_probabilities = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    expected_loss = -np.take_along_axis(log_probabilities, targets[..., None], -1).mean()
    initial_weights = [to_numpy(weight).copy() for weight in lm.weights]
    losses = lm.fit(inputs, targets, epochs=3, verbose=0).history["loss"]
    assert losses[0] == pytest.approx(expected_loss, abs=1e-5) and losses[2] < losses[0]
    for weight, initial in zip(lm.weights, initial_weights, strict=True):
        assert not np.array_equal(to_numpy(weight), initial), weight.path
    lm.save_to_preset(tmp_path)
    loaded = kn.from_preset(tmp_path)
    assert loaded.backbone.architecture == lm.backbone.architecture
    assert_same_weights(loaded, lm)


@pytest.mark.verify
def test_options_train_in_bfloat16_with_checkpointing_and_traced_regions():
    lm, ids = build_tiny_lm(dtype=None, **ALL_OPTIONS), generate_documents()
    lm.compile(precision="bfloat16", recompute=True, micro_batch_size=1, eager=False)
    expected_loss = lm.evaluate(build_inputs(ids), verbose=0)
    losses = lm.fit(build_inputs(ids), epochs=3, verbose=0).history["loss"]
    assert losses[0] == pytest.approx(expected_loss, abs=0.02) and losses[2] < losses[0]


@pytest.mark.verify
@each_option
def test_int8_and_lora_decode_like_the_full_forward_pass(options):
    lm, ids = build_tiny_lm(**options), generate_documents()
    float_logits = compute_logits(lm, ids)
    lm.quantize("int8")
    assert 0 < np.abs(compute_logits(lm, ids) - float_logits).mean() < 0.05
    lm.backbone.enable_lora(2, ["value", "feedforward_input"])
    lm.compile()
    losses = lm.fit(build_inputs(ids), epochs=3, verbose=0).history["loss"]
    assert losses[2] < losses[0]
    # Rounding activations to int8 amplifies float32's differences at a few positions.
    assert np.median(np.abs(compute_cached_logits(lm, ids, 4) - compute_logits(lm, ids))) < 1e-5


@pytest.mark.parametrize("activation", ["relu_squared", "gelu", "swiglu"])
def test_mlp_and_norm_match_their_formulas(activation):
    lm = build_tiny_lm(mlp_activation=activation, mlp_ratio=1.5, use_norm_scales=True, num_layers=1)
    layer = lm.backbone.transformer_layers[0]
    weights = {x.path.removeprefix("transformer_layer_0/"): to_numpy(x) for x in layer.weights}
    inputs = np.random.default_rng(0).normal(0, 3, (1, 5, 48)).astype("float32")
    x = inputs / np.sqrt((inputs**2).mean(-1, keepdims=True)) * weights["feedforward_norm_scale"]
    hidden = x @ weights["feedforward_input/kernel"]
    assert hidden.shape[-1] == 72
    if activation == "swiglu":
        gate = x @ weights["feedforward_gate/kernel"]
        hidden = hidden * gate / (1 + np.exp(-gate))
    elif activation == "gelu":
        hidden = hidden * (1 + np.vectorize(math.erf)(hidden / 2**0.5)) / 2
    else:
        hidden = np.maximum(hidden, 0) ** 2
    normalized = layer.apply_norm(keras.ops.convert_to_tensor(inputs), "feedforward_norm")
    actual = to_numpy(layer.apply_mlp(normalized, apply_linear))
    np.testing.assert_allclose(actual, hidden @ weights["feedforward_output/kernel"], atol=1e-5)


def test_packed_document_has_the_logits_of_the_document_alone():
    lm, ids = build_tiny_lm(use_document_mask=True), generate_documents()
    logits = compute_logits(lm, np.stack([ids[0], np.roll(ids[0], -5)]))
    np.testing.assert_allclose(logits[0, 5:18], logits[1, :13], atol=2e-5)
    assert np.abs(logits[0, :5] - logits[1, 19:]).max() > 1e-2  # These continue another document.


@pytest.mark.verify
def test_tied_table_gets_the_gradients_of_the_embedding_and_the_head():
    tied, untied, ids = build_tiny_lm(tie_embeddings=True), build_tiny_lm(), generate_documents()
    values = {x.path.replace("tied_", "token_"): to_numpy(x) for x in tied.backbone.weights}
    values["exit/head/kernel"] = values["token_embedding/embeddings"].T
    for weight in untied.backbone.weights:
        weight.assign(values[weight.path])
    batch = build_inputs(ids), np.roll(ids, -1, axis=1), np.ones(ids.shape, "float32")
    batch, gradients = keras.tree.map_structure(keras.ops.convert_to_tensor, batch), []
    for backbone in (tied.backbone, untied.backbone):
        results = compute_loss_and_gradients(backbone, batch, 1)[2]
        paths = [weight.path for weight in backbone.weights]
        gradients.append(dict(zip(paths, map(to_numpy, results), strict=True)))
    expected = gradients[1]["token_embedding/embeddings"] + gradients[1]["exit/head/kernel"].T
    np.testing.assert_allclose(gradients[0]["tied_embedding/embeddings"], expected, atol=1e-5)


@pytest.mark.one_backend
def test_sizes_and_flops_follow_the_options():
    base = kn.Architecture.from_depth(12)

    def measure_change(**options):
        changed = dataclasses.replace(base, **options)
        return changed.parameters - base.parameters, changed.flops_per_token - base.flops_per_token

    mlp_kernels, table = 12 * 768 * 3072, 32768 * 768
    assert measure_change(mlp_activation="swiglu") == (mlp_kernels, 6 * mlp_kernels)
    assert measure_change(mlp_activation="swiglu", mlp_ratio=8 / 3) == (0, 0)
    assert measure_change(mlp_ratio=2) == (-mlp_kernels, -6 * mlp_kernels)
    assert measure_change(tie_embeddings=True) == (-table, 0)
    assert measure_change(use_norm_scales=True) == (25 * 768, 0)
    assert measure_change(value_embedding_interval=4) == (-3 * (table + 72), -6 * 3 * 72)
    sparse = kn.Architecture(32768, 28, 8, 1024, value_embedding_interval=7)
    assert list(sparse.value_embedding_layers) == [6, 13, 20, 27]
    assert kn.plan(depth=12, tie_embeddings=True)["parameters"] == base.parameters - table


@pytest.mark.one_backend
def test_numpy_values_are_stored_as_json_types():
    options = {"use_document_mask": np.True_, "document_start_token_id": np.int64(BOS)}
    fields = dataclasses.asdict(kn.Architecture(np.int64(500), 1, 2, 48, **options))
    assert json.loads(json.dumps(fields)) == fields


@pytest.mark.one_backend
def test_every_field_is_set_by_a_flag():
    derived = {"vocabulary_size", "num_layers", "num_query_heads", "hidden_dim"}
    expected = set(ARCHITECTURE_FIELDS) - derived - {"max_sequence_length"}
    assert PlanSettings().get_architecture_flags().keys() == expected
    assert PlanSettings().build_architecture() == kn.Architecture.from_depth(20)
    arguments = "--num-key-value-heads 2 --mlp-activation swiglu --no-use-smear --tie-embeddings"
    architecture = PlanSettings(
        **parse_arguments("plan", arguments.split())[0]
    ).build_architecture()
    assert architecture == kn.Architecture.from_depth(
        20, num_key_value_heads=2, mlp_activation="swiglu", use_smear=False, tie_embeddings=True
    )


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mlp_activation": "geglu"}, "mlp_activation='geglu' must be one of"),
        ({"mlp_ratio": 0}, "mlp_ratio=0"),
        ({"mlp_ratio": math.nan}, "mlp_ratio=nan"),
        ({"norm_epsilon": 0}, "norm_epsilon=0"),
        ({"tie_embeddings": "false"}, "tie_embeddings='false' must be True or False"),
        ({"value_embedding_interval": 0}, "value_embedding_interval=0"),
        ({"use_document_mask": True, "document_start_token_id": 500}, "from 0 to 499"),
        ({"use_document_mask": True, "document_start_token_id": 7}, "document_start_token_id=491"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        build_tiny_lm(**options)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tie_embeddings", True),
        ("mlp_ratio", 2),
        ("value_embedding_interval", 3),
        ("num_layers", 5),
        ("num_layers", 2),  # This moves the value embeddings.
        ("value_gate_channels", 6),
    ],
)
def test_override_that_needs_other_weights_is_rejected(name, value):
    with pytest.raises(ValueError, match=f"{name}={value} needs other weights"):
        kn.NanochatBackbone.from_preset("nanochat_demo", **{name: value})


@pytest.mark.one_backend
def test_override_that_leaves_weights_unused_logs_a_warning(capsys):
    kn.NanochatBackbone.from_preset("nanochat_demo", use_smear=False, use_backout=True)
    assert "use_smear=False leaves 25 of the preset's trained" in capsys.readouterr().err
