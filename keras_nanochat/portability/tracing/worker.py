"""Runs the user's model eagerly and on the device, and derives the findings of `port`."""

import importlib.util
import linecache
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from keras_nanochat.portability.comparison import errors
from keras_nanochat.portability.experiments import registry
from keras_nanochat.portability.tracing.emulated_tracer import EmulatedTracer
from keras_nanochat.portability.tracing.passes import PortRun
from keras_nanochat.portability.tracing.tracer import (
    Call,
    Issue,
    Location,
    Locator,
    Shape,
    Step,
    Tracer,
)
from keras_nanochat.portability.workers import import_function

NOISE_FACTOR = 4  # times the error that rounding the weights alone causes
MAX_MESSAGE_LENGTH = 300
DIVERGENCE_FIX = (
    "Look in this submodule for a matmul that needs float32, a sum in 16 bits, or an index that is "
    "out of range."
)
WARMUP_STEPS = 2  # The first step may initialize state, which gives the second another graph.


def _get_error(row: dict) -> float:
    return math.inf if row["error"] is None else row["error"]


def _compare_with_eager(run: PortRun, tracer: Tracer, overrides: dict, issues: list) -> dict | None:
    """Returns the first submodule whose outputs or gradients differ, and appends its issue."""
    expected, recorder = run.record_eagerly()
    dtypes = {weight.dtype for weight in run.reference.parameters()}
    is_exact = not tracer.rounds_matmuls and dtypes.isdisjoint((torch.bfloat16, torch.float16))
    defaults = errors.FLOAT32_TOLERANCES if is_exact else errors.HALF_PRECISION_TOLERANCES
    actual = run.record_on_device(tracer)
    comparison = errors.compare_records(expected, actual, defaults._replace(**overrides))
    kinds = "outputs", "gradients"
    failures = [row | {"kind": kind} for kind in kinds for row in comparison[kind] if not row["ok"]]
    if failures and not is_exact:
        # Deep models amplify any rounding, so an error must also exceed that of rounded weights.
        rounded, _ = run.record_eagerly(round_weights=True)
        baseline = errors.compare_records(expected, rounded, defaults)
        noise = {x["name"]: NOISE_FACTOR * _get_error(x) for kind in kinds for x in baseline[kind]}
        failures = [
            x for x in failures if x["kind"] in overrides or _get_error(x) > noise.get(x["name"], 0)
        ]
    if not failures:
        return None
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
    issues.append(Issue(location, "divergence", experiment, problem, DIVERGENCE_FIX))
    return {"module": module} | {key: row[key] for key in ("kind", "error", "tolerance")}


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
    return f"{type(error).__name__}: {message}"


def _format_location(location: Location) -> tuple[str, int]:
    path = Path(location.path)
    path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return str(path), location.line


