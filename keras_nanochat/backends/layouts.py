"""What the active `keras.distribution` says about each weight, on either backend."""

import keras

type Axes = tuple[str | None, ...]


def get_batch_axis() -> str | None:
    """Returns the mesh axis over which a batch is sharded."""
    distribution = keras.distribution.distribution()
    return None if distribution is None else distribution.batch_dim_name


def get_replica_count() -> int:
    """Returns the size of the mesh's batch axis."""
    if (distribution := keras.distribution.distribution()) is None:
        return 1
    mesh = distribution.device_mesh
    return mesh.shape[list(mesh.axis_names).index(distribution.batch_dim_name)]


def get_device_count() -> int:
    """Returns the number of devices in the mesh."""
    distribution = keras.distribution.distribution()
    return 1 if distribution is None else distribution.device_mesh.devices.size


def is_sharded_over_replicas(variable: keras.Variable) -> bool:
    """Returns whether each replica holds only a shard of `variable`."""
    return (axis := get_batch_axis()) is not None and axis in get_weight_axes(variable)


def get_weight_axes(variable: keras.Variable) -> Axes:
    """Returns the mesh axis that shards each dimension of a weight."""
    distribution = keras.distribution.distribution()
    axes = () if distribution is None else distribution.get_variable_layout(variable).axes
    return (*axes, *[None] * (variable.ndim - len(axes)))
