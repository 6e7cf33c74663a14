"""Compiles JAX code for an NVIDIA GPU on a machine without one. It needs the `cuda` extra.

XLA's GPU compiler accepts a description of a device in place of the device. Call `configure_xla`
before JAX initializes its backends, and compile inside `simulate_gpu`.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

POOL_FRACTION = 0.75  # of a GPU's memory, which JAX allocates by default


class GpuSpec(NamedTuple):
    """NVIDIA's published specification of a GPU."""

    name: str
    capability: tuple[int, int]
    multiprocessor_count: int
    lanes_per_multiprocessor: int  # float32 units
    threads_per_multiprocessor: int
    shared_memory_bytes: int
    l2_bytes: int
    clock_ghz: float
    memory_bytes: float
    bytes_per_second: float
    flops: float  # dense, in 16 bits


GPUS = {
    "h100": GpuSpec(
        "NVIDIA H100 80GB HBM3",
        (9, 0),
        132,
        128,
        2048,
        233472,
        50 << 20,
        1.98,
        85e9,
        3352e9,
        989e12,
    ),
    "a100": GpuSpec(
        "NVIDIA A100-SXM4-40GB",
        (8, 0),
        108,
        64,
        2048,
        167936,
        40 << 20,
        1.41,
        42.4e9,
        1555e9,
        312e12,
    ),
    "t4": GpuSpec("Tesla T4", (7, 5), 40, 64, 1024, 65536, 4 << 20, 1.59, 15.6e9, 320e9, 65e12),
}


def configure_xla() -> None:
    """Keeps computation on the CPU, and sends matmuls to cuBLAS, since nothing can be autotuned."""
    flags = " --xla_gpu_enable_triton_gemm=false --xla_gpu_mock_custom_calls=true"
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + flags
    os.environ["KERAS_BACKEND"] = "jax"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)


def create_devices(gpu: GpuSpec, count: int = 1) -> list[jax.Device]:
    """Returns devices that can be compiled for, and cannot run anything."""
    major, minor = gpu.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major == 9 else ""
    reserved_bytes = 1024 if major >= 8 else 0  # of shared memory, for each block
    fields = {
        "name": f'"{gpu.name}"',
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {features} }}",
        "core_count": gpu.multiprocessor_count,
        "fpus_per_core": gpu.lanes_per_multiprocessor,
        "clock_rate_ghz": gpu.clock_ghz,
        "device_memory_size": int(gpu.memory_bytes),
        "memory_bandwidth": int(gpu.bytes_per_second),
        "l2_cache_size": gpu.l2_bytes,
        "shared_memory_per_core": gpu.shared_memory_bytes,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": gpu.shared_memory_bytes - reserved_bytes,
        "registers_per_core_limit": 1 << 16,
        "registers_per_block_limit": 1 << 16,
        "threads_per_core_limit": gpu.threads_per_multiprocessor,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "thread_dim_limit_x": 1024,
        "thread_dim_limit_y": 1024,
        "thread_dim_limit_z": 64,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "driver_version": '"13.0.0"',
        "runtime_version": '"13.0.0"',
        "compile_time_toolkit_version": '"13.0.0"',
        "dnn_version": '"9.30.0"',
    }
    device_info = " ".join(f"{name}: {value}" for name, value in fields.items())
    config = (
        f'gpu_device_info {{ {device_info} }} platform_name: "CUDA" '
        f'device_description_str: "{gpu.name}" '
        "dnn_version_info { major: 9 minor: 30 } runtime_version { major: 13 }"
    )
    jax.devices()  # loads the CUDA plugin, which registers its compiler
    options = {"target_config": config, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc("gpu", "cuda", **options).devices


def compute_opaque_attention(query: Any, key: Any, value: Any, window: int) -> Any:
    """Replaces cuDNN's kernels, which need a driver to compile, with calls of the same shapes."""

    def call_kernel(direction: str, outputs: tuple, *operands: Any) -> tuple:
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs]
        return tuple(jax.ffi.ffi_call(f"attention_{direction}_{window}", shapes)(*operands))

    def run_forward(*operands: Any) -> tuple:
        (output,) = call_kernel("forward", operands[:1], *operands)
        return output, (*operands, output)

    def run_backward(residuals: tuple, d_output: Any) -> tuple:
        return call_kernel("backward", residuals[:3], *residuals, d_output)

    attend = jax.custom_vjp(lambda *operands: run_forward(*operands)[0])
    attend.defvjp(run_forward, run_backward)
    return attend(query, key, value)


@contextlib.contextmanager
def simulate_gpu(gpu: GpuSpec, count: int = 1) -> Iterator[None]:
    """Makes the package plan and trace as on `count` of `gpu`. First-use checks are skipped."""
    from keras_nanochat.backends import common
    from keras_nanochat.backends.jax import attention, devices
    from keras_nanochat.model.extensions import low_precision

    dtypes = common.get_gpu_dtypes("{}.{}".format(*gpu.capability))
    info = common.DeviceInfo("gpu", gpu.name, count, int(POOL_FRACTION * gpu.memory_bytes), *dtypes)
    with (
        mock.patch.object(devices, "get_device_info", lambda: info),
        mock.patch.object(attention, "_compute_cudnn_attention", compute_opaque_attention),
        mock.patch.object(low_precision, "verify_matmuls"),
        devices.override_platform("gpu"),
    ):
        yield


def compile_for_gpu(
    gpu: GpuSpec, jitted: Callable, *arguments: Any, options: dict | None = None
) -> jax.stages.Compiled:
    """Compiles a `jax.jit` function for one GPU, given trees of arrays or of their shapes."""
    sharding = jax.sharding.make_single_device_sharding(create_devices(gpu)[0])
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    return jitted.lower(*shapes).compile(options)
