"""Matmuls and reductions in the forms that XLA runs fastest.

XLA's CPU backend has a fast bfloat16 kernel only for a float32 result, row-major operands, and a
left operand that is contracted along its last axis. Anything else silently runs in float32.
Autodiff would miss those forms, and would run the backward matmuls of a float32 result in float32.
"""

import functools

import jax
import jax.numpy as jnp
import keras
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike

from keras_nanochat.backends.common import Quantized, Tensor
from keras_nanochat.backends.jax import devices, sharding
from keras_nanochat.backends.jax.devices import get_platform
from keras_nanochat.backends.jax.gradients import define_gradient

# For fewer elements, as in decoding, a launch costs more than a pass.
MIN_MATERIALIZED_SIZE = 2**20


def _compute_einsum(
    left: Tensor, right: Tensor, transpose: bool, dtype: DTypeLike = "float32"
) -> Tensor:
    return jnp.einsum(
        "...ij,...kj->...ik" if transpose else "...ij,...jk->...ik",
        left,
        right,
        # By default, TPUs and GPUs round float32 operands to fewer bits.
        precision="highest" if left.dtype == jnp.float32 else None,
        preferred_element_type=jnp.int32 if left.dtype == jnp.int8 else dtype,
    )


def force_row_major(operand: Tensor) -> Tensor:
    """Materializes any pending transpose on a CPU."""
    if get_platform() != "cpu":
        return operand
    return with_layout_constraint(operand, Layout(tuple(range(operand.ndim))))


def compute_matmul(left: Tensor, right: Tensor, transpose_right: bool = False) -> Tensor:
    """Returns `left @ right` or `left @ right.mT` in float32."""
    return _compute_einsum(force_row_major(left), force_row_major(right), transpose_right)


def compute_rounded_matmul(left: Tensor, right: Tensor, transpose_right: bool = False) -> Tensor:
    """Like `compute_matmul`, but in the operands' dtype wherever that is faster."""
    dtype = jnp.float32 if get_platform() == "cpu" else left.dtype
    return _compute_einsum(force_row_major(left), force_row_major(right), transpose_right, dtype)


def compute_scaled_matmul(
    left: Quantized, right: Quantized, dtype: DTypeLike, is_forward: bool = False
) -> Tensor:
    """Multiplies 8-bit `(values, scale)` pairs. The forward pass uses fast accumulation."""
    if left[0].dtype == jnp.int8:
        return (_compute_einsum(left[0], right[0], False) * left[1] * right[1]).astype(dtype)
    precision = None if is_forward else "highest"  # cuBLAS takes the default as fast accumulation.
    sum_dtype = jnp.float32 if dtype == jnp.float16 else dtype  # Unscaled sums overflow float16.
    if get_platform() == "gpu":  # From this form, XLA passes the scales to cuBLAS.
        operands = (x.astype(sum_dtype) * scale.astype(sum_dtype) for x, scale in (left, right))
        return jax.lax.dot(*operands, precision=precision).astype(dtype)
    sums = jax.lax.dot(left[0], right[0], precision=precision, preferred_element_type=sum_dtype)
    return (sums * (left[1] * right[1])).astype(dtype)


def compute_decode_matmul(left: Tensor, right: Tensor, transpose_right: bool) -> Tensor:
    """Like `compute_matmul`, in the dtype of `right`, which is large and is not copied."""
    left, row_count = left.astype(right.dtype), left.shape[-2]
    if (
        get_platform() == "gpu"
        and right.ndim == 2
        and right.shape[1] < 32
        and right.dtype != "int8"
    ):
        return (left[:, None].astype("float32") * right).sum(-1)  # A gate fuses with its neighbors.
    if get_platform() != "cpu":
        return _compute_einsum(left, right, transpose_right)
    if right.dtype == jnp.float32 and transpose_right and row_count == 1:
        if right.ndim > 2 and len(right) >= 8:  # For a large batch, a reduction is faster.
            return (left * right).sum(-1)[..., None, :]
        # XLA turns a one-row matrix into a column, for which it has only a scalar loop.
        output = jnp.einsum("...kj,...j->...k", right, force_row_major(left[..., 0, :]))
        return force_row_major(output)[..., None, :]
    if right.dtype == jnp.float32 and transpose_right and right.ndim == 2:
        # With few tokens, the float32 kernel is faster with the weights on the left. It is also
        # faster for 8 tokens, which fill a vector register, than for 5 to 7.
        left = jnp.pad(left, [(0, 8 - row_count if 4 < row_count < 8 else 0), (0, 0)])
        return force_row_major(force_row_major(_compute_einsum(right, left, True)).T[:row_count])
    # One row would miss the CPU's fast kernels. In bfloat16 and int8 it takes 12 times as long.
    left = jnp.pad(left, [*[(0, 0)] * (left.ndim - 2), (0, int(row_count == 1)), (0, 0)])
    output = _compute_einsum(force_row_major(left), right, transpose_right)
    return force_row_major(output)[..., :row_count, :]


