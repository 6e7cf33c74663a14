import numpy as np
import pytest
from helpers import generate_token_ids, jax_only
from keras import Variable, ops
from keras.layers import Dense

import keras_nanochat as kn
from keras_nanochat import backends
from keras_nanochat.backends.common import call_directly
from keras_nanochat.backends.verification import MAX_RELATIVE_ERROR, compute_relative_error
from keras_nanochat.config.execution import ExecutionPlan
from keras_nanochat.model.extensions import quantization
from keras_nanochat.model.extensions.low_precision import PASSES, verify_matmuls
from keras_nanochat.model.ops import compute_float32_kernel
from keras_nanochat.trainer.losses import compute_fused_cross_entropy


@pytest.mark.parametrize("matmul_dtype", ["float8", "int8"])
def test_first_use_check_accepts_the_kernel_and_rejects_a_wrong_one(matmul_dtype, monkeypatch):
    verify_uncached, compute = verify_matmuls.__wrapped__, backends.matmul.compute_scaled_matmul
    verify_uncached(matmul_dtype)
    monkeypatch.setattr(
        backends.matmul, "compute_scaled_matmul", lambda *a, **k: compute(*a, **k) * 1.2
    )
    with pytest.raises(RuntimeError, match=f"A {matmul_dtype} matmul differs"):
        verify_uncached(matmul_dtype)


@pytest.mark.parametrize("matmul_dtype", ["float8", "int8"])
def test_unscaled_sums_do_not_overflow_float16(matmul_dtype):
    rng, (forward, backward) = np.random.default_rng(0), PASSES[matmul_dtype]
    inputs, kernel, gradient = rng.standard_normal((3, 128, 128), "float32")
    outputs, residuals = forward(ops.cast(inputs, "float16"), ops.cast(kernel, "float16"))
    results = outputs, *backward(residuals, ops.cast(gradient, "float16"))
    references = inputs @ kernel, gradient @ kernel.T, inputs.T @ gradient
    for result, reference in zip(results, references, strict=True):
        assert compute_relative_error(result, reference) < MAX_RELATIVE_ERROR


def test_the_head_uses_float8_as_in_upstream_and_not_int8():
    architecture, rng = kn.Architecture(500, 1, 1, 128), np.random.default_rng(0)
    shapes = (2, 25, 128), (128, architecture.padded_vocabulary_size)
    variables = [
        Variable(rng.normal(0, 0.3, shape), dtype="float32", name=f"x{index}")
        for index, shape in enumerate(shapes)
    ]
    targets, weights = ops.convert_to_tensor(generate_token_ids(2, 25)), ops.ones((2, 25))

    def compute_results(matmul_dtype):
        plan = ExecutionPlan("float32", 1, chunk_logits=10_000, matmul_dtype=matmul_dtype)
        arguments = targets, weights, architecture, plan, True, call_directly
        loss, gradients = backends.gradients.accumulate_gradients(
            lambda *_: compute_fused_cross_entropy(*(x.value for x in variables), *arguments),
            [ops.zeros((1, 1), "int32")],
            weights=variables,
            embedding_tables=[],
            trainable=variables,
            plan=plan,
        )
        return loss, *gradients

    results = map(compute_results, (None, "int8", "float8"))
    for expected, int8_result, float8_result in zip(*results, strict=True):
        assert compute_relative_error(int8_result, expected) == 0
        assert 0 < compute_relative_error(float8_result, expected) < MAX_RELATIVE_ERROR


@jax_only
@pytest.mark.parametrize(
    ("platform", "dtype", "quantizes_inputs"),
    [
        ("gpu", "bfloat16", False),
        ("tpu", "bfloat16", False),
        ("gpu", "float32", True),
        ("cpu", "bfloat16", True),
    ],
)
def test_int8_decoding_in_bfloat16_quantizes_no_input_on_an_accelerator(
    platform, dtype, quantizes_inputs
):
    import jax

    dense = Dense(64, use_bias=False)
    dense.build((None, 128))
    dense.quantize("int8")
    inputs = ops.cast(np.random.default_rng(0).standard_normal((3, 1, 128)), dtype)
    with backends.devices.override_platform(platform):
        kernel = dense.kernel.value if platform == "tpu" else dense.kernel.value.T
        function = jax.jit(
            lambda x: quantization.apply_packed_linear({dense.path: kernel}, dense, x)
        )
        assert ("round" in str(jax.make_jaxpr(function)(inputs))) == quantizes_inputs
        outputs = function(inputs)
    expected = ops.cast(inputs, "float32") @ compute_float32_kernel(dense)
    assert outputs.dtype == dtype
    assert compute_relative_error(outputs, expected) < (0.01 if quantizes_inputs else 0.003)
