"""The self-contained HTML page of `compare`."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from keras_nanochat.commands.ablation.compare_runs import NOISY_METRICS, Group, Run
from keras_nanochat.commands.ablation.tables import build_tables
from keras_nanochat.run_store import report
from keras_nanochat.utils.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PAGE_MARKER = b'<meta name="generator" content="keras_nanochat compare">'
AXIS_TITLES = {"step": "Steps", "flops": "Training FLOPs", "seconds": "Training seconds"}
MAX_CURVE_POINTS = 100  # Longer curves show the means of groups of steps.
INITIAL_FRACTION = 0.1  # of a loss curve, whose steep start may leave the chart


def check_page_path(path: Path) -> None:
    """Raises FileExistsError if `path` exists and is not an earlier comparison."""
    if path.is_dir():
        raise FileExistsError(f"out={path} is a directory. Pass the path of an .html file.")
    if path.exists():
        with path.open("rb") as file:
            if PAGE_MARKER not in file.read(1024):
                raise FileExistsError(f"{path} exists and is not a comparison. Use another `out`.")


def _create_axes(x_title: str) -> "Axes":
    from matplotlib.figure import Figure

    axes = Figure((4.6, 3.2), layout="constrained").subplots()
    axes.set_xlabel(x_title)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _encode_chart(axes: "Axes") -> str:
    image, metadata = io.BytesIO(), {"Date": None, "Creator": None}
    axes.figure.savefig(image, format="svg", metadata=metadata)  # type: ignore[union-attr]
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _select_colors(groups: Sequence[Group]) -> dict[str, str]:
    from matplotlib import colormaps, colors

    if len(groups) <= (colormap := colormaps["tab10"]).N:
        return {group.name: colors.to_hex(colormap(i)) for i, group in enumerate(groups)}
    values = colormaps["turbo"](np.linspace(0, 1, len(groups)))
    return {group.name: colors.to_hex(x) for group, x in zip(groups, values, strict=True)}


def _compute_curve(run: Run, metric: str, axis: str) -> np.ndarray | None:
    """Returns the `[2, N]` points of `metric` against `axis`, if the run has both."""
    positions = run.compute_seconds() if axis == "seconds" else [x.get(axis) for x in run.records]
    if positions is None or positions[0] is None:
        return None
    points = [(x, r[metric]) for x, r in zip(positions, run.records, strict=True) if metric in r]
    if not points:
        return None
    parts = np.array_split(np.array(points, float), min(len(points), MAX_CURVE_POINTS))
    return np.array([part.mean(axis=0) for part in parts]).T


def _render_curves(
    groups: Sequence[Group], colors: Mapping[str, str], metric: str, axis: str
) -> str | None:
    """Draws each seed as a faint line, and their mean if they have the same number of points."""
    axes, later_values = _create_axes(AXIS_TITLES[axis]), []
    for group in groups:
        curves = [x for run in group.runs if (x := _compute_curve(run, metric, axis)) is not None]
        has_mean = len({curve.shape for curve in curves}) == 1
        for curve in curves:
            marker = "o" if curve.shape[1] < 20 else ""
            style: dict[str, Any] = {"color": colors[group.name], "marker": marker, "markersize": 3}
            axes.plot(*curve, **style, linewidth=0.7, alpha=0.3 if has_mean else 1)
            later_values += list(curve[1, int(INITIAL_FRACTION * curve.shape[1]) :])
        if has_mean:
            axes.plot(*np.mean(curves, axis=0), **style, linewidth=1.6)
    if not later_values:
        return None
    if metric == "loss" and (span := np.ptp(later_values)):
        axes.set_ylim(min(later_values) - 0.05 * span, max(later_values) + 0.05 * span)
    return _encode_chart(axes)


def _render_scaling_laws(result: Mapping[str, Any], colors: Mapping[str, str]) -> str:
    axes = _create_axes(AXIS_TITLES["flops"])
    axes.set(xscale="log", ylabel="Validation bits per byte")
    for law in result["scaling_laws"]:
        metrics = {name: result["groups"][name]["metrics"] for name in law["groups"]}
        flops = [values["flops"]["mean"] for values in metrics.values()]
        for x, (name, values) in zip(flops, metrics.items(), strict=True):
            estimate = values["val_bpb"]
            axes.errorbar(x, estimate["mean"], estimate["standard_error"], fmt="o", c=colors[name])
        line = np.geomspace(flops[0], flops[-1])
        color = colors[law["groups"][0]]
        axes.plot(line, law["coefficient"] * line ** law["exponent"], "--", c=color, linewidth=1)
    return _encode_chart(axes)


def write_page(path: Path, result: Mapping[str, Any], groups: Sequence[Group]) -> None:
    """Writes the tables of `result` and the curves of `groups` to `path`."""
    colors, charts = _select_colors(groups), {}
    if result["scaling_laws"]:
        charts["scaling law"] = {AXIS_TITLES["flops"]: _render_scaling_laws(result, colors)}
    for metric in dict.fromkeys([result["metric"], *NOISY_METRICS]):
        sources = {v: _render_curves(groups, colors, metric, k) for k, v in AXIS_TITLES.items()}
        charts[report.CURVES.get(metric, metric)] = {k: v for k, v in sources.items() if v}
    template = Path(__file__).with_name("compare.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        tables=build_tables(result), charts=charts, colors=colors, groups=result["groups"]
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")
