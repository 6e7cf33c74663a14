"""Runs experiments, with one subprocess per runtime, and reports their verdicts."""

import concurrent.futures
import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from keras_nanochat.portability.experiments import registry
from keras_nanochat.portability.experiments.registry import Experiment
from keras_nanochat.portability.experiments.runtimes import COUNTED_STEPS
from keras_nanochat.portability.workers import check_installed

# PyTorch/XLA's interpreter may lack keras-hub and cloudpickle, which the package's `__init__` and
# `utils.processes` need. So this script imports the experiments under an empty parent package.
WORKER_SCRIPT = f"""import sys, types
sys.modules.update(keras_nanochat=types.ModuleType("keras_nanochat"), tensorflow=None)
sys.modules["keras_nanochat"].__path__ = [{str(Path(__file__).parents[2])!r}]
from keras_nanochat.portability.experiments.runtimes import run_worker
run_worker(*sys.argv[1:])"""
TIMEOUT_SECONDS = 900
# Environment variables that would change what the experiments observe.
CLEARED_VARIABLES = (
    "TORCH_COMPILE_DISABLE",
    "TORCHDYNAMO_DISABLE",
    "JAX_DISABLE_JIT",
    "JAX_ENABLE_X64",
)
SEVERITY = ("carries over", "slows down", "differs silently", "breaks")
CARRIES_OVER, SLOWS_DOWN, DIFFERS, BREAKS = SEVERITY
# Verdicts without a severity: no reference to compare with, an expected error, and a skip.
RUNS, REFUSES, NOT_RUN = "runs", "refuses", "not run"
# The verdicts that confirm each group's claim.
CLAIMS = {
    "claimed_portable": (CARRIES_OVER,),
    "claimed_unsupported": (BREAKS,),
    "claimed_caveats": (SLOWS_DOWN, DIFFERS, BREAKS),
}
MAX_VALUES_SHOWN = 6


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
    check_installed("torch")
    xla_python = torch_xla and shutil.which(os.path.expanduser(torch_xla))
    if torch_xla and not xla_python:
        raise ValueError(f"torch_xla={os.fspath(torch_xla)!r} is not an executable Python.")
    runs = {}
    if xla_python:  # Not concurrent with JAX: only one process at a time can open a TPU.
        runs["torch_xla"] = _run_experiments("torch_xla", os.path.abspath(xla_python), experiments)
    with concurrent.futures.ThreadPoolExecutor() as executor:
        torch_run = executor.submit(_run_experiments, "torch", sys.executable, experiments)
        jax_run = _run_experiments("jax", sys.executable, experiments)
        runs = {"torch": torch_run.result(), "jax": jax_run} | runs
    results = []
    for experiment in experiments:
        observed = {runtime: records[experiment.name] for runtime, (_, records) in runs.items()}
        result = {"name": experiment.name, "group": registry.GROUPS[experiment.group]}
        result |= experiment.notes | {"code": experiment.code}
        results.append(result | compute_verdicts(experiment, observed))
    descriptions = {runtime: description for runtime, (description, _) in runs.items()}
    return {"runtimes": descriptions, "experiments": results}


def _run_experiments(
    runtime: str, python: str, experiments: Collection[Experiment]
) -> tuple[dict, dict[str, dict]]:
    """Returns the runtime's description and each experiment's record, by name."""
    observed: dict[str, dict] = {}
    while remaining := [x for x in experiments if x.name not in observed]:
        names = [x.name for x in remaining if not (x.needs_own_process and runtime == "torch_xla")]
        names = names or [remaining[0].name]  # Those that can share a process run first.
        description, records, last_error_line = _run_worker(runtime, python, names)
        observed |= zip(names, records, strict=False)
        if len(records) < len(names):  # An experiment crashed the subprocess.
            error = f"the process ended: {last_error_line}"
            observed[names[len(records)]] = {"error": error, "crashed": True}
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
                [python, "-Pc", WORKER_SCRIPT, runtime, results_path, *names],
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
        raise OSError(f"{python} could not start {runtime}: {last_error_line}")
    return lines[0], lines[1:], last_error_line


