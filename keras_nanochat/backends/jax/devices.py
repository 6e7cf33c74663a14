"""Initializing JAX's devices, and their properties."""

import contextlib
import contextvars
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from keras_nanochat.backends.common import DeviceInfo, cpu_has_bfloat16, get_gpu_dtypes
from keras_nanochat.utils.files import get_cache_directory

COMPILE_CACHE_BYTES = 2**31
# By the start of the device's name. Both TPUs have 128 MiB of VMEM, of which a fusion gets 16 or
# 32 by default. These are the limits that tuned projects such as MaxText use.
COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "TPU v5 lite": {"xla_tpu_scoped_vmem_limit_kib": "50000"},
    "TPU v6 lite": {"xla_tpu_scoped_vmem_limit_kib": "98304"},
    # Merging the query, key and value matmuls would copy their operands and results.
    "gpu": {"xla_gpu_dot_merger_threshold_mb": 0},
}
TPU_BUSY_PATTERN = re.compile(r"already in use|resource busy|libtpu_lockfile", re.IGNORECASE)

_platform_override: contextvars.ContextVar[tuple[str | None, bool]] = contextvars.ContextVar(
    "platform_override", default=(None, False)
)


def get_platform() -> str:
    """Returns the platform that code is being traced for."""
    return _platform_override.get()[0] or jax.default_backend()


def is_interpret_mode() -> bool:
    """Returns whether TPU kernels run in Pallas's interpreter."""
    return _platform_override.get()[1]


@contextlib.contextmanager
def override_platform(name: str, interpret: bool = False) -> Iterator[None]:
    """Traces as if on another platform, to export or interpret its kernels from a CPU."""
    token = _platform_override.set((name, interpret))
    try:
        yield
    finally:
        _platform_override.reset(token)


def initialize_backend() -> None:
    """Configures the backend before its first compilation. Further calls change nothing.

    Raises OSError if another process holds the TPU, where JAX would fall back to the CPU.
    """
    if jax.config.jax_compilation_cache_dir is None:  # The user's own settings come first.
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "xla"))
        jax.config.update("jax_compilation_cache_max_size", COMPILE_CACHE_BYTES)
        # By default JAX caches nothing that compiles in under a second, as most of decoding does.
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    try:
        platform = jax.default_backend()
    except RuntimeError as error:
        _raise_if_tpu_busy(error)
        raise
    if platform == "cpu":
        try:
            jax.devices("tpu")  # Raises what kept the TPU from starting, if there is one.
        except RuntimeError as error:
            _raise_if_tpu_busy(error)


def _raise_if_tpu_busy(error: RuntimeError) -> None:
    if TPU_BUSY_PATTERN.search(str(error)):
        raise OSError(
            "The TPU is busy: one process owns it at a time. In a notebook, call the command's "
            "Python form, such as `keras_nanochat.pretrain(...)`, or restart the kernel to free "
            f"the TPU. Elsewhere, stop the other process. JAX reported: {error}"
        ) from None


def get_compiler_options() -> dict[str, Any]:
    """Returns XLA's options for training and evaluation, except those that the environment sets."""
    device = get_device_info()
    name = "gpu" if device.platform == "gpu" else device.name
    options = next((x for prefix, x in COMPILER_OPTIONS.items() if name.startswith(prefix)), {})
    user_flags = os.environ.get("LIBTPU_INIT_ARGS", "") + os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if name not in user_flags}


def record_profile(directory: Path) -> contextlib.AbstractContextManager:
    """Returns a context that writes a trace for Perfetto to `directory`."""
    return jax.profiler.trace(directory, create_perfetto_trace=True)


def get_tpu_matmul_dtypes(device_kind: str) -> tuple[str, ...]:
    """Returns the 8-bit types that a TPU multiplies faster than bfloat16."""
    if "TPU7" in device_kind:
        return ("float8",)
    return ("int8",) if re.search("v5|v6", device_kind) else ()


def get_device_info() -> DeviceInfo:
    """Returns the properties of the devices that Keras computes on."""
    initialize_backend()
    device = jax.local_devices()[0]
    if device.platform == "gpu":
        has_bfloat16, matmul_dtypes = get_gpu_dtypes(getattr(device, "compute_capability", ""))
    elif device.platform == "tpu":
        has_bfloat16, matmul_dtypes = True, get_tpu_matmul_dtypes(device.device_kind)
    else:
        has_bfloat16, matmul_dtypes = cpu_has_bfloat16(), ()
    memory = (device.memory_stats() or {}).get("bytes_limit")
    name, count = device.device_kind, jax.device_count()
    return DeviceInfo(device.platform, name, count, memory, has_bfloat16, matmul_dtypes)
