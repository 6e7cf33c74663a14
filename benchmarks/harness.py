"""Types and timing functions for the workloads.

A workload is a module with `CASES`, `VARIANTS` and `run_workload(job)`. That function runs in a
separate process for each case and variant, and returns lists of measurements by metric name.
"""

import dataclasses
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

type Measurements = dict[str, list[float]]
UPSTREAM_VARIANTS = ("upstream-bfloat16", "upstream-float32")
COMMAND = (sys.executable, "-m", "keras_nanochat")


@dataclasses.dataclass
class Job:
    """One case, for one variant."""

    case: Any
    runtime: str  # "upstream", "jax" or "torch"
    variant: str  # a dtype, a packing, "command", or empty
    data_directory: Path
    output_directory: Path  # empty, and private to this job
    models_directory: Path  # shared by all jobs


def measure_seconds(function: Callable[[], object], repeats: int, untimed: int = 1) -> list[float]:
    """Returns the durations of `repeats` calls, after `untimed` warmup calls."""
    durations = []
    for _ in range(untimed + repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return durations[untimed:]


def get_peak_gigabytes() -> float:
    """Returns this process's peak resident memory."""
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 1e9


def initialize_upstream_model(
    depth: int, head_dim: int = 128, aspect_ratio: int = 64, **config: Any
) -> Any:
    """Returns upstream's untrained `GPT`, on a GPU if there is one."""
    import torch
    from nanochat.gpt import GPT, GPTConfig

    head_count = -(-depth * aspect_ratio // head_dim)
    config |= {"n_head": head_count, "n_kv_head": head_count, "n_embd": head_count * head_dim}
    model = GPT(GPTConfig(n_layer=depth, **config)).to(
        "cuda" if torch.cuda.is_available() else "cpu"
    )
    model.init_weights()
    return model