def compute_verdicts(experiment: Experiment, observed: dict[str, dict]) -> dict[str, Any]:
    """Returns the most severe verdict, and each runtime's result and whether the claim holds."""
    reference = observed["torch"]
    if experiment.expected is not None:
        reference = {"value": experiment.expected}
    results = {
        name: _compute_runtime_result(experiment, observation, reference, name != "torch")
        for name, observation in observed.items()
    }
    verdicts = {name: result["verdict"] for name, result in results.items()}
    # Claims are about XLA. torch's verdict is used only if no XLA runtime ran the code.
    tested = {name: verdict for name, verdict in verdicts.items() if verdict in SEVERITY}
    on_xla = {name: verdict for name, verdict in tested.items() if name != "torch"}
    claim = CLAIMS.get(experiment.group, ()) if experiment.tests_claim else ()
    return {
        "verdict": max(tested.values(), key=SEVERITY.index, default=NOT_RUN),
        "claim_holds": {name: v in claim for name, v in (on_xla or tested).items() if claim},
        "runtimes": results,
    }


def _compute_runtime_result(
    experiment: Experiment, observation: dict, reference: dict, on_xla: bool
) -> dict[str, Any]:
    result = {key: observation[key] for key in ("compilations", "host_reads") if key in observation}
    result["emulated"] = observation.get("emulated", False)
    if "not_run" in observation:
        return result | {"verdict": NOT_RUN, "observed": observation["not_run"]}
    if "error" in observation:
        is_expected_error = experiment.expects_error and not observation.get("crashed")
        verdict = REFUSES if is_expected_error else BREAKS
        return result | {"verdict": verdict, "observed": observation["error"]}
    formatted_value, verdict = _format_value(observation["value"]), RUNS
    result["value"] = formatted_value
    if observation is not reference and "value" in reference:
        error = _compute_relative_difference(observation["value"], reference["value"])
        verdict = CARRIES_OVER if error <= experiment.tolerance else DIFFERS
        if 0 < error < np.inf:
            formatted_value += f", off by {error:.1e} of the largest value"
    elif experiment.expects_error and "error" in reference:
        verdict = DIFFERS
    if "compilations" in observation:
        compilations, host_reads = observation["compilations"], observation["host_reads"]
        counts = f"{compilations} compilations and {host_reads} host reads"
        formatted_value = f"{counts} in {COUNTED_STEPS} warm steps; {formatted_value}"
        # Eager torch runs on the CPU, so its host reads do not block.
        if verdict != DIFFERS and (compilations or (host_reads and on_xla)):
            verdict = SLOWS_DOWN
    return result | {"verdict": verdict, "observed": formatted_value}


def _is_numeric(value: object) -> bool:
    return np.asarray(value).dtype.kind in "fiu"


def _compute_relative_difference(value: object, reference: object) -> float:
    """Returns `max|value - reference| / max|reference|`, or infinity if they are incomparable."""
    if value == reference:
        return 0.0
    if not (_is_numeric(value) and _is_numeric(reference)):
        return np.inf
    actual, expected = (np.asarray(x, "float64").squeeze() for x in (value, reference))
    if actual.shape != expected.shape or not expected.any():
        return np.inf
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    return float(error) if np.isfinite(error) else np.inf


def _format_value(value: object) -> str:
    if not _is_numeric(value):
        return value if isinstance(value, str) else json.dumps(value)
    numbers = np.asarray(value).ravel().tolist()
    if len(numbers) > MAX_VALUES_SHOWN:
        return f"{len(numbers):,} numbers"
    return " ".join(f"{x:.5g}" if isinstance(x, float) else str(x) for x in numbers)


LABELS = {"torch": "torch", "jax": "JAX", "torch_xla": "PyTorch/XLA"}
BEGIN_MARKER, END_MARKER = "<!-- lab: begin -->", "<!-- lab: end -->"
LINE_WIDTH = 100


