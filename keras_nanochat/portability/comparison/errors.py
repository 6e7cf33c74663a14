"""Computes the relative errors between two sides' records, and formats them as text."""

import math
from typing import Any, NamedTuple, TypedDict

import numpy as np

# Fractions of the median gradient norm. A gradient below ROUNDING_FRACTION is rounding noise (such
# as that of a bias before batch normalization), and its error is relative to the median. One below
# NEGLIGIBLE_FRACTION has few significant digits.
ROUNDING_FRACTION, NEGLIGIBLE_FRACTION = 1e-4, 1e-2
# A fraction of the weight's norm. A smaller update has few significant digits in float32.
MIN_UPDATE_FRACTION = 1e-4
SKETCH_SIZE = 2**16

type Sketch = tuple[tuple[int, ...], np.ndarray]  # a tensor's shape and its projected values
MIN_EXPONENT, COLUMNS_PER_DECADE = -8, 4
COLUMN_COUNT = -MIN_EXPONENT * COLUMNS_PER_DECADE
TITLES = {
    "outputs": "Outputs, in execution order",
    "gradients": "Gradients, in backpropagation order",
    "steps": "Optimizer steps: the loss, and the weight with the largest update error",
}


class ErrorRow(TypedDict):
    """The relative error of one output, gradient, loss or weight update."""

    name: str
    error: float | None  # None for NaN or a shape mismatch
    tolerance: float | None
    ok: bool


class Tolerances(NamedTuple):
    """Maximum relative errors: the norm of the difference over the first side's norm."""

    outputs: float
    gradients: float
    steps: float | None  # for weight updates. None accepts any finite error.


# Adam and Muon normalize gradients, which amplifies the rounding errors of small ones. In 16 bits,
# rounding determines the sign of many updates, so only the loss has a tolerance.
FLOAT32_TOLERANCES = Tolerances(1e-4, 1e-3, 1e-2)
HALF_PRECISION_TOLERANCES = Tolerances(5e-2, 2e-1, None)


def compute_sketch(values: np.ndarray) -> Sketch:
    """Returns the shape of `values`, and a count sketch of at most `SKETCH_SIZE` values.

    The sketch depends on every element, and preserves distances between tensors to about 1%.
    """
    flat, rng = values.reshape(-1), np.random.default_rng(0)
    sketch = np.zeros(min(flat.size, SKETCH_SIZE))
    for start in range(0, flat.size, SKETCH_SIZE):
        chunk = flat[start : start + SKETCH_SIZE].astype("float64")
        chunk = np.where(np.isinf(chunk), np.sign(chunk), chunk)  # Attention masks contain -inf.
        sketch[: chunk.size] += chunk * (rng.integers(0, 2, chunk.size, "int8") * 2 - 1)
    return values.shape, sketch


def compare_records(
    first: dict, second: dict, tolerances: Tolerances, min_fraction: float = NEGLIGIBLE_FRACTION
) -> dict[str, Any]:
    """Returns the errors of all outputs, gradients and steps, and the first divergence."""
    outputs, gradients = [], []
    for name, sketch in first["outputs"].items():
        # A layer that only one side recorded is covered by its parent layer.
        if name in second["outputs"]:
            error = compute_relative_error(sketch, second["outputs"][name])
            outputs.append(_build_row(name, error, tolerances.outputs))
    norms = {name: _compute_norm(value) for name, value in first["gradients"].items()}
    median_norm = float(np.median(list(norms.values()))) if norms else 0.0
    floors = {
        name: median_norm * (1 if norm < ROUNDING_FRACTION * median_norm else min_fraction)
        for name, norm in norms.items()
    }
    for name, sketch in first["gradients"].items():
        error = compute_relative_error(sketch, second["gradients"][name], floors[name])
        gradients.append(_build_row(name, error, tolerances.gradients))
    active_names = [name for name, norm in norms.items() if not norm < floors[name]]
    steps = _compare_steps(first["steps"], second["steps"], active_names, tolerances)
    sections = {"outputs": outputs, "gradients": gradients, "steps": steps}
    failures = (
        {"kind": kind, **row} for kind, rows in sections.items() for row in rows if not row["ok"]
    )
    divergence = next(failures, None)
    return {"ok": divergence is None, "first_divergence": divergence, **sections}


