"""The process that runs the user's model: eagerly, and then on the device."""

import importlib.util
import math
import pickle
import re
import textwrap
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from keras_nanochat.portability.comparison import errors
from keras_nanochat.portability.experiments import registry
from keras_nanochat.portability.functions import import_function
from keras_nanochat.portability.tracing import recompilation
from keras_nanochat.portability.tracing.divergence import ModuleRecorder
from keras_nanochat.portability.tracing.emulated_tracer import EmulatedTracer
from keras_nanochat.portability.tracing.locations import Location, Locator
from keras_nanochat.portability.tracing.passes import ContractError, PortRun
from keras_nanochat.portability.tracing.tracer import Issue, Tracer

NOISE_FACTOR = 4  # times the error that rounding the weights alone causes
MAX_MESSAGE_LENGTH = 200
DIVERGENCE_FIX = (
    "Look in this submodule for a matmul that needs float32, a sum in 16 bits, or an index that is "
    "out of range."
)


def _get_error(row: dict) -> float:
    return math.inf if row["error"] is None else row["error"]


def _compare_with_eager(
    run: PortRun, tracer: Tracer, expected: dict, recorder: ModuleRecorder, overrides: dict
) -> tuple[dict | None, list[Issue]]:
    """Returns the first submodule whose outputs or gradients differ, and its issue."""
    dtypes = {weight.dtype for weight in run.reference.parameters()}
    is_exact = not tracer.rounds_matmuls and dtypes.isdisjoint((torch.bfloat16, torch.float16))
    defaults = errors.FLOAT32_TOLERANCES if is_exact else errors.HALF_PRECISION_TOLERANCES
    actual = run.record_on_device(tracer)
    comparison = errors.compare_records(expected, actual, defaults._replace(**overrides))
    kinds = "outputs", "gradients"
    failures = [row | {"kind": kind} for kind in kinds for row in comparison[kind] if not row["ok"]]
    if failures and not is_exact:
        # Deep models amplify any rounding. That is no fault, so such values get more tolerance.
        baseline = errors.compare_records(expected, run.record_with_rounded_weights(), defaults)
        noise = {row["name"]: _get_error(row) for kind in kinds for row in baseline[kind]}
        failures = [
            row
            for row in failures
            if row["kind"] in overrides
            or _get_error(row) > NOISE_FACTOR * noise.get(row["name"], 0)
        ]
    if not failures:
        return None, []
    row = failures[0]
    module, location = recorder.sources[row["name"]]
    subject = f"the gradient of `{row['name']}`"
    if row["kind"] == "outputs":
        subject = f"the output of `{module}`" if module else "the model's output"
    amount = "in shape, or is NaN"
    if row["error"] is not None:
        amount = f"by {row['error']:.2g} of its norm, above the tolerance of {row['tolerance']:g}"
    problem = f"{subject} is the first to differ from eager torch, {amount}"
    experiment = "tpu_precision" if tracer.rounds_matmuls else "bfloat16_sum"
    divergence = {"module": module} | {key: row[key] for key in ("kind", "error", "tolerance")}
    return divergence, [Issue(location, "divergence", experiment, problem, DIVERGENCE_FIX)]


def _load_tracer_class() -> type[Tracer]:
    if not importlib.util.find_spec("torch_xla"):
        return EmulatedTracer
    import torch_xla

    from keras_nanochat.portability.tracing.xla_tracer import XlaTracer

    torch_xla.device()  # Autograd only serves the devices that exist at its first use.
    # torch_xla substitutes a GRU that cannot run on the CPU, where the eager passes run.
    torch.nn.GRU = getattr(torch.nn.GRU, "_orig", torch.nn.GRU)
    return XlaTracer


def _summarize_error(error: BaseException) -> str:
    message = textwrap.shorten(str(error).partition("\n")[0], MAX_MESSAGE_LENGTH)
    return str(error) if isinstance(error, ContractError) else f"{type(error).__name__}: {message}"


def _format_location(location: Location) -> tuple[str, int]:
    path = Path(location.path)
    path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return str(path), location.line


def run_port(function: Callable[[], object] | str, tolerances: dict) -> dict[str, Any]:
    """Returns the report of `port`, or a dictionary with an `error` if the user's code fails."""
    tracer_class, locator = _load_tracer_class(), Locator(Location(str(function), 0))
    try:
        run = PortRun(import_function(function) if isinstance(function, str) else function)
        locator = run.locator
        run.load_model()
        expected, recorder = run.run_eagerly()
    except (Exception, SystemExit) as error:
        path, line = _format_location(locator.locate_error(error))
        message = f"{path}:{line}: {_summarize_error(error)}" if line else str(error)
        if re.search("cuda|nvidia", str(error), re.IGNORECASE):
            message += "\nThe model must run on a CPU. `keras-nanochat check` finds its CUDA calls."
        return {"error": message, "trace": traceback.format_exc()}
    tracer, divergence, issues = tracer_class(locator), None, run.find_tied_weights()
    try:
        run.trace_steps(tracer)
        divergence, found = _compare_with_eager(
            run, tracer_class(locator), expected, recorder, tolerances
        )
        issues += found
    except Exception as error:
        problem = f"this fails on XLA, and later lines did not run ({_summarize_error(error)})"
        issues.append(
            Issue(locator.locate_error(error), "unsupported", "unsupported_operator", problem)
        )
    for index, step in enumerate(tracer.steps):
        # A read in the first step alone initializes something, and costs nothing afterwards.
        is_repeated = index > 0 or len(tracer.steps) == 1
        issues += [x for x in step.issues if is_repeated or x.kind == "unsupported"]
    steps = tracer.steps if len(tracer.steps) == len(run.step_batches) else []
    issues += recompilation.find_recompilations(steps, len(run.batches), locator.default)
    return {
        "ok": not issues,
        "runtime": tracer.get_runtime_info(),
        "steps": [{"compilations": x.compilations, "host_reads": x.host_reads} for x in steps],
        "first_divergence": divergence,
        "findings": _build_findings(issues),
    }


def _build_findings(issues: list[Issue]) -> list[dict[str, Any]]:
    findings: dict[tuple, dict[str, Any]] = {}
    for issue in issues:
        path, line = _format_location(issue.location)
        fix = issue.fix or registry.find_experiment(issue.experiment).notes["portable"]
        finding = {"path": path, "line": line, "kind": issue.kind, "problem": issue.problem}
        finding |= {"fix": fix, "experiment": issue.experiment}
        findings.setdefault((path, line, issue.experiment), finding)
    return [findings[key] for key in sorted(findings)]


def main(directory: str) -> None:
    """Reads `job.pickle` in `directory`, and writes `report.pickle`."""
    report = run_port(**pickle.loads(Path(directory, "job.pickle").read_bytes()))
    Path(directory, "report.pickle").write_bytes(pickle.dumps(report))
