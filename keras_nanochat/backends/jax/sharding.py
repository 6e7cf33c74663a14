"""How arrays are sharded over the mesh of the active `keras.distribution`."""

import math

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import PartitionSpec

from keras_nanochat.backends.common import Function, Tensor
from keras_nanochat.backends.layouts import (  # noqa: F401
    Axes,
    get_batch_axis,
    get_device_count,
    get_replica_count,
    get_weight_axes,
    is_sharded_over_replicas,
)

SHARDS_WEIGHTS = True
# A matrix with a dimension this small, such as a gate or an adapter, is not worth sharding.
MAX_UNSHARDED_DIM = 32


def get_mesh() -> jax.sharding.Mesh | None:
    """Returns the mesh, or None without a distribution."""
    distribution = keras.distribution.distribution()
    return None if distribution is None else distribution.device_mesh.backend_mesh


def arrange_devices(shape: tuple[int, ...]) -> np.ndarray:
    """Returns the devices in `shape`, with replicas first. No replica spans processes."""
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    if jax.process_count() == 1 and len(devices) == math.prod(shape):
        return mesh_utils.create_device_mesh(shape, allow_split_physical_axes=True)
    return np.array(devices[: math.prod(shape)]).reshape(shape)


def is_on_current_mesh(variable: keras.Variable) -> bool:
    """Returns whether `variable` was created on the active mesh, or on one device if none."""
    mesh, devices = get_mesh(), variable.value.sharding.device_set
    return len(devices) == 1 if mesh is None else devices == set(mesh.devices.flat)


def get_state_axes(variable: keras.Variable) -> Axes:
    """Returns the axes of a weight's gradient and optimizer slots, which are not replicated."""
    axes, shape = list(get_weight_axes(variable)), variable.shape
    if len(axes) > 1 and get_batch_axis() not in axes and min(shape[-2:]) > MAX_UNSHARDED_DIM:
        for dimension in (-2, -1):
            if axes[dimension] is None and shape[dimension] % get_replica_count() == 0:
                axes[dimension] = get_batch_axis()
                break
    return tuple(axes)


def get_state_layout(variable: keras.Variable) -> keras.distribution.TensorLayout | None:
    """Returns the layout of an optimizer slot with the shape of `variable`."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        return None
    return keras.distribution.TensorLayout(get_state_axes(variable), distribution.device_mesh)


def map_matrices(
    function: Function, matrices: Tensor, state: Tensor, variable: keras.Variable
) -> tuple[Tensor, Tensor]:
    """Returns `function(matrices, state)`, with each matrix unsharded on one device only.

    The stack `matrices` and its result are sharded like the optimizer slots of `variable`.
    `state` is a small, replicated stack of the same length.
    """
    mesh = get_mesh()
    if mesh is None:
        return function(matrices, state)
    axes, matrix_count = get_state_axes(variable)[-2:], len(matrices)
    names = [name for name in mesh.axis_names if mesh.shape[name] > 1]

    def run_on_device(matrices: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        for name in names:
            if name in axes:
                matrices = jax.lax.all_to_all(matrices, name, 0, 1 + axes.index(name), tiled=True)
            else:
                matrices = _slice_local_shard(matrices, name)
            state = _slice_local_shard(state, name)
        matrices, state = function(matrices, state)
        for name in reversed(names):
            if name in axes:
                matrices = jax.lax.all_to_all(matrices, name, 1 + axes.index(name), 0, tiled=True)
            else:
                matrices = jax.lax.all_gather(matrices, name, tiled=True)
            state = jax.lax.all_gather(state, name, tiled=True)
        return matrices, state

    specs = (PartitionSpec(None, *axes), PartitionSpec())
    padding = [(0, -matrix_count % mesh.size), (0, 0), (0, 0)]
    matrices, state = jax.shard_map(
        run_on_device, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False
    )(jnp.pad(matrices, padding), jnp.pad(state, padding))
    return matrices[:matrix_count], state[:matrix_count]


def _slice_local_shard(stack: Tensor, axis: str) -> Tensor:
    shard_size = len(stack) // jax.lax.axis_size(axis)
    return jax.lax.dynamic_slice_in_dim(stack, jax.lax.axis_index(axis) * shard_size, shard_size)
