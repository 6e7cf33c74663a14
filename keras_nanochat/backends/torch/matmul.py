"""Matmuls. Only 8-bit operands and decoding need a particular form on torch."""

import keras
import torch

from keras_nanochat.backends.common import Quantized, Tensor


def compute_matmul(left: Tensor, right: Tensor, transpose_right: bool = False) -> Tensor:
    return compute_rounded_matmul(left, right, transpose_right).float()


def compute_rounded_matmul(left: Tensor, right: Tensor, transpose_right: bool = False) -> Tensor:
    return left @ (right.mT if transpose_right else right)


def compute_scaled_matmul(
    left: Quantized, right: Quantized, dtype: torch.dtype, is_forward: bool = False
) -> Tensor:
    operands = left[0].contiguous(), right[0].T.contiguous()  # the layouts that cuBLAS requires
    if left[0].dtype == torch.int8:
        return (_compute_int8_matmul(*operands) * left[1] * right[1]).to(dtype)
    inputs, kernel = operands
    if padding := -inputs.shape[1] % 16:  # The weight gradient contracts over any token count.
        inputs, kernel = (torch.nn.functional.pad(x, (0, padding)) for x in operands)
    options = {"out_dtype": dtype, "use_fast_accum": is_forward}
    return torch._scaled_mm(inputs, kernel.T, left[1], right[1], **options)


def compute_tanh(logits: Tensor) -> Tensor:
    """Returns tanh to within 2e-7. Compiled for a CPU, this is faster than `torch.tanh`."""
    return 2 * torch.sigmoid(2 * logits) - 1


def swap_halves(halves: Tensor) -> Tensor:
    return halves.flip(-2)


def compute_row_mean(values: Tensor) -> Tensor:
    return values.mean(-1, keepdim=True)


def materialize_tensor(values: Tensor, min_size: int = 0) -> Tensor:
    return values


def compute_linear(inputs: Tensor, kernel: Tensor) -> Tensor:
    return inputs @ kernel


def _uses_onednn(kernel: Tensor) -> bool:
    """For few tokens on a CPU, oneDNN reads its own layout about twice as fast as `@` reads any."""
    if not (kernel.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if kernel.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return kernel.dtype == torch.float32


def pack_kernel(kernel: keras.Variable, dtype: str) -> Tensor:
    """Transposes to `[out, in]`, for which torch has its fastest kernels for few tokens."""
    value = kernel.value.detach().T.to(getattr(torch, dtype)).contiguous()
    return torch.ops.mkldnn._reorder_linear_weight(value, 16) if _uses_onednn(value) else value


def can_fuse_kernel_cast(dtype: torch.dtype | str) -> bool:
    """Returns False: Inductor leaves matmuls to cuBLAS or oneDNN, and would copy the kernel."""
    return False


def compute_packed_linear(inputs: Tensor, kernel: Tensor) -> Tensor:
    matrix = inputs.flatten(0, -2).contiguous()
    if _uses_onednn(kernel):
        outputs = torch.ops.mkldnn._linear_pointwise(matrix, kernel, None, "none", [], "")
    elif kernel.dtype == torch.int8:
        outputs = _compute_int8_matmul(matrix, kernel)
    else:
        outputs = matrix @ kernel.T
    return outputs.reshape(*inputs.shape[:-1], -1)


def _compute_int8_matmul(inputs: Tensor, kernel: Tensor) -> Tensor:
    """Returns `inputs @ kernel.T` in int32."""
    row_count, column_count = len(inputs), len(kernel)
    if inputs.is_cuda:  # cuBLAS needs more than 16 rows, and dimensions that are multiples of 8.
        padding = 0, -inputs.shape[1] % 8, 0
        inputs = torch.nn.functional.pad(inputs, (*padding, max(0, 17 - row_count)))
        if padding[1] or column_count % 8:  # Even an empty padding would copy the kernel.
            kernel = torch.nn.functional.pad(kernel, (*padding, -column_count % 8))
    return torch._int_mm(inputs, kernel.T)[:row_count, :column_count]
