"""The layers' reformulations for speed give the results of the plain formulas."""

import contextlib

import keras
import numpy as np
import pytest
from helpers import BACKEND, jax_only
from keras import ops

import keras_nanochat as kn
from keras_nanochat import backends
from keras_nanochat.backends import verification
from keras_nanochat.backends.common import DeviceInfo
from keras_nanochat.config.execution import ExecutionPlan
from keras_nanochat.model.attention import NanochatRotary

ARCHITECTURE = kn.Architecture(64, 1, 2, 32, norm_epsilon=0.01)
PLATFORMS = ["cpu", "gpu"] if BACKEND == "jax" else ["cpu"]


@contextlib.contextmanager
def use_forms_of(platform, monkeypatch):
    if platform == "cpu":
        yield
        return
    device = DeviceInfo("gpu", "gpu", 1, None, True)
    monkeypatch.setattr(backends.devices, "get_device_info", lambda: device)
    monkeypatch.setattr(backends.matmul.materialize_tensor, "__defaults__", (0,))
    with backends.devices.override_platform("gpu"):
        yield


def compute_output_and_gradients(function, *shapes):
    rng = np.random.default_rng(0)
    variables = [
        keras.Variable(rng.normal(0, 0.4, shape), dtype="float32", name=f"x{index}")
        for index, shape in enumerate(shapes)
    ]
    output_weights = ops.convert_to_tensor(rng.standard_normal(shapes[0], "float32"))

    def compute_output():
        return ops.cast(function(*(x.value for x in variables)), "float32")

    def compute_results(batch):
        _, gradients = backends.gradients.accumulate_gradients(
            lambda *_: ops.sum(compute_output() * output_weights),
            [batch],
            weights=variables,
            embedding_tables=[],
            trainable=variables,
            plan=ExecutionPlan("float32", 1),
        )
        return [compute_output(), *gradients]

    compiled = backends.train_step.compile_stateless(compute_results, variables)
    return compiled(np.zeros((1, 1), "int32"))


class DampedAttention(kn.NanochatAttention):
    """Its position encoding changes a head's norm, so it must come before the QK norm."""

    def apply_rotary(self, heads, rotary):
        return 0.1 * super().apply_rotary(heads, rotary)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(("cls", "gain"), [(kn.NanochatAttention, 1), (DampedAttention, 0.1)])
def test_rotary_and_qk_norm_match_autodiff_of_upstreams_formula(cls, gain, platform, monkeypatch):
    shape = (2, 5, 2, 16)
    layer, rotary = cls(ARCHITECTURE, 0), NanochatRotary(ARCHITECTURE)(ops.zeros((2, 5, 32)))

    def apply_formula(heads):
        (first, second), cos, sin = ops.split(heads, 2, axis=-1), rotary[:, :1], rotary[:, 1:]
        x = gain * ops.concatenate([first * cos + second * sin, second * cos - first * sin], -1)
        return 1.2 * x * ops.rsqrt(ops.mean(x * x, -1, keepdims=True) + 0.01)

    expected = compute_output_and_gradients(apply_formula, shape)
    with use_forms_of(platform, monkeypatch):
        actual = compute_output_and_gradients(
            lambda heads: layer._rotate_and_normalize(heads, rotary, 1.2), shape
        )
    assert verification.compute_relative_error(actual, expected) < 1e-6


@jax_only
def test_banded_attention_with_float16_scores_matches_the_reference(monkeypatch):
    from keras_nanochat.backends.jax.attention import compute_banded_attention

    shapes = [(1, 200, 1, 128)] * 3
    expected = compute_output_and_gradients(
        lambda *operands: verification.compute_reference_attention(*operands, 70), *shapes
    )
    with use_forms_of("gpu", monkeypatch):
        actual = compute_output_and_gradients(
            lambda *operands: compute_banded_attention(
                *(x.astype("float16") for x in operands), 70
            ),
            *shapes,
        )
    assert verification.compute_relative_error(actual, expected) < 2e-3


@jax_only
def test_float8_matmul_for_cublas_matches_the_other_form(monkeypatch):
    from keras_nanochat.model.extensions.low_precision import MATMULS

    expected = compute_output_and_gradients(MATMULS["float8"], (128, 128), (128, 128))
    with use_forms_of("gpu", monkeypatch):
        actual = compute_output_and_gradients(MATMULS["float8"], (128, 128), (128, 128))
    assert verification.compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("platform", PLATFORMS)
def test_activation_checkpointing_keeps_the_gradients(platform, monkeypatch):
    def apply_layer(weights, inputs, indices, unused):
        return ops.tanh(inputs @ weights[0])[indices]

    def compute_results(layer):
        def call_layer(inputs, kernel):
            return layer([kernel], inputs, ops.array([1, 0]), None)

        return compute_output_and_gradients(call_layer, (2, 4), (4, 4))

    expected = compute_results(apply_layer)
    with use_forms_of(platform, monkeypatch):
        actual = compute_results(backends.gradients.checkpoint_activations(apply_layer))
    assert verification.compute_relative_error(actual, expected) < 1e-6
