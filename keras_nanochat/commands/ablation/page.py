"""The self-contained HTML page of `compare`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_nanochat.commands.ablation.compare_runs import NOISY_METRICS, Group, Run
from keras_nanochat.commands.ablation.tables import build_tables
from keras_nanochat.run_store import report

PAGE_MARKER = b'<meta name="generator" content="keras_nanochat compare">'
TEMPLATE_PATH = Path(__file__).with_name("compare.html.jinja")
AXIS_TITLES = {"step": "Steps", "flops": "Training FLOPs", "seconds": "Training seconds"}


def check_page_path(path: Path) -> None:
    """Raises FileExistsError if `path` exists and is not an earlier comparison."""
    if path.exists() and (path.is_dir() or PAGE_MARKER not in path.read_bytes()[:1024]):
        raise FileExistsError(f"{path} exists and is not a comparison. Use another .html file.")


def _select_colors(groups: Sequence[Group]) -> dict[str, str]:
    from matplotlib import colormaps, colors

    if len(groups) <= (colormap := colormaps["tab10"]).N:
        return {group.name: colors.to_hex(colormap(i)) for i, group in enumerate(groups)}
    values = colormaps["turbo"](np.linspace(0, 1, len(groups)))
    return {group.name: colors.to_hex(x) for group, x in zip(groups, values, strict=True)}


def _compute_curve(run: Run, metric: str, axis: str) -> np.ndarray | None:
    """Returns the `[2, N]` points of `metric` against `axis`, if the run has both."""
    positions = run.compute_seconds() if axis == "seconds" else [x.get(axis) for x in run.records]
    if positions[0] is None:
        return None
    points = [(x, r[metric]) for x, r in zip(positions, run.records, strict=True) if metric in r]
    return report.smooth_curve(points) if points else None


def _render_curves(
    groups: Sequence[Group], colors: Mapping[str, str], metric: str, axis: str
) -> str | None:
    """Draws each seed as a faint line, and their mean if they have the same number of points."""
    axes = report.create_axes(AXIS_TITLES[axis])
    for group in groups:
        curves = [x for run in group.runs if (x := _compute_curve(run, metric, axis)) is not None]
        has_mean = len({curve.shape for curve in curves}) == 1
        for curve in curves:
            alpha = 0.3 if has_mean else 1
            report.draw_curve(axes, curve, color=colors[group.name], linewidth=0.7, alpha=alpha)
        if has_mean:
            report.draw_curve(axes, np.mean(curves, axis=0), color=colors[group.name])
    return report.encode_chart(axes) if axes.lines else None


def _render_scaling_laws(result: Mapping[str, Any], colors: Mapping[str, str]) -> str:
    axes = report.create_axes(AXIS_TITLES["flops"])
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
    return report.encode_chart(axes)


def write_page(path: Path, result: Mapping[str, Any], groups: Sequence[Group]) -> None:
    """Writes the tables of `result` and the curves of `groups` to `path`."""
    colors, charts = _select_colors(groups), {}
    if result["scaling_laws"]:
        charts["scaling law"] = {AXIS_TITLES["flops"]: _render_scaling_laws(result, colors)}
    for metric in dict.fromkeys([result["metric"], *NOISY_METRICS]):
        sources = {v: _render_curves(groups, colors, metric, k) for k, v in AXIS_TITLES.items()}
        charts[report.CURVES.get(metric, metric)] = {k: v for k, v in sources.items() if v}
    path.parent.mkdir(parents=True, exist_ok=True)
    variables = {"tables": build_tables(result), "charts": charts, "colors": colors}
    report.write_page(path, TEMPLATE_PATH, **variables, groups=result["groups"])