def run_port(function: Callable[[], object] | str, tolerances: dict) -> dict[str, Any]:
    """Returns the report of `port`. Raises `ValueError` if the user's code fails in eager torch."""
    tracer_class, locator = _load_tracer_class(), Locator(Location(str(function), 0))
    try:
        function = import_function(function) if isinstance(function, str) else function
        run = PortRun(function, locator)
        run.run_eagerly()
    except (Exception, SystemExit) as error:
        path, line = _format_location(locator.locate_error(error))
        message = f"{path}:{line}: {_summarize_error(error)}" if line else str(error)
        raise ValueError(message) from error
    tracer, divergence, issues = tracer_class(locator), None, run.find_tied_weights()
    try:
        run.trace_steps(tracer)
        divergence = _compare_with_eager(run, tracer_class(locator), tolerances, issues)
    except Exception as error:
        problem = f"this fails on XLA, and later lines did not run ({_summarize_error(error)})"
        location = locator.locate_error(error)
        issues.append(Issue(location, "unsupported", "unsupported_operator", problem))
    for index, step in enumerate(tracer.steps):
        # A read in the first step alone initializes something, and costs nothing afterwards.
        is_repeated = index > 0 or len(tracer.steps) == 1
        issues += [x for x in step.issues if is_repeated or x.kind == "unsupported"]
    steps = tracer.steps if len(tracer.steps) == len(run.step_batches) else []
    issues += find_recompilations(steps, len(run.batches), locator.default)
    return {
        "ok": not issues,
        "runtime": tracer.runtime_info,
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


def find_recompilations(steps: Sequence[Step], batch_count: int, default: Location) -> list[Issue]:
    """Returns the causes of new graphs after warmup. `default` locates those outside the model."""
    issues = []
    for index, step in enumerate(steps):
        earlier_steps = [x for x in steps[:index] if x.batch_shapes == step.batch_shapes]
        if not earlier_steps and index >= max(1, min(WARMUP_STEPS, batch_count - 1)):
            before, after = (_format_shapes(x.batch_shapes) for x in steps[index - 1 : index + 1])
            problem = f"the batches have different shapes, and each recompiles: {before}, {after}"
            issues.append(Issue(default, "recompilation", "dynamic_shapes", problem))
        if index < WARMUP_STEPS or not earlier_steps:
            continue
        if all(step.calls != other.calls for other in earlier_steps):
            issues += _compare_steps(earlier_steps[-1], step)
        elif step.compilations and index == len(steps) - 1 and not step.issues:
            problem = "XLA compiled a new graph in the last step, although no shape changed"
            issues.append(Issue(default, "recompilation", "python_branch", problem))
    return issues


def _compare_steps(previous: Step, step: Step) -> Iterator[Issue]:
    """Yields each call at which a difference starts, and not those that inherit it."""
    inherited_changes: set[tuple[int, int]] = set()
    for old, new in zip(previous.calls, step.calls, strict=False):
        if (old.location, old.name) != (new.location, new.name):
            break
        if old == new:
            continue
        pairs = zip(_list_sizes(old), _list_sizes(new), strict=False)
        changes = {(before, after) for before, after in pairs if before != after}
        is_reported = any(
            (issue.location, issue.kind) == (new.location, "recompilation") for issue in step.issues
        )
        # A factory's size may follow from an earlier change. A slice's bound needs its own fix.
        own_changes = sorted(changes if new.static_arguments else changes - inherited_changes)
        if is_reported or old.input_shapes != new.input_shapes:
            pass
        elif old.state_shapes != new.state_shapes:
            change = f"{_format_shapes(old.state_shapes)} to {_format_shapes(new.state_shapes)}"
            problem = f"a tensor that is kept between steps changed shape, and recompiles: {change}"
            yield Issue(new.location, "recompilation", "growing_cache", problem)
        elif own_changes:
            before, after = own_changes[0]
            problem = f"a size or index changed from {before} to {after}, and each value recompiles"
            yield Issue(new.location, "recompilation", "dynamic_slice", problem)
        inherited_changes |= changes
    else:
        if len(previous.calls) == len(step.calls):
            return
    if not any(issue.experiment in ("data_branch", "boolean_mask") for issue in step.issues):
        yield _describe_branch(previous, step)


def _describe_branch(previous: Step, step: Step) -> Issue:
    """Names the condition or loop header after which the calls of the two steps differ."""
    shorter, longer = sorted((previous.calls, step.calls), key=len)
    pairs = enumerate(zip(shorter, longer, strict=False))
    index = next((i for i, (a, b) in pairs if a[:2] != b[:2]), len(shorter))
    branches = [_find_branch(previous, step, call_index) for call_index in range(index + 1)]
    # A branch within one line, such as a conditional expression, is on the line of its call.
    location = branches[-1] or longer[index].location
    if linecache.getline(*location).lstrip().startswith("for "):
        # Layers have equal calls, so one that was skipped shows only when their loop ends.
        location = next(filter(None, branches), location)
    problem = "this line selects different paths through the model, and each recompiles"
    return Issue(location, "recompilation", "python_branch", problem)


def _find_branch(previous: Step, step: Step, call_index: int) -> Location | None:
    """Returns the last line that both steps run before a call, if their next lines differ."""
    old_lines, new_lines = (x.lines.get(call_index, []) for x in (previous, step))
    if old_lines == new_lines:
        return None
    last_line = step.calls[call_index - 1].location if call_index else None
    for old_line, new_line in zip(old_lines, new_lines, strict=False):
        if old_line != new_line:
            break
        last_line = new_line
    return last_line


def _list_sizes(call: Call) -> list[int]:
    shapes = (*call.state_shapes, *call.input_shapes, call.static_arguments, *call.output_shapes)
    return [size for shape in shapes for size in shape]


def _format_shapes(shapes: Sequence[Shape]) -> str:
    return " and ".join(str(list(shape)) for shape in shapes)
