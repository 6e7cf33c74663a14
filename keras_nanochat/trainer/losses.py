"""The output head, soft cap and cross-entropy, fused in one pass over chunks of tokens.

A batch's logits are the largest tensor of a training step. Each chunk's logits give both the loss
and its gradients, so they are neither stored nor recomputed. With `skip_masked_tokens`, tokens of
weight 0, such as user turns and padding, are sorted last, and fully masked chunks are skipped.
"""

from typing import Any

from keras import ops

from keras_nanochat import backends
from keras_nanochat.backends import Tensor, matmul, train_step
from keras_nanochat.backends.common import CallRegion, Function
from keras_nanochat.config.architecture import Architecture
from keras_nanochat.config.execution import ExecutionPlan
from keras_nanochat.model.extensions.low_precision import (
    compute_scale,
    quantize_tensor,
    supports_8bit,
)
from keras_nanochat.model.ops import cast_to_dtype_of, cast_to_float32, compute_padding_permutation


def _quantize_head(hidden: Tensor, kernel: Tensor, weights: Tensor) -> list[Tensor]:
    """Returns what all chunks share in FP8: the kernel, its transpose, and the three scales."""
    values, kernel_scale = quantize_tensor(kernel, "float8_e4m3fn")
    # No logit's gradient exceeds its token's weight, so their maximum need not be computed.
    scales = compute_scale(hidden, "float8_e4m3fn"), compute_scale(weights, "float8_e5m2")
    return [values, ops.transpose(values), kernel_scale, *scales]


def _apply_head(hidden: Tensor, kernel: Tensor) -> tuple[Tensor, Function]:
    """Returns the logits, and a function from their gradient to those of the two operands."""

    def pull_back(d_raw: Tensor) -> tuple[Tensor, Tensor]:
        d_raw = cast_to_dtype_of(d_raw, hidden)
        d_hidden = matmul.compute_rounded_matmul(d_raw, kernel, transpose_right=True)
        return d_hidden, matmul.compute_matmul(ops.transpose(hidden), d_raw)

    return matmul.compute_rounded_matmul(hidden, kernel), pull_back


def _apply_float8_head(hidden: Tensor, *head: Tensor) -> tuple[Tensor, Function]:
    kernel, transposed_kernel, kernel_scale, hidden_scale, gradient_scale = head
    inputs = quantize_tensor(hidden, "float8_e4m3fn", hidden_scale)
    compute_matmul = matmul.compute_scaled_matmul

    def pull_back(d_raw: Tensor) -> tuple[Tensor, Tensor]:
        gradient = quantize_tensor(d_raw, "float8_e5m2", gradient_scale)
        d_hidden = compute_matmul(gradient, (transposed_kernel, kernel_scale), d_raw.dtype)
        return d_hidden, compute_matmul((inputs[0].T, hidden_scale), gradient, d_raw.dtype)

    return compute_matmul(inputs, (kernel, kernel_scale), hidden.dtype, True), pull_back


