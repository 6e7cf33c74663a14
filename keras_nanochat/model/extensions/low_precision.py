"""8-bit matmuls for training, with scales computed from each operand as it is used.

"float8" is upstream's `--fp8`: one scale for each tensor, e4m3 for activations and weights, and
e5m2 for gradients. "int8" has one scale for each token and each output, and leaves the weight
gradient and the output head in the compute dtype, as in SwitchBack (arXiv:2304.13013).
"""

import functools
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import ops

from keras_nanochat import backends
from keras_nanochat.backends import Tensor
from keras_nanochat.backends.common import Quantized
from keras_nanochat.backends.verification import check_against_reference
from keras_nanochat.model.ops import (
    Linear,
    apply_linear,
    cast_to_dtype_of,
    cast_to_float32,
    flatten_tokens,
)

MAX_VALUES = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "int8": 127.0}
MIN_MAGNITUDE = 1e-12  # keeps the scale of a tensor of zeros above 0
# Upstream's rule: other layers, such as the gates, stay in the compute dtype.
DIMENSION_MULTIPLE, MIN_DIMENSION = 16, 128


def compute_scale(values: Tensor, dtype: str, axis: int | None = None) -> Tensor:
    """Returns a scale that brings `values` into the range of `dtype`. It is constant on `axis`."""
    magnitude = cast_to_float32(ops.max(ops.abs(values), axis=axis, keepdims=axis is not None))
    scale = ops.maximum(magnitude, MIN_MAGNITUDE) / MAX_VALUES[dtype]
    # A power of two is exact in bfloat16, in which cuBLAS gets it, and costs FP8 no precision.
    return scale if dtype == "int8" else ops.exp2(ops.ceil(ops.log2(scale)))


def quantize_tensor(values: Tensor, dtype: str, scale: Tensor = None) -> Quantized:
    """Returns `values / scale` in `dtype`, and `scale`, by default one for the whole tensor."""
    scale, limit = compute_scale(values, dtype) if scale is None else scale, MAX_VALUES[dtype]
    scaled = ops.clip(cast_to_float32(values) * (1 / scale), -limit, limit)
    return ops.cast(ops.round(scaled) if dtype == "int8" else scaled, dtype), scale


def _materialize_if_narrow(values: Tensor, kernel: Tensor) -> Tensor:
    """Quantizing reads `values` twice. The MLP's wide tensors are cheaper to compute twice."""
    is_narrow = values.shape[1] == min(kernel.shape)
    return backends.matmul.materialize_tensor(values) if is_narrow else values


def _forward_float8(inputs: Tensor, kernel: Tensor) -> tuple[Tensor, tuple]:
    left = quantize_tensor(_materialize_if_narrow(inputs, kernel), "float8_e4m3fn")
    right = quantize_tensor(kernel, "float8_e4m3fn")
    return backends.matmul.compute_scaled_matmul(left, right, inputs.dtype, True), (*left, *right)


def _backward_float8(residuals: tuple, output_gradient: Tensor) -> tuple[Tensor, Tensor]:
    inputs, input_scale, kernel, kernel_scale = residuals
    gradient = quantize_tensor(_materialize_if_narrow(output_gradient, kernel), "float8_e5m2")
    matmul = functools.partial(backends.matmul.compute_scaled_matmul, dtype=output_gradient.dtype)
    return matmul(gradient, (kernel.T, kernel_scale)), matmul((inputs.T, input_scale), gradient)


def _compute_int8_matmul(left: Tensor, right: Tensor) -> Tensor:
    rows = quantize_tensor(left, "int8", compute_scale(left, "int8", axis=1))
    columns = quantize_tensor(right, "int8", compute_scale(right, "int8", axis=0))
    return backends.matmul.compute_scaled_matmul(rows, columns, left.dtype)


def _forward_int8(inputs: Tensor, kernel: Tensor) -> tuple[Tensor, tuple]:
    return _compute_int8_matmul(inputs, kernel), (inputs, kernel)


def _backward_int8(residuals: tuple, output_gradient: Tensor) -> tuple[Tensor, Tensor]:
    inputs, kernel = residuals
    kernel_gradient = backends.matmul.compute_rounded_matmul(inputs.T, output_gradient)
    input_gradient = _compute_int8_matmul(output_gradient, kernel.T)
    return input_gradient, cast_to_dtype_of(kernel_gradient, kernel)


PASSES = {"float8": (_forward_float8, _backward_float8), "int8": (_forward_int8, _backward_int8)}
MATMULS = {dtype: backends.gradients.define_gradient(*pair) for dtype, pair in PASSES.items()}


def supports_8bit(kernel_shape: Sequence[int]) -> bool:
    """Returns whether a kernel of this shape is multiplied in 8 bits."""
    return all(size % DIMENSION_MULTIPLE == 0 and size >= MIN_DIMENSION for size in kernel_shape)


def _apply_8bit_linear(matmul: Callable, dense: keras.layers.Dense, inputs: Tensor) -> Tensor:
    if not supports_8bit((inputs.shape[-1], dense.units)):
        return apply_linear(dense, inputs)
    outputs = matmul(flatten_tokens(inputs), cast_to_dtype_of(dense.kernel, inputs))
    return ops.reshape(outputs, (*inputs.shape[:-1], dense.units))


def select_linear(matmul_dtype: str | None) -> Linear:
    """Returns the `linear` argument of the layers for "float8", "int8" or None (compute dtype)."""
    if not matmul_dtype:
        return apply_linear
    return functools.partial(_apply_8bit_linear, MATMULS[matmul_dtype])


@functools.cache
def verify_matmuls(matmul_dtype: str) -> None:
    """Raises RuntimeError unless the device's 8-bit matmuls and gradients agree with NumPy's."""
    forward, backward = PASSES[matmul_dtype]

    def compute_matmuls(*operands: Tensor) -> list[Tensor]:
        inputs, kernel, output_gradient = (ops.cast(x, "bfloat16") for x in operands)
        outputs, residuals = forward(inputs, kernel)
        return [outputs, *backward(residuals, output_gradient)]

    rng = np.random.default_rng(0)
    shapes = (64, MIN_DIMENSION), (MIN_DIMENSION, 256), (64, 256)
    inputs, kernel, gradient = (rng.standard_normal(shape, "float32") for shape in shapes)
    results = backends.jit.jit_function(compute_matmuls)(inputs, kernel, gradient)
    references = inputs @ kernel, gradient @ kernel.T, inputs.T @ gradient
    fix = "Leave matmul_dtype unset"
    check_against_reference(f"A {matmul_dtype} matmul", results, references, fix=fix)
