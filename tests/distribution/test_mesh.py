"""Layouts, on eight simulated devices."""

import functools
import gc
import re

import jax
import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    UPSTREAM_CHECKPOINT,
    LossRecorder,
    assert_same_update,
    build_inputs,
    build_tiny_lm,
    generate_token_ids,
    jax_only,
    to_numpy,
)

import keras_nanochat as kn

GROUPED = (("hidden_dim", 64), ("num_query_heads", 4), ("num_key_value_heads", 2))
THIRTEEN = (("hidden_dim", 104), ("num_query_heads", 13), ("num_key_value_heads", 1))
make_verify_param = functools.partial(pytest.param, marks=pytest.mark.verify)


def train_tiny_lm(sizes, **options):
    """Three steps, the last on a short batch.

    With under three layers the backout's true gradient is zero, and AdamW would amplify rounding.
    """
    lm, losses = build_tiny_lm(num_layers=3, **dict(sizes)), LossRecorder()
    lm.compile(**options)
    before = lm.get_weights()
    lm.fit(generate_token_ids(37, 33), batch_size=16, callbacks=[losses], verbose=0)
    loss = lm.evaluate(generate_token_ids(3, 33), verbose=0)
    return lm, before, [*losses.values, loss], to_numpy(lm(build_inputs(generate_token_ids(1, 9))))


@functools.cache
def train_on_one_device(sizes):
    lm, *rest = train_tiny_lm(sizes)
    return lm.get_weights(), *rest


def get_shard_shape(variable):
    (shape,) = {shard.data.shape for shard in variable.value.addressable_shards}
    return shape


# Shard shapes of the token embedding (512 x C) and an MLP input (C x 4C), and their slots.
@jax_only
@pytest.mark.parametrize(
    ("layout", "model_parallel", "sizes", "weights", "slots"),
    [
        make_verify_param("fsdp", 1, THIRTEEN, [(512, 13), (13, 416)], [(512, 13), (13, 416)]),
        ("data", 1, GROUPED, [(512, 64), (64, 256)], [(512, 8), (8, 256)]),
        ("fsdp", 2, GROUPED, [(256, 16), (16, 128)], [(256, 16), (16, 128)]),
        make_verify_param("data", 4, THIRTEEN, [(128, 104), (104, 104)], [(128, 52), (52, 104)]),
    ],
)
def test_every_layout_matches_one_device(layout, model_parallel, sizes, weights, slots):
    expected, before, losses, logits = train_on_one_device(sizes)
    kn.distribute(layout, model_parallel)
    lm, _, mesh_losses, mesh_logits = train_tiny_lm(
        sizes, micro_batch_size=1, recompute=model_parallel == 2
    )
    np.testing.assert_allclose(mesh_losses, losses, rtol=0, atol=1e-5)
    np.testing.assert_allclose(mesh_logits, logits, rtol=0, atol=1e-3)
    assert_same_update(before, lm.get_weights(), expected, tolerance=2e-3)

    watched = [
        lm.backbone.token_embedding.embeddings,
        lm.backbone.transformer_layers[1].feedforward_input.kernel,
    ]
    state = {variable.name: variable for variable in lm.optimizer.variables}
    assert [get_shard_shape(v) for v in watched] == weights
    assert [
        get_shard_shape(state[v.path.replace("/", "_") + "_momentum"]) for v in watched
    ] == slots
    assert get_shard_shape(state["token_embedding_embeddings_variance"]) == slots[0]


@jax_only
def test_sizes_that_do_not_divide_and_other_optimizers():
    def weights():
        lm = train_tiny_lm(GROUPED, optimizer=keras.optimizers.SGD(0.1, momentum=0.9))[0]
        return lm.get_weights()

    expected = weights()
    kn.distribute(num_devices=3)
    for actual, reference in zip(weights(), expected, strict=True):
        np.testing.assert_allclose(actual, reference, rtol=0, atol=1e-6)


@jax_only
def test_every_large_weight_has_exactly_one_rule():
    mesh = keras.distribution.DeviceMesh((4, 2), ("rows", "parts"))
    rules = kn.NanochatBackbone.get_layout_map(mesh, "parts", "rows")
    for weight in kn.NanochatBackbone(512, 2, 2, 64).weights:
        matches = [rule for rule in rules if re.fullmatch(rule, weight.path)]
        assert len(matches) == (np.prod(weight.shape) > 100), weight.path
    with pytest.raises(ValueError, match="needs 'batch'"):
        kn.NanochatBackbone.get_layout_map(mesh)


@jax_only
def test_no_device_ever_holds_the_complete_model(tmp_path, monkeypatch):
    kn.from_preset(UPSTREAM_CHECKPOINT).save_to_preset(tmp_path)
    kn.distribute()
    gc.collect()
    earlier, peaks = {id(array): array for array in jax.live_arrays()}, []
    variable_class = type(keras.Variable(0.0))
    assign = variable_class._direct_assign

    def watched(variable, value):
        assign(variable, value)
        arrays = [a for a in jax.live_arrays() if id(a) not in earlier]
        peaks.append(sum(np.prod(a.sharding.shard_shape(a.shape)) for a in arrays))

    monkeypatch.setattr(variable_class, "_direct_assign", watched)
    for preset in (UPSTREAM_CHECKPOINT, tmp_path):  # Each is first initialised, and then loaded.
        size = kn.from_preset(preset).count_params()
        gc.collect()
    assert len(peaks) > 100 and max(peaks) < size / 2


@jax_only
def test_a_model_from_before_the_mesh_is_rejected():
    lm = build_tiny_lm(trained=False)
    kn.distribute()
    with pytest.raises(ValueError, match=r"distribute\(\)` first"):
        lm.fit(["text"])
    with pytest.raises(ValueError, match="model_parallel=3 must divide the 8 devices"):
        kn.distribute(model_parallel=3)


@pytest.mark.skipif(BACKEND != "torch", reason="about torch")
def test_torch_rejects_meshes_that_one_process_cannot_form(capsys):
    assert kn.distribute() is None
    assert "One device" in capsys.readouterr().err
    with pytest.raises(ValueError, match="KERAS_BACKEND=jax"):
        kn.distribute("fsdp")
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        kn.distribute(num_devices=2)


@jax_only
def test_optimizer_and_metric_may_be_created_before_the_mesh():
    def fit_with_new_objects(device_count):
        optimizer, metric = keras.optimizers.SGD(0.1), keras.metrics.SparseCategoricalAccuracy()
        kn.distribute(num_devices=device_count)
        lm = build_tiny_lm(num_layers=1)
        lm.compile(optimizer, metrics=[metric])
        ids = generate_token_ids(4, 9)
        return lm.fit(ids, batch_size=2, epochs=2, validation_data=ids, verbose=0).history

    expected, actual = fit_with_new_objects(1), fit_with_new_objects(2)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-5)
