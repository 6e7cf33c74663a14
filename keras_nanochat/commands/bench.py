"""The `bench` command: training throughput on this machine's devices."""

import dataclasses
import gc
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_nanochat import backends
from keras_nanochat.callbacks.metrics import PROFILED_STEPS, MetricsCallback, ProfilerCallback
from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.config.commands.diagnostics import BenchSettings
from keras_nanochat.distribution import estimates
from keras_nanochat.distribution.estimates import compute_mfu
from keras_nanochat.distribution.mesh import use_mesh
from keras_nanochat.model.backbone import NanochatBackbone
from keras_nanochat.utils.imports import get_versions
from keras_nanochat.utils.integers import round_up
from keras_nanochat.utils.logging import logger

WARMUP_STEPS = 2  # not timed, because they compile
CPU_FLAGS = {"depth": 4, "max_seq_len": 512, "total_batch_size": 8192}  # d12 would take hours


def bench(**flags: Any) -> dict[str, Any]:
    """Measures training throughput and MFU on random tokens, as the `bench` command does.

    Args:
        **flags: The command's flags as keywords, such as `depth=24` or `tune=True`.

    Returns:
        A dictionary with `tokens_per_second`, the execution settings that were used, and `mfu`
        if the device's peak FLOP/s is known.

    Example:
    ```python
    sizes = {"depth": 1, "max_seq_len": 32, "total_batch_size": 256, "vocab_size": 300}
    report = kn.bench(**sizes, num_iterations=2, eager=True)
    print(report["tokens_per_second"])
    ```
    """
    device = backends.devices.get_device_info()
    if flags.get("depth") is None:
        defaults = CPU_FLAGS if device.platform == "cpu" else {"depth": 12}
        flags = {**defaults, **{name: x for name, x in flags.items() if x is not None}}
    settings = BenchSettings(**flags)
    report = _tune_settings(settings) if settings.tune else _measure_throughput(settings)
    if settings.profile:  # Profiling slows the steps, so the profiled run is not the timed one.
        profiled = dataclasses.replace(settings, **report.get("best_settings", {}))
        profiled = dataclasses.replace(profiled, num_iterations=PROFILED_STEPS)
        _measure_throughput(profiled, [ProfilerCallback(Path("profile"), WARMUP_STEPS)])
    return report


def _tune_settings(settings: BenchSettings) -> dict[str, Any]:
    """Varies one flag at a time and keeps its fastest value. Flags that were set stay fixed."""
    best_report, best_flags = _measure_throughput(settings), dict[str, Any]()
    trials: dict[str, int | str] = {"defaults": best_report["tokens_per_second"]}
    device_count = backends.devices.get_device_info().device_count
    replica_count = max(1, device_count // settings.model_parallel)
    batch_size = -(-best_report["total_batch_size"] // settings.max_seq_len // replica_count)
    default_size = best_report["device_batch_size"]
    limits = (int(default_size * factor) for factor in (0.25, 0.5, 2, 4))
    micro_batch_sizes = {estimates.list_divisors(batch_size, limit)[0] for limit in limits}
    candidates: dict[str, list] = {
        "layout": ["data"] if replica_count > 1 else [],
        "device_batch_size": sorted(micro_batch_sizes - {default_size}),
        "attention_block_size": [256, 512, 1024] if best_report["attention"] == "Splash" else [],
    }
    for name, values in candidates.items():
        for value in values if getattr(settings, name) is None else []:
            flags = best_flags | {name: value}
            logger.info(f"Timing {_format_flags(flags)}.")
            gc.collect()  # frees the previous trial's weights
            try:
                report = _measure_throughput(dataclasses.replace(settings, **flags))
            except MemoryError:
                report = {}
            expected_size = flags.get("device_batch_size", report.get("device_batch_size"))
            if not report or report["device_batch_size"] != expected_size:
                trials[_format_flags(flags)] = "exceeds device memory"
                continue
            trials[_format_flags(flags)] = report["tokens_per_second"]
            if report["tokens_per_second"] > best_report["tokens_per_second"]:
                best_report, best_flags = report, flags
    best = {"best_settings": best_flags, "best_flags": _format_flags(best_flags) or "the defaults"}
    return best_report | {"trials": trials} | best


def _format_flags(flags: dict[str, Any]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in flags.items())


def _measure_throughput(
    settings: BenchSettings, callbacks: Sequence[keras.callbacks.Callback] = ()
) -> dict[str, Any]:
    device = backends.devices.get_device_info()
    architecture, length = settings.build_architecture(), settings.max_seq_len
    batch_size = settings.compute_batch_tokens(architecture) // length
    rng = np.random.default_rng(0)
    ids = rng.integers(0, architecture.vocabulary_size, (batch_size, length + 1))
    throughputs: list[float] = []
    recorder = MetricsCallback(lambda record: throughputs.append(record["tokens_per_second"]))
    with use_mesh(settings.layout, settings.model_parallel):
        backbone = NanochatBackbone(**dataclasses.asdict(architecture))
        lm = NanochatCausalLM(backbone, None, settings.build_recipe())
        lm.compile(**settings.get_compile_arguments())
        total_steps = WARMUP_STEPS + settings.num_iterations
        lm.fit([ids], steps_per_epoch=total_steps, callbacks=[recorder, *callbacks], verbose=None)
        device_count = backends.sharding.get_device_count()
        replica_count = backends.sharding.get_replica_count()
        plan = lm.get_execution_plan((round_up(batch_size, replica_count), length))
    rates = throughputs[WARMUP_STEPS:]
    median_rate = statistics.median(rates)
    kernel = backends.attention.select_attention_kernel(
        plan.dtype, architecture.head_dim, architecture.use_document_mask
    )
    return {
        "devices": f"{device_count} x {device.name}",
        "backend": keras.backend.backend(),
        "model": f"d{settings.depth}, context {length}, pattern {architecture.window_pattern}",
        "mesh": f"{settings.layout or 'fsdp'}, {replica_count} x {device_count // replica_count}",
        "precision": plan.dtype,
        "matmul_dtype": plan.matmul_dtype or plan.dtype,
        "attention": kernel.name,
        "total_batch_size": batch_size * length,
        "device_batch_size": plan.micro_batch_size,
        "recompute": plan.recompute,
        "tokens_per_second": round(median_rate),
        "range": f"{min(rates):,.0f} to {max(rates):,.0f} over {len(rates)} steps",
        **compute_mfu(median_rate * architecture.flops_per_token, device.name, device_count),
        "versions": get_versions(),
    }
