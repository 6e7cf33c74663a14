"""Multi-process runs through `jax.distributed`."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import keras
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

from keras_nanochat.backends.jax import devices


def initialize_processes(coordinator: str, count: int | None, index: int | None) -> None:
    """Connects process `index` of `count` to the others. "auto" finds them on Cloud TPU."""
    if jax.distributed.is_initialized():
        return
    # The preemption service would intercept SIGTERM, on which `Checkpoint` saves.
    jax.config.update("jax_enable_preemption_service", False)
    if coordinator == "auto":
        jax.distributed.initialize()
    else:
        # Listens on the address that was named, and not on every interface.
        options = {
            "coordinator_bind_address": coordinator,
            "cluster_detection_method": "deactivate",
        }
        jax.distributed.initialize(coordinator, count, index, **options)
    _synchronize_seed()


def join_launched_processes() -> None:
    """Connects to the other processes of a TPU slice or of `torchrun`, if there are any.

    This starts the coordination service, which Orbax needs and a TPU slice's hosts do not.
    """
    devices.initialize_backend()
    if jax.process_count() == 1 or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)
    # `jax.distributed.initialize` rejects an initialized backend, because GPUs and CPUs learn of
    # other processes through it. A TPU backend has already reported them.
    distributed.global_state.initialize()
    _synchronize_seed()


def _synchronize_seed() -> None:
    """Makes every process draw the same initial weights."""
    keras.utils.set_random_seed(all_reduce_max([np.random.randint(2**31)])[0])


def get_data_shard() -> tuple[int, int]:
    """Returns the index of the shard of each batch that this process loads, and their count.

    JAX has a shard for each host. On torch every process loads whole batches, as one JAX
    process does for its devices, so that the number of devices does not change the batches.
    """
    return get_process_index(), get_process_count()


def is_shard_writer() -> bool:
    """Returns whether this process writes its arrays and data position to a checkpoint."""
    return True


def broadcast_object[T](value: T) -> T:
    """Returns process 0's `value`. JAX's processes run one computation, and so already agree."""
    return value


def get_process_index() -> int:
    """Returns this process's index."""
    return jax.process_index()


def get_process_count() -> int:
    """Returns the number of processes."""
    return jax.process_count()


def is_primary_process() -> bool:
    """Returns whether this is process 0, which writes files for all."""
    return get_process_index() == 0


def all_reduce_max(values: Sequence[int]) -> list[int]:
    """Returns the elementwise maximum over all processes. Blocks until all call it."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, "int32")).max(axis=0).tolist()


@contextlib.contextmanager
def gather_variables(variables: Sequence[keras.Variable]) -> Iterator[None]:
    """Returns a context in which process 0 can read sharded variables. All must enter it."""
    with keras.StatelessScope() as scope:
        for variable in variables:
            if not variable.value.is_fully_addressable:
                full_value = multihost_utils.process_allgather(variable.value, tiled=True)
                if jax.process_index() == 0:
                    scope.add_update((variable, full_value))
        yield


def get_checkpoint_value(variable: keras.Variable, is_mutable: bool = False) -> jax.Array:
    """Returns the value for Orbax, which writes and reads each shard from its own device.

    `is_mutable` means that training goes on during the save.
    """
    return variable.value
