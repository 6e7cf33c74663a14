"""Measuring the machine for a speedrun: its training speed, from which the plan follows."""

import dataclasses
import gc
import time
from typing import Any

from keras_nanochat import backends
from keras_nanochat.commands import bench
from keras_nanochat.commands.speedrun.plan import (
    DataSizes,
    SpeedrunPlan,
    Throughput,
    build_feasible_plan,
    build_plan,
)
from keras_nanochat.config.commands.pretrain import ModelSettings
from keras_nanochat.config.commands.run import StepSettings, select_fields
from keras_nanochat.config.commands.speedrun import SpeedrunSettings
from keras_nanochat.distribution.estimates import get_peak_flops
from keras_nanochat.distribution.launcher import launch_per_device
from keras_nanochat.distribution.mesh import use_mesh
from keras_nanochat.utils.logging import logger

# These guesses only select the first model to time.
GUESSED_MFU, GUESSED_CPU_FLOPS, GUESSED_ACCELERATOR_FLOPS = 0.2, 5e10, 1e13
TIMED_STEPS, MAX_MEASUREMENTS, MEASUREMENT_FRACTION = 5, 3, 0.08
MIN_BUDGET_TO_COMPILE = 1800  # torch.compile takes minutes, in each stage.
MAX_FLOAT32_DEPTH = 3  # Such narrow models spend more on casts than 16-bit matmuls save.


def get_step_flags(settings: SpeedrunSettings, plan: SpeedrunPlan) -> dict[str, Any]:
    """Returns the execution flags of every stage. torch compiles only where that pays off."""
    device = backends.devices.get_device_info()
    can_compile = device.can_compile or device.platform == "cpu"
    is_eager = settings.budget_seconds < MIN_BUDGET_TO_COMPILE or not can_compile
    names = (field.name for field in dataclasses.fields(StepSettings))
    flags = select_fields(settings, *names, "num_devices") | {"eager": settings.eager or is_eager}
    if plan.recipe == "fast" and plan.depth <= MAX_FLOAT32_DEPTH:
        flags["dtype"] = settings.dtype or "float32"
    return flags


@launch_per_device
def measure_throughput(*, num_devices: int | None, **flags: Any) -> Throughput:
    """Times a few training steps of the model that `flags` describe, on random tokens."""
    start_time = time.perf_counter()
    mesh_options = flags.pop("layout"), flags.pop("model_parallel")
    with use_mesh(*mesh_options, num_devices=num_devices):
        report = bench.bench(**flags, num_iterations=TIMED_STEPS)
        device_count = backends.sharding.get_device_count()
    step_seconds = flags["total_batch_size"] / report["tokens_per_second"]
    training_seconds = (bench.WARMUP_STEPS + TIMED_STEPS) * step_seconds
    startup_seconds = max(0.0, time.perf_counter() - start_time - training_seconds)
    gc.collect()  # frees the model's device memory
    architecture = ModelSettings(**flags).build_architecture()
    flops = report["tokens_per_second"] * architecture.flops_per_token
    if device_count == 1:  # Without a mesh, `bench` has used every device.
        flops /= backends.devices.get_device_info().device_count
    return Throughput(flops, startup_seconds, device_count, flags["depth"])


def measure_and_plan(
    settings: SpeedrunSettings, sizes: DataSizes, start_time: float
) -> SpeedrunPlan:
    """Alternates between planning and timing the planned model, until the depth is stable."""
    device = backends.devices.get_device_info()
    device_count = settings.num_devices or device.device_count
    flops = GUESSED_CPU_FLOPS
    if device.platform != "cpu":
        peak_flops = get_peak_flops(device.name)
        flops = device_count * (
            GUESSED_MFU * peak_flops if peak_flops else GUESSED_ACCELERATOR_FLOPS
        )
    speed, timed_depths = Throughput(flops, 0.0, device_count), set[int]()
    while len(timed_depths) < MAX_MEASUREMENTS:
        spent_seconds = time.monotonic() - start_time
        plan = build_plan(settings, sizes, speed, spent_seconds)
        exceeds_time = (
            spent_seconds + speed.startup_seconds > MEASUREMENT_FRACTION * settings.budget_seconds
        )
        if plan.depth in timed_depths or (timed_depths and exceeds_time):
            break
        logger.info(f"Measuring the training speed at depth {plan.depth}.")
        speed = measure_throughput(**get_step_flags(settings, plan), **plan.get_model_flags())
        timed_depths.add(plan.depth)
    return build_feasible_plan(settings, sizes, speed, time.monotonic() - start_time)