def compute_tanh(logits: Tensor) -> Tensor:
    """Returns tanh, for the soft cap."""
    return jnp.tanh(logits)


def swap_halves(halves: Tensor) -> Tensor:
    """Reverses axis -2, of size 2. XLA fuses a reversal on an accelerator, and not on a CPU."""
    if get_platform() != "cpu":
        return jnp.flip(halves, axis=-2)
    return jnp.concatenate([halves[..., 1:, :], halves[..., :1, :]], axis=-2)


def compute_row_mean(values: Tensor) -> Tensor:
    """Returns the mean over the last axis, in a shape that broadcasts against `values`."""
    mean = values.mean(-1, keepdims=True)
    # From Ampere on, XLA generates one Triton kernel for a reduction and the code around it, but
    # only if the result is combined with the reduced tensor itself, as in a softmax.
    has_triton = get_platform() == "gpu" and devices.get_device_info().has_bfloat16
    return values - (values - mean) if has_triton else mean


def materialize_tensor(values: Tensor, min_size: int = MIN_MATERIALIZED_SIZE) -> Tensor:
    """Returns `values`, which a GPU's compiler must store if it has `min_size` elements."""
    is_needed = get_platform() == "gpu" and values.size >= min_size
    return jax.lax.optimization_barrier(values) if is_needed else values


def _compute_linear_forward(inputs: Tensor, kernel: Tensor) -> tuple[Tensor, tuple]:
    return compute_rounded_matmul(inputs, kernel).astype(inputs.dtype), (inputs, kernel)


def _compute_linear_backward(residuals: tuple, d_outputs: Tensor) -> tuple[Tensor, Tensor]:
    inputs, kernel = residuals
    d_inputs = compute_rounded_matmul(d_outputs, kernel, transpose_right=True)
    d_kernel = compute_rounded_matmul(inputs.mT, d_outputs)
    return d_inputs.astype(inputs.dtype), d_kernel.astype(kernel.dtype)


_compute_linear = define_gradient(_compute_linear_forward, _compute_linear_backward)


def compute_linear(inputs: Tensor, kernel: Tensor) -> Tensor:
    """Returns `inputs @ kernel` in the dtype that both have."""
    outputs = _compute_linear(inputs.reshape(-1, inputs.shape[-1]), kernel)
    return outputs.reshape(*inputs.shape[:-1], kernel.shape[-1])


def _is_transposed() -> bool:
    """For few tokens, a CPU reads `[out, in]` faster than `[in, out]`, and a GPU fuses it."""
    return get_platform() != "tpu"


def pack_kernel(kernel: keras.Variable, dtype: str) -> Tensor:
    """Returns `kernel` in `dtype`, in the layout that is fastest for few tokens.

    Gives each replica the complete kernel, so that no decode step needs an all-gather.
    """
    value, target = kernel.value, None
    if (mesh := sharding.get_mesh()) is not None:
        batch_axis = sharding.get_batch_axis()
        axes = [None if axis == batch_axis else axis for axis in sharding.get_weight_axes(kernel)]
        target = jax.NamedSharding(mesh, jax.P(*(axes[::-1] if _is_transposed() else axes)))
    elif value.dtype == dtype and not _is_transposed():
        return value
    return _pack_kernel(value, dtype, _is_transposed(), target)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _pack_kernel(
    value: Tensor, dtype: str, transpose: bool, target: jax.NamedSharding | None
) -> Tensor:
    value = (value.T if transpose else value).astype(dtype)
    return value if target is None else jax.lax.with_sharding_constraint(value, target)


def can_fuse_kernel_cast(dtype: DTypeLike) -> bool:
    """Returns whether a matmul can cast an int8 kernel to `dtype` without copying it."""
    return jnp.dtype(dtype) == jnp.bfloat16 and get_platform() != "cpu"


def compute_packed_linear(inputs: Tensor, kernel: Tensor) -> Tensor:
    """Like `compute_linear` for a packed kernel, without a gradient. int8 gives int32."""
    matrix = inputs.reshape(-1, inputs.shape[-1])
    outputs = compute_decode_matmul(matrix, kernel, _is_transposed())
    return outputs.reshape(*inputs.shape[:-1], -1)
