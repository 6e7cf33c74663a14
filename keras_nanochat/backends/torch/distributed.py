"""Multi-process runs through `torch.distributed`, with one device for each process."""

import atexit
import contextlib
import datetime
import logging
import os
from collections.abc import Sequence
from typing import Self

import keras
import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from keras_nanochat.backends.torch import xla
from keras_nanochat.utils.logging import logger

# The others wait while process 0 writes a model. A process that dies is noticed without a timeout.
COLLECTIVE_TIMEOUT = datetime.timedelta(hours=6)
RENDEZVOUS_VARIABLE = "KERAS_NANOCHAT_RENDEZVOUS"  # replaces torchrun's TCP address


def initialize_processes(coordinator: str, count: int | None, index: int | None) -> None:
    raise ValueError(
        "A coordinator needs KERAS_BACKEND=jax. On torch, start the processes with `torchrun`, "
        "or set num_devices."
    )


def join_launched_processes() -> None:
    process_count = int(os.environ.get("WORLD_SIZE", 1))
    if process_count == 1 or dist.is_initialized():
        return
    if xla.is_active():
        raise ValueError("torch on XLA uses one device. Several TPU chips need KERAS_BACKEND=jax.")
    if uses_gpu := keras.ops.zeros(()).is_cuda:
        if (local_rank := int(os.environ["LOCAL_RANK"])) >= torch.cuda.device_count():
            raise ValueError(
                f"Process {local_rank} of this host has no GPU: there are "
                f"{torch.cuda.device_count()}. Lower num_devices or --nproc-per-node."
            )
        torch.cuda.set_device(local_rank)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if uses_gpu else "gloo",
        os.environ.get(RENDEZVOUS_VARIABLE, "env://"),
        COLLECTIVE_TIMEOUT,
        process_count,
        int(os.environ["RANK"]),
    )
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    if not is_primary_process():
        logger.setLevel(logging.ERROR)  # Process 0 logs the same messages.


def get_data_shard() -> tuple[int, int]:
    return 0, 1


def is_shard_writer() -> bool:
    return is_primary_process()


def broadcast_object[T](value: T) -> T:
    values = [value]
    if get_process_count() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def get_process_index() -> int:
    return dist.get_rank() if get_process_count() > 1 else 0


def get_process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def is_primary_process() -> bool:
    return get_process_index() == 0


def all_reduce_max(values: Sequence[int]) -> list[int]:
    if get_process_count() == 1:
        return list(values)
    dist.all_reduce(maxima := torch.tensor(values, dtype=torch.int64), dist.ReduceOp.MAX)
    return maxima.tolist()


def gather_variables(variables: Sequence[keras.Variable]) -> contextlib.AbstractContextManager:
    """Does nothing, because weights are replicated."""
    return contextlib.nullcontext()


class _ImmutableArray(np.ndarray):
    """An array that Orbax need not copy before it writes in the background."""

    def __deepcopy__(self, memo: dict | None) -> Self:
        return self


def get_checkpoint_value(variable: keras.Variable, is_mutable: bool = False) -> np.ndarray:
    """Gathers sharded optimizer state, so every process must call it."""
    if isinstance(variable.value, DTensor):
        return variable.numpy().view(_ImmutableArray)
    return variable.value.detach().to("cpu", copy=is_mutable).numpy().view(_ImmutableArray)