def _add_chunk(
    architecture: Architecture,
    apply_head: Function,
    sums: list[Tensor],
    head: list[Tensor],
    hidden: Tensor,
    targets: Tensor,
    weights: Tensor,
) -> tuple[list[Tensor], Tensor]:
    """Adds the loss of `[N, C]` hidden states to `sums[0]`, and the head's gradient to `sums[1]`.

    Returns the new sums and the gradient of `hidden`. With one sum, computes no gradient.
    """
    cap, tanh = architecture.logit_soft_cap, matmul.compute_tanh
    vocabulary_ids = ops.arange(head[0].shape[1], dtype="int32")

    def exponentiate_logits(logits: Tensor) -> Tensor:
        """Capped logits cannot overflow, so there is no need to subtract their maximum."""
        if architecture.vocabulary_size == head[0].shape[1]:
            return ops.exp(logits)
        return ops.where(vocabulary_ids < architecture.vocabulary_size, ops.exp(logits), 0.0)

    raw_logits, pull_back = apply_head(hidden, *head)  # [N, V]
    # tanh is odd, so the signs cancel. They keep this pass apart from the gradient's: a
    # compiler that saw the same expression twice would store two more [N, V] tensors.
    logits = -cap * tanh(cast_to_float32(raw_logits) * (-1 / cap))
    normalizer = ops.sum(exponentiate_logits(logits), axis=1, keepdims=True)
    raw_target_logits = cast_to_float32(ops.take_along_axis(raw_logits, targets, axis=1))
    target_logits = cap * tanh(raw_target_logits * (1 / cap))
    loss = sums[0] + ops.sum(weights * (ops.log(normalizer) - target_logits))
    if len(sums) == 1:
        return [loss], loss
    tanh_logits = tanh(cast_to_float32(raw_logits) * (1 / cap))
    d_logits = exponentiate_logits(cap * tanh_logits) * (weights / normalizer)
    d_logits -= ops.where(vocabulary_ids == targets, weights, 0.0)
    d_hidden, d_kernel = pull_back(d_logits * (1 - tanh_logits * tanh_logits))
    return [loss, sums[1] + d_kernel], cast_to_dtype_of(d_hidden, hidden)


def _scale_gradients(gradients: tuple[Tensor, ...], loss_gradient: Tensor) -> tuple:
    d_hidden, d_kernel = (x * cast_to_dtype_of(loss_gradient, x) for x in gradients)
    return matmul.materialize_tensor(d_hidden), d_kernel, None, None


def compute_fused_cross_entropy(
    hidden: Tensor,
    kernel: Tensor,
    targets: Tensor,
    weights: Tensor,
    architecture: Architecture,
    plan: ExecutionPlan,
    differentiable: bool,
    call_region: CallRegion,
) -> Tensor:
    """Returns the weighted sum of losses for `[B, T, C]` hidden states and a `[C, V]` kernel."""
    token_count = targets.shape[0] * targets.shape[1]
    chunk_count = -(-token_count * kernel.shape[1] // plan.chunk_logits)
    chunk_size = -(-token_count // chunk_count)
    use_float8 = plan.matmul_dtype == "float8" and supports_8bit(kernel.shape)
    apply_head = _apply_float8_head if use_float8 else _apply_head

    def compute_chunk(*args: Any) -> tuple:
        return _add_chunk(architecture, apply_head, *args)

    def split_into_chunks(values: Tensor, order: Tensor) -> Tensor:
        values = ops.reshape(values, (token_count, -1))
        values = values if order is None else values[order]
        if padding := -token_count % chunk_count:
            values = ops.pad(values, [(0, padding), (0, 0)])
        return ops.reshape(values, (chunk_count, chunk_size, -1))

    def compute_loss_and_gradients(
        hidden: Tensor, kernel: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, tuple]:
        head = _quantize_head(hidden, kernel, weights) if use_float8 else [kernel]
        order = step_count = None
        if plan.skip_masked_tokens:
            is_target = ops.reshape(weights != 0, (1, token_count))
            order = compute_padding_permutation(is_target)[0]
            step_count = (ops.sum(is_target) + chunk_size - 1) // chunk_size

        def add_chunk(sums: list[Tensor], chunk: list[Tensor]) -> tuple:
            return call_region(("loss", use_float8), compute_chunk, sums, head, *chunk)

        sums = [ops.zeros(()), *([ops.zeros(kernel.shape)] if differentiable else [])]
        chunks = [split_into_chunks(x, order) for x in (hidden, targets, weights)]
        sums, d_hidden = train_step.scan_prefix(step_count, add_chunk, sums, chunks)
        if not differentiable:
            return sums[0], ()
        d_hidden = ops.reshape(d_hidden, (-1, hidden.shape[2]))[:token_count]
        d_hidden = d_hidden if order is None else d_hidden[ops.argsort(order)]
        return sums[0], (ops.reshape(d_hidden, hidden.shape), cast_to_dtype_of(sums[1], kernel))

    compute_loss = backends.gradients.define_gradient(compute_loss_and_gradients, _scale_gradients)
    return compute_loss(hidden, kernel, targets, weights)
