"""Device meshes, and how weights are sharded over them."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import keras

from keras_nanochat import backends
from keras_nanochat.utils.integers import check_range
from keras_nanochat.utils.logging import logger

LAYOUTS = {"fsdp": "fully sharded", "data": "data parallel"}


def build_layout_map(
    device_mesh: keras.distribution.DeviceMesh, model: str, batch: str, fully_sharded: bool
) -> keras.distribution.LayoutMap:
    """Returns one rule for each large weight. Other weights are replicated."""
    if not isinstance(device_mesh, keras.distribution.DeviceMesh):
        raise ValueError(f"device_mesh must be a keras.distribution.DeviceMesh: {device_mesh!r}.")
    if batch not in device_mesh.axis_names or set(device_mesh.axis_names) - {batch, model}:
        raise ValueError(
            f"The mesh has the axes {device_mesh.axis_names}. It needs {batch!r}, and may also "
            f"have {model!r}. Pass its own names as data_parallel_dim_name and "
            "model_parallel_dim_name."
        )
    tensor = model if model in device_mesh.axis_names else None
    data = batch if fully_sharded else None
    layer = r"transformer_layer_\d+"
    rules = {
        # Across replicas a table is sharded by columns. Replicas can then exchange embeddings
        # instead of tables, with equal work whatever the token ids are.
        r"(token_embedding|tied_embedding|value_embedding_\d+)/embeddings": (tensor, data),
        # As in Megatron-LM, a block's first matmul is sharded by outputs and its second by inputs.
        rf"{layer}/(attention/(query|key|value)|feedforward_(input|gate))/kernel": (data, tensor),
        rf"{layer}/(attention/output|feedforward_output)/kernel": (tensor, data),
        r"exit/head/kernel": (data, tensor),
    }
    layout_map = keras.distribution.LayoutMap(device_mesh)
    for path, axes in rules.items():
        layout_map[f"(.*/)?{path}"] = axes
    return layout_map


class DivisibleModelParallel(keras.distribution.ModelParallel):
    """Keras's `ModelParallel`, but a dimension that its axis does not divide is not sharded."""

    def get_variable_layout(self, variable: keras.Variable) -> keras.distribution.TensorLayout:
        sizes = dict(zip(self.device_mesh.axis_names, self.device_mesh.shape, strict=True))
        pairs = zip(super().get_variable_layout(variable).axes, variable.shape, strict=True)
        axes = [axis if axis and size % sizes[axis] == 0 else None for axis, size in pairs]
        return keras.distribution.TensorLayout(axes, self.device_mesh)


class ShardedStateParallel(keras.distribution.DataParallel):
    """Keras's `DataParallel`, with optimizer slots sharded as `state_layout_map` shards weights."""

    def __init__(self, state_layout_map: keras.distribution.LayoutMap) -> None:
        super().__init__(state_layout_map.device_mesh, auto_shard_dataset=False)
        self.state_layout_map = state_layout_map


def _build_distribution(
    shape: tuple[int, int], layout: str | None
) -> keras.distribution.DataParallel | keras.distribution.ModelParallel:
    if not backends.sharding.SHARDS_WEIGHTS:
        devices = backends.sharding.arrange_devices(shape[:1])
        mesh = keras.distribution.DeviceMesh(shape[:1], ("batch",), devices)
        return ShardedStateParallel(build_layout_map(mesh, "model", "batch", fully_sharded=True))
    devices = backends.sharding.arrange_devices(shape)
    mesh = keras.distribution.DeviceMesh(shape, ("batch", "model"), devices)
    rules = build_layout_map(mesh, "model", "batch", fully_sharded=layout != "data")
    return DivisibleModelParallel(layout_map=rules, auto_shard_dataset=False)


def check_layout(layout: str | None, model_parallel: int, device_count: int) -> None:
    """Raises ValueError unless `device_count` devices can form this mesh."""
    if layout not in (None, *LAYOUTS):
        raise ValueError(f'layout={layout!r} must be "fsdp" or "data".')
    if model_parallel < 1 or device_count % model_parallel:
        raise ValueError(
            f"model_parallel={model_parallel} must divide the {device_count} devices of a host."
        )


