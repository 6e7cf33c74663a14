"""Custom layers with non-trainable weights, metrics and dropout, and the mixture of experts."""

import os
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    assert_greedy,
    assert_same_weights,
    generate_token_ids,
    jax_only,
    to_numpy,
)
from keras import ops

import keras_nanochat as kn
from keras_nanochat.distribution.launcher import run_in_processes
from keras_nanochat.utils import imports

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "mixture_of_experts.py"
MixtureBackbone = imports.import_file(EXAMPLE_PATH).MixtureBackbone
IDS = generate_token_ids(16, 9)  # 8 tokens of each sequence are inputs
SIZES = {"num_layers": 1, "num_query_heads": 2, "hidden_dim": 48, "max_sequence_length": 14}


class Counter(keras.layers.Layer):
    """Counts its training calls and tokens, and the distinct dropout masks among them."""

    def __init__(self, is_aggregated):
        super().__init__(name="counter")
        self.is_aggregated = is_aggregated
        self.dropout = keras.layers.Dropout(0.5, dtype="float32")
        self.mean_length = keras.metrics.Mean(name="mean_length")

    def build(self):
        def add_state(name, shape, aggregation):
            aggregation = aggregation if self.is_aggregated else "none"
            options = {"trainable": False, "aggregation": aggregation, "name": name}
            return self.add_weight(shape, "zeros", **options)

        self.calls = add_state("calls", (), "mean")
        self.tokens = add_state("tokens", (1, 1), "sum")
        self.masks = add_state("masks", (2**16,), "sum")

    def call(self, inputs, training=False):
        self.mean_length.update_state(ops.full(inputs.shape[:1], inputs.shape[1]))
        is_kept = ops.cast(self.dropout(ops.ones((16,))) > 0, "int32")
        if training:
            self.calls.assign_add(1.0)
            self.tokens.assign_add(inputs.shape[0] * inputs.shape[1])
            self.masks.assign_add(ops.one_hot(ops.sum(is_kept * 2 ** ops.arange(16)), 2**16))
        return inputs

    def get_counts(self):
        masks = np.count_nonzero(to_numpy(self.masks))
        return to_numpy(self.calls).item(), to_numpy(self.tokens).item(), masks


def build_counting_lm(is_aggregated=True, **compile_options):
    class Decoder(kn.NanochatDecoder):
        def build_mlp(self):
            self.counter = Counter(is_aggregated)
            self.counter.build()

        def apply_mlp(self, inputs, linear):
            self.counter(ops.cast(inputs, "float32"))
            return inputs

    backbone = type("Backbone", (kn.NanochatBackbone,), {"decoder_cls": Decoder})(500, **SIZES)
    lm = kn.NanochatCausalLM(backbone)
    lm.compile("sgd", **{"precision": "float32", "micro_batch_size": 1} | compile_options)
    return lm, backbone.transformer_layers[0].counter


def test_state_passes_between_micro_batches_and_skipped_steps_revert_it():
    # The first attempts overflow in float16, and checkpointing repeats each forward pass.
    lm, counter = build_counting_lm(precision="float16", recompute=True)
    history = lm.fit(IDS[:8], batch_size=4, validation_data=IDS[:4, :5], verbose=0).history
    assert lm.trainer_state.loss_scaler.scale < 2**24
    assert counter.get_counts() == (8, 64, 8)
    assert (history["mean_length"], history["val_mean_length"]) == ([8], [4])
    assert to_numpy(counter.mean_length.count) == 4
    with pytest.raises(FloatingPointError):
        lm.fit(IDS[:4], sample_weight=np.full(4, np.inf), verbose=0)
    assert counter.get_counts() == (8, 64, 8)


@jax_only
@pytest.mark.parametrize(("is_aggregated", "mask_count"), [(True, 16), (False, 2)])
def test_state_on_a_mesh_counts_the_tokens_of_every_replica(is_aggregated, mask_count):
    kn.distribute()
    lm, counter = build_counting_lm(is_aggregated)
    assert lm.fit(IDS, batch_size=16, verbose=0).history["mean_length"] == [8]
    assert counter.get_counts() == (2, 128, mask_count)
    assert to_numpy(counter.mean_length.count) == 16


@pytest.mark.verify
@pytest.mark.skipif(BACKEND != "torch", reason="torch has one process for each device")
def test_state_in_two_processes_counts_the_tokens_of_both(monkeypatch):
    def train_model():
        kn.distribute()
        lm, counter = build_counting_lm()
        lm.fit(IDS[:4], batch_size=4, verbose=0)
        return counter.get_counts()

    directories = EXAMPLE_PATH.parents[1], *Path(__file__).parents[:2]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, directories)))
    assert run_in_processes(train_model, 2) == (2, 32, 4)


def train_mixture(*callbacks, seed=0):
    keras.utils.set_random_seed(seed)
    backbone = MixtureBackbone(500, **SIZES, expert_count=4, dropout_rate=0.1, dtype="float32")
    lm = kn.NanochatCausalLM(backbone)
    lm.compile(micro_batch_size=2)
    lm.fit(IDS, batch_size=4, epochs=3, callbacks=callbacks, verbose=0)
    return lm


@pytest.fixture(scope="module")
def mixture():
    return train_mixture()


def test_mixture_trains_with_muon_and_states_its_flops(mixture):
    history, experts = mixture.history.history, mixture.backbone.transformer_layers[0].experts
    assert history["loss"][-1] < history["loss"][0] and to_numpy(experts.bias).any()
    assert 1 <= history["transformer_layer_0_max_load"][0] <= 2
    slots = {x.name: x.shape for x in mixture.optimizer.variables}
    assert slots["transformer_layer_0_experts_input_kernel_variance"] == (4, 1, 96)
    default, actual = kn.Architecture(500, **SIZES), mixture.backbone.architecture
    assert actual.flops_per_token == default.flops_per_token + 6 * 48 * 4
    assert actual.scaling_parameters == default.scaling_parameters + 8 * 48 * 48


def test_mixture_resumes_exactly_with_dropout(mixture, tmp_path):
    train_mixture(kn.Checkpoint(tmp_path, time_limit=0))
    assert_same_weights(train_mixture(kn.Checkpoint(tmp_path)), mixture)


@pytest.mark.verify
def test_mixture_reloads_and_decodes_with_the_cache(mixture, tmp_path):
    mixture.save_to_preset(tmp_path / "preset")
    mixture.save(tmp_path / "model.keras")
    assert_same_weights(keras.saving.load_model(tmp_path / "model.keras"), mixture)
    lm = kn.from_preset(tmp_path / "preset", preprocessor=None)
    assert_same_weights(lm, mixture)
    (tokens,) = kn.Engine(lm).generate([[1, 2, 3]], 6, temperature=0, stop_token_ids=None)
    assert lm.backbone.supports_kv_cache
    assert_greedy(lm, [1, 2, 3], tokens)


@jax_only
@pytest.mark.verify
def test_mixture_on_a_mesh_takes_the_step_of_one_device():
    def train_model(micro_batch_size):
        keras.utils.set_random_seed(0)
        lm = kn.NanochatCausalLM(MixtureBackbone(500, **SIZES, expert_count=3, dtype="float32"))
        lm.compile(micro_batch_size=micro_batch_size)
        kernel = lm.backbone.transformer_layers[0].experts.output_kernel
        lm.fit(IDS, batch_size=16, verbose=0)
        return to_numpy(kernel)

    expected = train_model(16)
    kn.distribute()
    assert keras.distribution.distribution() is not None
    assert np.linalg.norm(train_model(2) - expected) < 0.01 * np.linalg.norm(expected)
