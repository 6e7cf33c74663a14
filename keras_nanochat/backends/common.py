"""Types and helpers that both backends share."""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import keras

type Tensor = Any  # a `jax.Array` or a `torch.Tensor`, which have no common type
type Quantized = tuple[Tensor, Tensor]  # 8-bit values, and the scale that multiplies them
type Variables = Sequence[keras.Variable]
type Function = Callable[..., Any]  # of trees of tensors
type CallRegion = Callable[..., Any]  # has the signature of `call_directly`
type CompilationCallback = Callable[[str, dict | None, dict], None]  # name, old and new shapes

AMD_BFLOAT16_TARGETS = r"gfx(90[8a]|9[45]\d|1[1-9]\d\d)"  # CDNA, and RDNA from its third version


class StepMemoryError(MemoryError):
    """A training step exceeds device memory. No variable has changed, so it can be retried."""


class DeviceInfo(NamedTuple):
    """The devices that the backend computes on."""

    platform: str  # "cpu", "gpu" or "tpu"
    name: str
    device_count: int
    memory_bytes: int | None  # for each device; None if it shares the host's memory
    has_bfloat16: bool
    matmul_dtypes: tuple[str, ...] = ()  # 8-bit types that it multiplies in hardware
    can_compile: bool = True  # False for a GPU on which torch has no Triton


class AttentionKernel(NamedTuple):
    """An attention kernel, and why it was selected."""

    name: str
    reason: str


def call_directly(key: Hashable, function: Function, *args: Any) -> Any:
    """Calls a region without compiling it. A compiler caches `function` under `key`."""
    return function(*args)


def cpu_has_bfloat16() -> bool:
    """Returns whether this CPU has bfloat16 matmuls. Emulating them is slower than float32."""
    from numpy._core._multiarray_umath import __cpu_features__ as features

    return bool(features.get("AVX512BF16"))


def get_gpu_dtypes(architecture: str) -> tuple[bool, tuple[str, ...]]:
    """Returns whether a GPU has bfloat16 matmuls, and the 8-bit types that it has matmuls for.

    `architecture` is NVIDIA's compute capability, such as "9.0", or AMD's target, such as "gfx942".
    """
    if not re.fullmatch(r"\d+\.\d+", architecture):
        return bool(re.match(AMD_BFLOAT16_TARGETS, architecture)), ()
    capability, minimum_capabilities = float(architecture), {"int8": 7.5, "float8": 8.9}
    return capability >= 8, tuple(k for k, x in minimum_capabilities.items() if capability >= x)


def split_query_blocks(length: int, window: int) -> list[tuple[slice, slice]]:
    """Splits a sequence into blocks of queries, each with the range of keys that it attends to."""
    block_size = max(128, min(length // 4, window // 2))
    return [
        (slice(start, stop), slice(max(0, start - window), stop))
        for start in range(0, length, block_size)
        for stop in [min(start + block_size, length)]
    ]
