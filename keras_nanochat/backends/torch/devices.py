"""The device that torch computes on, its properties and its memory.

torch has a caching allocator for GPUs only. On a CPU, glibc returns large tensors to the system as
they are freed, and the next micro-batch has every page of them faulted in and zeroed again.
"""

import contextlib
import ctypes
import functools
import importlib.util
import platform
from collections.abc import Iterator
from pathlib import Path

import jax
import torch
from keras import ops

from keras_nanochat.backends.common import DeviceInfo, cpu_has_bfloat16, get_gpu_dtypes
from keras_nanochat.backends.torch import distributed, xla

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # see mallopt(3)
RETAINING_OPTIONS = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0}
# glibc cannot report its settings. Left alone, it arrives at these once large blocks were freed.
DEFAULT_OPTIONS = {M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25, M_MMAP_MAX: 2**16}
LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def initialize_backend() -> None:
    """Keeps JAX on the CPU. Orbax initializes it, and it would reserve most of the GPU's memory."""
    jax.config.update("jax_platforms", "cpu")


@contextlib.contextmanager
def record_profile(directory: Path) -> Iterator[None]:
    write_trace = torch.profiler.tensorboard_trace_handler(str(directory), use_gzip=True)
    with torch.profiler.profile(on_trace_ready=write_trace):
        yield


@functools.cache
def _get_gpu_info(device: torch.device) -> DeviceInfo:
    """Excludes other processes' memory. It is cached, so that all steps get the same plan."""
    gpu = torch.cuda.get_device_properties(device)
    memory = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    architecture = gpu.gcnArchName if torch.version.hip else f"{gpu.major}.{gpu.minor}"
    has_bfloat16, matmul_dtypes = get_gpu_dtypes(architecture)
    can_compile = has_bfloat16 and importlib.util.find_spec("triton") is not None
    return DeviceInfo("gpu", gpu.name, 1, memory, has_bfloat16, matmul_dtypes, can_compile)


def get_device_info() -> DeviceInfo:
    if xla.is_active():
        return xla.get_device_info()
    device = ops.zeros(()).device
    if device.type == "cuda":
        info = _get_gpu_info(device)
    else:
        has_bfloat16 = device.type == "cpu" and cpu_has_bfloat16()
        info = DeviceInfo(device.type, device.type, 1, None, has_bfloat16)
    return info._replace(device_count=distributed.get_process_count())


@contextlib.contextmanager
def retain_freed_memory(device: torch.device) -> Iterator[None]:
    """Keeps freed memory for reuse until the context ends, and then returns it to the system."""
    if LIBC is None or device.type != "cpu":
        yield
        return
    for setting in RETAINING_OPTIONS.items():
        LIBC.mallopt(*setting)
    try:
        yield
    finally:
        for setting in DEFAULT_OPTIONS.items():
            LIBC.mallopt(*setting)
        LIBC.malloc_trim(0)