def _check_replicated_layout(
    layout: str | None, model_parallel: int, num_devices: int | None, process_count: int
) -> None:
    """Raises ValueError for the meshes that torch, with one device per process, cannot form."""
    if layout == "fsdp" or model_parallel != 1:
        raise ValueError(
            f"layout={layout!r} with model_parallel={model_parallel} shards weights, which needs "
            "KERAS_BACKEND=jax. On torch, omit both: weights are replicated, and batches and "
            "optimizer state are sharded."
        )
    if num_devices not in (None, process_count):
        raise ValueError(
            f"On torch, num_devices={num_devices} needs a process for each device, and there are "
            f"{process_count}. Run this script with `torchrun --nproc-per-node {num_devices}`, or "
            "pass num_devices to `pretrain`, `sft` or `rl`, which start the processes."
        )


def distribute(
    layout: str | None = None,
    model_parallel: int = 1,
    *,
    num_devices: int | None = None,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> keras.distribution.DataParallel | keras.distribution.ModelParallel | None:
    """Creates and activates a mesh of the available devices. Call it before creating a model.

    On torch, each process of `torchrun` has one device, and must pass the same data to `fit`.

    Args:
        layout: "fsdp" (the default on JAX) shards weights over the replicas, and "data" (the only
            one on torch) replicates them. `MuonAdamW`'s state is sharded in both.
        model_parallel: The number of devices in each replica, for tensor parallelism.
        num_devices: Use only this many devices of a single process.
        coordinator: With several processes, process 0's "address:port", or "auto" on Cloud TPU.
        num_processes: The number of processes, unless `coordinator` is "auto".
        process_id: This process's index, likewise.

    Returns:
        The active distribution, or None if there is only one device.

    Example:
    ```python
    kn.distribute()
    lm = kn.from_preset()
    ```
    """
    if coordinator is not None:
        if not re.fullmatch(r"auto|.+:\d+", coordinator):
            raise ValueError(f'coordinator={coordinator!r} must be "auto" or ADDRESS:PORT.')
        if coordinator != "auto" and None in (num_processes, process_id):
            raise ValueError("A coordinator's address needs num_processes and process_id too.")
        backends.distributed.initialize_processes(coordinator, num_processes, process_id)
    elif (num_processes, process_id) != (None, None):
        raise ValueError("num_processes and process_id need a coordinator too.")
    backends.distributed.join_launched_processes()
    device_info = backends.devices.get_device_info()
    process_count = backends.distributed.get_process_count()
    if not backends.sharding.SHARDS_WEIGHTS:
        _check_replicated_layout(layout, model_parallel, num_devices, process_count)
        layout = "data"
    available_count = device_info.device_count
    device_count = available_count if num_devices is None else num_devices
    minimum = available_count if process_count > 1 else 1  # Several processes use all devices.
    check_range("num_devices", device_count, minimum, available_count)
    check_layout(layout, model_parallel, device_count // process_count)
    distribution = None
    if device_count > 1:
        shape = (device_count // model_parallel, model_parallel)
        distribution = _build_distribution(shape, layout)
        replicas = f"{shape[0]} replicas ({LAYOUTS[layout or 'fsdp']}) of {model_parallel} each"
        logger.info(f"Mesh: {device_count} x {device_info.name}, as {replicas}.")
    else:
        logger.info(f"One device ({device_info.name}), so no mesh.")
    keras.distribution.set_distribution(distribution)
    return distribution


@contextlib.contextmanager
def use_mesh(
    layout: str | None = None,
    model_parallel: int = 1,
    keep_current: bool = False,
    **process_options: Any,
) -> Iterator[None]:
    """Activates a command's mesh: by default the active one, or else one of all the devices.

    `keep_current` is for a model that already exists, and so cannot move to all the devices.
    """
    previous_distribution = keras.distribution.distribution()
    has_options = layout or model_parallel != 1 or set(process_options.values()) - {None}
    uses_default = previous_distribution is None and not keep_current
    if uses_default and not has_options:
        backends.distributed.join_launched_processes()
    if has_options or (uses_default and backends.devices.get_device_info().device_count > 1):
        distribute(layout, model_parallel, **process_options)
    try:
        yield
    finally:
        keras.distribution.set_distribution(previous_distribution)
