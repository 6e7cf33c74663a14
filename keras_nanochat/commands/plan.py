"""The `plan` command: estimates of a run's memory, communication, disk use and duration."""

import math
import os
from typing import Any

import keras

from keras_nanochat.config.commands.diagnostics import PlanSettings
from keras_nanochat.data.discovery.climbmix import SHARD_FILE_BYTES, SHARD_TEXT_BYTES
from keras_nanochat.distribution import estimates
from keras_nanochat.distribution.estimates import AcceleratorSpec, parse_hardware
from keras_nanochat.distribution.mesh import check_layout

CHARACTERS_PER_TOKEN = 4.8  # upstream's figure for ClimbMix
# JAX's memory pool on a GPU. Only its newest releases can grow the pool past this default.
JAX_GPU_POOL_FRACTION = 0.75
POOL_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def compute_pool_bytes(accelerator: AcceleratorSpec) -> float:
    """Returns the memory that the active backend can allocate on `accelerator`."""
    if not accelerator.is_gpu or keras.backend.backend() != "jax":
        return accelerator.memory_bytes
    fractions = filter(None, map(os.environ.get, POOL_FRACTION_VARIABLES))
    return float(next(fractions, JAX_GPU_POOL_FRACTION)) * accelerator.memory_bytes


def plan(**flags: Any) -> dict[str, Any]:
    """Estimates a pretraining run's cost, without building the model or initializing a device.

    Args:
        **flags: The command's flags as keywords, such as `depth=24` and `hardware="v5e-8"`.

    Returns:
        A dictionary of estimates, including `fits`, `bytes_per_device`, `peak_disk_bytes` and
        `hours`.

    Example:
    ```python
    estimate = kn.plan(depth=12, hardware="v5e-1")
    print(estimate["fits"], estimate["hours"])
    ```
    """
    settings = PlanSettings(**flags)
    accelerator, device_count = parse_hardware(settings.hardware)
    check_layout(settings.layout, settings.model_parallel, device_count)
    if not 0 < settings.mfu <= 1:
        raise ValueError(f"mfu={settings.mfu} must be above 0 and at most 1, as in 0.4 for 40%.")
    architecture, length = settings.build_architecture(), settings.max_seq_len
    replica_count = device_count // settings.model_parallel
    is_sharded = settings.layout != "data"
    mesh = estimates.MeshShape(
        replica_count, settings.model_parallel, is_sharded, accelerator.is_gpu
    )
    batch_tokens = settings.compute_batch_tokens(architecture)
    total_steps = settings.compute_total_steps(architecture)
    replica_batch_size = math.ceil(batch_tokens // length / replica_count)
    dtype = settings.dtype or "bfloat16"
    candidates = estimates.list_execution_plans(
        dtype, replica_batch_size, length, settings.device_batch_size, settings.recompute
    )
    pool_bytes = compute_pool_bytes(accelerator)
    preset_bytes = 4 * architecture.parameters
    lookahead_bytes = preset_bytes if settings.lookahead else 0  # one more slot for each weight
    reserved_bytes = lookahead_bytes / device_count / estimates.USABLE_MEMORY_FRACTION
    execution, fits = estimates.select_execution_plan(
        architecture, mesh, candidates, length, pool_bytes - reserved_bytes, batch_tokens
    )
    step_bytes = estimates.estimate_device_bytes(architecture, mesh, execution, length)
    sent_bytes = estimates.estimate_communication_bytes(architecture, mesh, execution, batch_tokens)
    optimizer_bytes = estimates.estimate_optimizer_bytes(architecture) + lookahead_bytes
    checkpoint_bytes = preset_bytes + optimizer_bytes
    character_count = batch_tokens * total_steps * CHARACTERS_PER_TOKEN  # `keep` drops no text.
    shard_count = math.ceil(character_count / SHARD_TEXT_BYTES)
    flops = architecture.flops_per_token * batch_tokens * total_steps
    return {
        "parameters": architecture.parameters,
        "steps": total_steps,
        "total_batch_size": batch_tokens,
        "fits": fits,
        "bytes_per_device": step_bytes + lookahead_bytes // device_count,
        "device_memory_bytes": round(accelerator.memory_bytes),
        "usable_memory_bytes": round(estimates.USABLE_MEMORY_FRACTION * pool_bytes),
        "device_batch_size": execution.micro_batch_size,
        "recompute": execution.recompute,
        "bytes_sent_per_device_per_update": sent_bytes,
        "shards": shard_count,
        "peak_disk_bytes": {
            "data": (shard_count + 1) * SHARD_FILE_BYTES,
            # A checkpoint is deleted only once the next is complete.
            "out": 2 * checkpoint_bytes,
            "out_with_scratch": checkpoint_bytes,
            "scratch": 2 * checkpoint_bytes,
            "final_preset": preset_bytes,
        },
        "assumed_mfu": settings.mfu,
        "hours": round(flops / (settings.mfu * accelerator.peak_flops * device_count) / 3600, 2),
        "note": "Memory, communication, shards, disk and hours are estimates, not measurements.",
    }
