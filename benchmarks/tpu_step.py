"""Counts the collectives and the bytes of d24's training step, traced for 8 TPU chips on a CPU.

    python benchmarks/tpu_step.py

Figures are for each device and training step. Loops are multiplied out. The bytes written outside
matmuls and attention are those before XLA's fusion, so they are an upper bound.
"""

import collections
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.extend

COLLECTIVES = {"all_gather", "all_to_all", "psum", "reduce_scatter"}
UNCOUNTED = {"dot_general", "pallas_call", "reshape", "squeeze", "broadcast_in_dim", "iota"}
DEVICE_COUNT, BATCH_SIZE = 8, 512


def iterate_equations(jaxpr: jax.extend.core.Jaxpr, repeat_count: int = 1) -> Iterator[tuple]:
    """Yields each innermost equation, and how many times a step runs it."""
    for equation in jaxpr.eqns:
        children = list(jax.extend.core.jaxprs_in_params(equation.params))
        name = equation.primitive.name
        if not children or name == "pallas_call" or name.startswith("scatter"):
            yield equation, repeat_count
            continue
        trip_count = equation.params["length"] if name == "scan" else 1
        for child in children:
            yield from iterate_equations(child, repeat_count * trip_count)


def count_step(jaxpr: jax.extend.core.Jaxpr) -> dict[str, float]:
    """Counts within gradient accumulation's `shard_map`, whose shapes are those of one device."""
    first_shard_map = next(x for x in jaxpr.eqns if x.primitive.name == "shard_map")
    counts: dict[str, float] = collections.Counter()
    for equation, repeat_count in iterate_equations(first_shard_map.params["jaxpr"]):
        name = equation.primitive.name
        arrays = equation.invars[2:] if name.startswith("scatter") else equation.outvars
        gigabytes = repeat_count * sum(x.aval.size * x.aval.dtype.itemsize for x in arrays) / 1e9
        if name in COLLECTIVES:
            location = "in the micro-batch loop" if repeat_count > 1 else "outside the loop"
            counts[f"collectives {location}"] += repeat_count
            counts[f"GB that collectives return {location}"] += gigabytes
        elif name not in UNCOUNTED:
            counts["GB written outside matmuls"] += gigabytes
        if name in ("gather", "scatter-add", "sort"):
            counts[f"{name} operations"] += repeat_count
    return {name: round(value, 1) for name, value in sorted(counts.items())}


def main() -> None:
    jax.config.update("jax_num_cpu_devices", DEVICE_COUNT)
    os.environ["KERAS_BACKEND"] = "jax"
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from abstract import build_abstract_step

    import keras_nanochat as kn
    from keras_nanochat.backends.jax import devices, train_step
    from keras_nanochat.distribution.estimates import ACCELERATORS

    kn.distribute()
    architecture, cpu_info = kn.Architecture.from_depth(24), devices.get_device_info()
    for name in ("v5e", "v6e"):
        info = cpu_info._replace(platform="tpu", memory_bytes=ACCELERATORS[name].memory_bytes)
        devices.get_device_info = lambda info=info: info
        lm, state, data = build_abstract_step(architecture, BATCH_SIZE)
        lm.planner.plan_run(token_count=0, is_masked=False)
        with devices.override_platform("tpu"):
            jaxpr = train_step.jit_train_step(lm, state).trace(state, data).jaxpr
        plan = lm.get_execution_plan((BATCH_SIZE, architecture.max_sequence_length))
        print(name, plan, json.dumps(count_step(jaxpr.jaxpr), indent=2))


if __name__ == "__main__":
    main()
