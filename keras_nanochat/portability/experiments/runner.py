"""Runs experiments, with one subprocess per runtime."""

import concurrent.futures
import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from keras_nanochat.portability.experiments import registry, verdicts
from keras_nanochat.portability.experiments.registry import Experiment

WORKER_PATH = Path(__file__).with_name("worker.py")
TIMEOUT_SECONDS = 900
# Environment variables that would change what the experiments observe.
CLEARED_VARIABLES = (
    "TORCH_COMPILE_DISABLE",
    "TORCHDYNAMO_DISABLE",
    "JAX_DISABLE_JIT",
    "JAX_ENABLE_X64",
)
INSTALL_HINTS = {
    "torch": "Reinstall this package's `torch` extra.",
    "jax": "`keras-nanochat doctor` checks JAX's setup.",
    "torch_xla": "--torch-xla takes a Python interpreter with NumPy, and with torch and "
    "torch_xla of the same release.",
}


def lab(name: str | None = None, torch_xla: str | os.PathLike | None = None) -> dict[str, Any]:
    """Runs the portability experiments on torch, JAX and optionally PyTorch/XLA.

    Each runtime runs in a subprocess and is compared with eager torch on the CPU. Requires the
    `torch` extra.

    Args:
        name: The name of one experiment. Defaults to all experiments.
        torch_xla: The path of a Python interpreter with PyTorch/XLA, to add it as a runtime.

    Returns:
        A dict. `"runtimes"` maps each runtime to its package versions and platform.
        `"experiments"` lists each experiment's description, verdict and per-runtime results.

    Example:
    ```python
    (experiment,) = kn.portability.lab("in_place_update")["experiments"]
    print(experiment["runtimes"]["jax"]["verdict"])  # breaks
    print(experiment["portable"])
    ```
    """
    experiments = [registry.find_experiment(name)] if name else registry.load_experiments().values()
    if not importlib.util.find_spec("torch"):
        raise ImportError("The lab requires torch. Install this package's `torch` extra.")
    xla_python = torch_xla and shutil.which(os.path.expanduser(torch_xla))
    if torch_xla and not xla_python:
        hint = INSTALL_HINTS["torch_xla"]
        raise ValueError(f"torch_xla={os.fspath(torch_xla)!r} is not an executable. {hint}")
    runs = {}
    if xla_python:  # Not concurrent with JAX: only one process at a time can open a TPU.
        runs["torch_xla"] = _run_experiments("torch_xla", os.path.abspath(xla_python), experiments)
    with concurrent.futures.ThreadPoolExecutor() as executor:
        futures = {
            runtime: executor.submit(_run_experiments, runtime, sys.executable, experiments)
            for runtime in ("torch", "jax")
        }
        runs = {runtime: future.result() for runtime, future in futures.items()} | runs
    results = []
    for experiment in experiments:
        observed = {runtime: records[experiment.name] for runtime, (_, records) in runs.items()}
        result = {"name": experiment.name, "group": registry.GROUPS[experiment.group]}
        result |= experiment.notes | {"code": experiment.code}
        results.append(result | verdicts.compute_verdicts(experiment, observed))
    descriptions = {runtime: description for runtime, (description, _) in runs.items()}
    return {"runtimes": descriptions, "experiments": results}


def _run_experiments(
    runtime: str, python: str, experiments: Iterable[Experiment]
) -> tuple[dict, dict[str, dict]]:
    """Returns the runtime's description and each experiment's record, by name."""
    batches: list[list[str]] = [[]]  # One subprocess each. The first is shared.
    for experiment in experiments:
        if experiment.needs_own_process and runtime == "torch_xla":
            batches.append([experiment.name])
        else:
            batches[0].append(experiment.name)
    observed: dict[str, dict] = {}
    for names in batches:
        while remaining_names := [name for name in names if name not in observed]:
            description, records, last_error_line = _run_worker(runtime, python, remaining_names)
            observed |= zip(remaining_names, records, strict=False)
            if len(records) < len(remaining_names):  # An experiment crashed the subprocess.
                error = f"the process ended: {last_error_line}"
                observed[remaining_names[len(records)]] = {"error": error, "crashed": True}
    return description, observed


def _run_worker(runtime: str, python: str, names: list[str]) -> tuple[dict, list[dict], str]:
    """Returns the runtime's description, the completed records and the last line of stderr."""
    environment = {key: value for key, value in os.environ.items() if key not in CLEARED_VARIABLES}
    with tempfile.TemporaryDirectory() as directory:
        results_path = Path(directory, "results.jsonl")
        results_path.touch()
        last_error_line = f"no answer in {TIMEOUT_SECONDS} seconds"
        with contextlib.suppress(subprocess.TimeoutExpired):
            process = subprocess.run(
                [python, WORKER_PATH, runtime, results_path, *names],
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=TIMEOUT_SECONDS,
            )
            stderr = process.stderr.strip() or f"status {process.returncode}"
            last_error_line = stderr.splitlines()[-1]
        lines = [json.loads(line) for line in results_path.read_text().splitlines()]
    if not lines:
        hint = INSTALL_HINTS[runtime]
        raise OSError(f"{python} could not start {runtime} ({last_error_line}). {hint}")
    return lines[0], lines[1:], last_error_line
