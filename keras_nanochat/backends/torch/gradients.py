"""Gradient accumulation over micro-batches."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import torch
import torch.utils.checkpoint

from keras_nanochat.backends import common
from keras_nanochat.backends.common import CallRegion, Function, Tensor, Variables, call_directly
from keras_nanochat.backends.torch import devices, sharding, xla
from keras_nanochat.config.execution import ExecutionPlan


def checkpoint_activations(function: Function) -> Function:
    if xla.is_lazy():
        return xla.checkpoint_activations(function)
    return functools.partial(torch.utils.checkpoint.checkpoint, function, use_reentrant=False)


class _CustomGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, forward: Function, backward: Function, *inputs: Tensor) -> Tensor:
        output, residuals = forward(*inputs)
        context.backward_function = backward
        context.save_for_backward(*residuals)
        return output

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple:
        return None, None, *context.backward_function(context.saved_tensors, output_gradient)


def define_gradient(forward: Function, backward: Function) -> Function:
    """Avoids `keras.ops.custom_gradient`, which turns an error in `forward` into a NaN gradient."""
    return functools.partial(_CustomGradient.apply, forward, backward)


def accumulate_gradients(
    loss: Function,
    batch: Sequence[Tensor],
    *,
    weights: Variables,
    embedding_tables: Variables,
    trainable: Variables,
    plan: ExecutionPlan,
    call_region: CallRegion = call_directly,
    has_outputs: bool = False,
    state: Variables = (),
) -> tuple[Tensor, list[Tensor]]:
    dtype, all_token_ids = getattr(torch, plan.dtype), batch[0]
    batch = sharding.slice_batch(batch)
    table_values = {v.path: v.value.detach() for v in embedding_tables}
    dense_weights = [v for v in weights if v.path not in table_values]
    sums: dict[str, Tensor] = {}
    outputs: list[Tensor] = []
    state_values = [variable.value.detach() for variable in state]

    def gather_embeddings(table: Tensor, token_ids: Tensor) -> Tensor:
        return table[token_ids].to(dtype)

    def add_embedding_gradient(total: Tensor, token_ids: Tensor, gradient: Tensor) -> None:
        total.index_add_(0, token_ids.flatten(), gradient.flatten(0, 1).float())

    def add_micro_batch(values: dict[str, Tensor], micro_batch: Sequence[Tensor]) -> Tensor:
        token_ids = micro_batch[0].long()
        # On a CPU, these single operations are as fast as their compiled forms.
        call = call_directly if token_ids.is_cpu else call_region
        values = values | {
            path: call(("gather", dtype, table.shape), gather_embeddings, table, token_ids)
            for path, table in table_values.items()
        }
        values = {path: x.detach().requires_grad_(path in sums) for path, x in values.items()}
        # The scope spans the backward pass too, where checkpointed layers read their weights again.
        with keras.StatelessScope(collect_losses=True) as scope, torch.set_grad_enabled(bool(sums)):
            for variable in dense_weights:
                scope.add_update((variable, values[variable.path]))
            for update in zip(state, state_values, strict=True):
                scope.add_update(update)
            value = loss([values[path] for path in table_values], *micro_batch)
            state_values[:] = [variable.value.detach() for variable in state]
            if has_outputs:
                outputs.append(value[1].detach())
                value = value[0]
            leaves = [values[path] for path in sums]
            # A weight that the loss does not use gets a zero gradient, as on JAX.
            gradients = torch.autograd.grad(value, leaves, materialize_grads=True) if sums else ()
        for (path, total), gradient in zip(sums.items(), gradients, strict=True):
            if path in table_values:
                call(("scatter", total.shape), add_embedding_gradient, total, token_ids, gradient)
            else:
                total += gradient
        return value.detach()

    try:
        sums |= {v.path: torch.zeros_like(v.value) for v in trainable}
        # Matrices are cast once a step. Scalars keep their precision.
        values = {v.path: v.value.detach() for v in dense_weights}
        values |= {
            p: x.to(dtype) for p, x in values.items() if x.ndim == 2 and x.is_floating_point()
        }
        micro_batches = zip(*(x.split(plan.micro_batch_size) for x in batch), strict=True)
        run_micro_batch = xla.wrap_step(add_micro_batch)  # All micro-batches share one XLA graph.
        with devices.retain_freed_memory(batch[0].device):
            losses = [run_micro_batch(values, micro_batch) for micro_batch in micro_batches]
    except torch.OutOfMemoryError as error:
        raise common.StepMemoryError("does not fit a device's memory") from error
    total_loss = sum(losses[1:], losses[0])
    sharding.sum_over_replicas([total_loss, *sums.values()])
    for variable, value in zip(state, state_values, strict=True):
        if (replica_count := sharding.get_replica_count()) > 1 and value.dtype != torch.bool:
            sharding.sum_over_replicas([change := value - variable.value])
            change = change if variable.aggregation == "sum" else change / replica_count
            value = variable.value + change.to(value.dtype)
        variable.assign(value)
    if not has_outputs:
        return total_loss, list(sums.values())
    all_outputs = outputs[0].new_zeros((len(all_token_ids), *outputs[0].shape[1:]))
    sharding.slice_batch([all_token_ids, all_outputs])[1].copy_(torch.cat(outputs))
    sharding.sum_over_replicas([all_outputs])
    return (total_loss, all_outputs), list(sums.values())