def _compare_steps(
    first: list, second: list, names: list[str], tolerances: Tolerances
) -> list[ErrorRow]:
    """Loss errors are relative to the first loss, and update errors to the largest displacement."""
    if not first:
        return []
    rows = []
    scales = {name: MIN_UPDATE_FRACTION * first[0]["norms"][name] for name in names}
    for step, (a, b) in enumerate(zip(first, second, strict=True), 1):
        loss_error = compute_relative_error(a["loss"], b["loss"], _compute_norm(first[0]["loss"]))
        update_errors = {}
        for name in names:
            update = a["weights"][name]
            scales[name] = max(scales[name], _compute_norm(update))
            update_errors[name] = compute_relative_error(update, b["weights"][name], scales[name])
        worst = max(update_errors, key=update_errors.__getitem__)
        rows.append(_build_row(f"step {step}: loss", loss_error, tolerances.outputs))
        rows.append(_build_row(f"step {step}: {worst}", update_errors[worst], tolerances.steps))
    return rows


def _compute_norm(sketch: Sketch) -> float:
    return float(np.linalg.norm(sketch[1]))


def compute_relative_error(first: Sketch, second: Sketch, floor: float = 0.0) -> float:
    """Returns infinity if the shapes differ or either side contains NaN."""
    if tuple(first[0]) != tuple(second[0]):
        return math.inf
    distance = float(np.linalg.norm(first[1] - second[1]))
    if not math.isfinite(distance):
        return math.inf
    return distance and distance / (max(_compute_norm(first), floor) or distance)


def _build_row(name: str, error: float, tolerance: float | None) -> ErrorRow:
    finite = math.isfinite(error)  # JSON has no infinity
    ok = finite and (tolerance is None or error <= tolerance)
    return {"name": name, "error": error if finite else None, "tolerance": tolerance, "ok": ok}


def format_report(report: dict[str, Any]) -> str:
    """Returns a line with a bar for each error, followed by the conclusion."""
    width = max(len(row["name"]) for kind in TITLES for row in report[kind])
    lines = [*report["notes"], f"Bars range from 1e{MIN_EXPONENT} to 1. `|` marks the tolerance."]
    for kind in (kind for kind in TITLES if report[kind]):
        lines += ["", TITLES[kind]]
        for row in report[kind]:
            line = f"  {row['name']:<{width}}  {_format_error(row['error']):>7}  {_format_bar(row)}"
            lines.append(line.rstrip() if row["ok"] else f"{line}  too large")
    return "\n".join([*lines, "", format_conclusion(report)])


def format_conclusion(report: dict[str, Any]) -> str:
    """Returns one sentence that names the first divergence, if any."""
    sides = " and ".join(f"{side['backend']} in {side['dtype']}" for side in report["sides"])
    if not (first := report["first_divergence"]):
        return f"No divergence between {sides}."
    prefixes = {"outputs": "the output of ", "gradients": "the gradient of ", "steps": ""}
    location = prefixes[first["kind"]] + first["name"]
    description = "a NaN or a shape mismatch"
    if first["error"] is not None:
        description = f"an error of {_format_error(first['error'])}, above {first['tolerance']:g}"
    return f"The first divergence between {sides} is at {location}: {description}."


def _format_error(error: float | None) -> str:
    return "NaN" if error is None else f"{error:.1e}" if error else "0"


def _get_bar_column(error: float) -> int:
    decades = math.log10(error) - MIN_EXPONENT if error else 0
    return min(COLUMN_COUNT, max(0, round(decades * COLUMNS_PER_DECADE)))


def _format_bar(row: ErrorRow) -> str:
    bar_length = _get_bar_column(1 if row["error"] is None else row["error"])
    cells = list(("#" * bar_length).ljust(COLUMN_COUNT + 1))
    if row["tolerance"] is not None:
        cells[_get_bar_column(row["tolerance"])] = "|"
    return "".join(cells)