def format_overview(report: dict[str, Any]) -> str:
    """Returns each experiment's verdict, with one line per runtime."""
    lines = _format_versions(report)
    for group, experiments in itertools.groupby(report["experiments"], lambda e: e["group"]):
        lines += ["", group.upper()]
        for experiment in experiments:
            lines += ["", f"{experiment['name']}: {_format_conclusion(experiment)}"]
            lines += [line[:LINE_WIDTH] for line in _format_results(experiment)]
    return "\n".join([*lines, "", "`keras-nanochat lab NAME` shows the code, cause and fix."])


def format_detail(report: dict[str, Any]) -> str:
    """Returns the code, results and notes of the report's only experiment."""
    (experiment,) = report["experiments"]
    notes = {
        "Verdict": _format_conclusion(experiment),
        "Cause": experiment["cause"],
        "Portable": experiment["portable"],
        "Here": f"keras_nanochat/{experiment['here']}",
    }
    lines = [f"{experiment['name']}: {experiment['title']} ({experiment['group']})", ""]
    lines += [textwrap.indent(experiment["code"], "    "), "", *_format_results(experiment), ""]
    for name, text in notes.items():
        note = f"{name + ':':<10}{text}"
        lines.append(textwrap.fill(note, LINE_WIDTH, subsequent_indent=" " * 10))
    return "\n".join([*lines, "", *_format_versions(report)])


def split_at_table(page: str | os.PathLike) -> tuple[str, str]:
    """Returns the text of `page` before and after the table. `page` need not exist yet."""
    if not (directory := Path(page).parent).is_dir():
        raise FileNotFoundError(f"The directory {directory} does not exist. Create it first.")
    if not Path(page).exists():
        return "", "\n"
    before, _, rest = Path(page).read_text("utf-8").partition(BEGIN_MARKER)
    _, end_marker, after = rest.partition(END_MARKER)
    if not end_marker:
        raise ValueError(f"{page} has no table markers. Add {BEGIN_MARKER} and {END_MARKER}.")
    return before, after


def write_table(report: dict[str, Any], page: str | os.PathLike) -> None:
    """Writes the versions, and a table of all verdicts, between the two markers in `page`."""
    header = ["Experiment", *(LABELS[name] for name in report["runtimes"])]
    rows = [header, ["---"] * len(header)]
    for group, experiments in itertools.groupby(report["experiments"], lambda e: e["group"]):
        rows.append([f"**{group}**"])
        for entry in experiments:
            rows.append([f"`{entry['name']}`", *map(_format_verdict, entry["runtimes"].values())])
    versions = [f"- {line}" for line in _format_versions(report)]
    lines = [BEGIN_MARKER, *versions, "", *(f"| {' | '.join(row)} |" for row in rows), END_MARKER]
    before, after = split_at_table(page)
    Path(page).write_text(before + "\n".join(lines) + after, "utf-8")


def _format_verdict(result: dict[str, Any]) -> str:
    return f"{result['verdict']} (emulated)" if result["emulated"] else result["verdict"]


def _format_conclusion(experiment: dict[str, Any]) -> str:
    outcomes = []
    for holds, phrase in ((True, "holds"), (False, "is wrong")):
        if names := [LABELS[n] for n, h in experiment["claim_holds"].items() if h == holds]:
            outcomes.append(f"{phrase} on {' and '.join(names)}")
    emulated = any(result["emulated"] for result in experiment["runtimes"].values())
    verdict = _format_verdict(experiment | {"emulated": emulated})
    return f"{verdict}; the claim {', and '.join(outcomes)}" if outcomes else verdict


def _format_results(experiment: dict[str, Any]) -> list[str]:
    return [
        f"  {LABELS[name]:<12} {_format_verdict(result):<17}  {result['observed']}"
        for name, result in experiment["runtimes"].items()
    ]


def _format_versions(report: dict[str, Any]) -> list[str]:
    return [
        f"{LABELS[name]} on the {runtime['platform'].upper()}: "
        + ", ".join(f"{package} {version}" for package, version in runtime["versions"].items())
        for name, runtime in report["runtimes"].items()
    ]
