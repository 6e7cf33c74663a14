"""Data parallelism on torch, with optimizer state in Keras's `DTensor` variables.

As in upstream, each process has all the weights and a shard of the optimizer state, so the layers
compute on plain tensors and can be compiled. The optimizer's code is the same as on JAX.
"""

import zlib
from collections.abc import Sequence

import keras
import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard

from keras_nanochat.backends.common import Function, Tensor
from keras_nanochat.backends.layouts import (  # noqa: F401
    get_device_count,
    get_replica_count,
    is_sharded_over_replicas,
)
from keras_nanochat.backends.torch import distributed

SHARDS_WEIGHTS = False


class ReplicatedVariable(keras.Variable):
    """A weight that gathers the sharded update that it is assigned."""

    def assign(self, value: Tensor) -> Tensor:
        return super().assign(value.full_tensor() if isinstance(value, DTensor) else value)


def arrange_devices(shape: tuple[int, ...]) -> np.ndarray:
    return np.reshape(keras.distribution.list_devices(), shape)


def is_on_current_mesh(variable: keras.Variable) -> bool:
    if isinstance(variable.value, DTensor):  # from Keras's `ModelParallel`
        return False
    return get_replica_count() == 1 or variable.value.device == keras.ops.zeros(()).device


def get_state_layout(variable: keras.Variable) -> keras.distribution.TensorLayout | None:
    layout_map = getattr(keras.distribution.distribution(), "state_layout_map", None)
    if layout_map is None or (layout := layout_map[variable.path]) is None:
        return None
    sizes = [size for axis, size in zip(layout.axes, variable.shape, strict=True) if axis]
    return None if any(size % get_replica_count() for size in sizes) else layout


def slice_batch(batch: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns this replica's sequences of a batch whose first array holds token ids."""
    if (replica_count := get_replica_count()) == 1:
        return batch
    checksum = zlib.crc32(batch[0].cpu().numpy().tobytes())
    if distributed.all_reduce_max([checksum, -checksum]) != [checksum, -checksum]:
        raise ValueError(
            "The processes have different batches. On torch, pass the same data and seed in every "
            "process, without a DistributedSampler: each process takes its own part of a batch."
        )
    return [x.tensor_split(replica_count)[dist.get_rank()] for x in batch]


def sum_over_replicas(tensors: Sequence[Tensor]) -> None:
    """Replaces each tensor with its sum over the replicas."""
    if get_replica_count() > 1:
        for work in [dist.all_reduce(x, async_op=True) for x in tensors]:
            work.wait()


def replicate_weights(model: keras.Model) -> None:
    """Gives every process the weights of process 0, because each drew its own initial values."""
    if get_replica_count() > 1:
        for weight in model.weights:
            dist.broadcast(weight.value.detach(), 0)
            weight.__class__ = ReplicatedVariable


def map_matrices(
    function: Function, matrices: Tensor, state: Tensor, variable: keras.Variable
) -> tuple[Tensor, Tensor]:
    if (replica_count := get_replica_count()) == 1:
        return function(matrices, state)
    mesh, matrix_count = keras.distribution.distribution().device_mesh.backend_mesh, len(matrices)

    def take_local_matrices(stack: Tensor) -> Tensor:
        stack = torch.cat([stack, *[stack[:1]] * (-matrix_count % replica_count)])
        if not isinstance(stack, DTensor):
            stack = DTensor.from_local(stack, mesh, [Replicate()])
        return stack.redistribute(placements=[Shard(0)]).to_local()

    def gather_matrices(stack: Tensor) -> Tensor:
        return DTensor.from_local(stack.contiguous(), mesh, [Shard(0)]).full_tensor()[:matrix_count]

    matrices, state = function(take_local_matrices(matrices), take_local_matrices(state))
    return gather_matrices(matrices), gather_matrices(state)
