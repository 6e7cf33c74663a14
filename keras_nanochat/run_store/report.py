"""A run's `report.html`: a self-contained page built from its metrics, settings and scores."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import jinja2
import numpy as np

from keras_nanochat.callbacks.metrics import METRIC_TITLES
from keras_nanochat.evaluation.results import EvaluationResult
from keras_nanochat.run_store.layout import SPEEDRUN_BASE_DIRECTORY, SPEEDRUN_FILE
from keras_nanochat.utils.files import write_atomically

SETTINGS_FILE, SCORES_FILE = "settings.json", "scores.json"
CURVES = {
    "loss": "training loss",
    "reward": "reward",
    **METRIC_TITLES,
    "learning_rate": "Muon's learning rate",
    "reply_tokens": "tokens per reply",
    "tokens_per_second": "tokens per second",
}
MAX_CHART_POINTS = 400  # Longer curves show the means of groups of steps.


def render_chart(x: Sequence[float], y: Sequence[float]) -> str:
    """Returns a line chart as an SVG data URL."""
    from matplotlib.figure import Figure

    groups = np.array_split(np.array([x, y], float), min(len(x), MAX_CHART_POINTS), axis=1)
    figure = Figure((4.6, 2.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(*np.array([g.mean(axis=1) for g in groups]).T, marker="o" * (len(x) < 30))
    axes.set_xlabel("Step")
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)  # type: ignore[call-arg]
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_run_settings(directory: Path, stage: str, settings: Mapping, versions: Mapping) -> None:
    """Writes the run's settings and package versions, which the report shows."""
    contents = {"stage": stage, "settings": settings, "versions": versions}
    _write_text(directory / SETTINGS_FILE, json.dumps(contents, indent=2, default=str))


def add_scores(directory: Path, results: Mapping[str, EvaluationResult]) -> None:
    """Merges `results` into the run's scores, and rewrites the report."""
    with filelock.FileLock(directory / ".scores.lock"):
        scores = _read_json(directory / SCORES_FILE) | dict(results)
        _write_text(directory / SCORES_FILE, json.dumps(scores, indent=2))
        write_report(directory)


def read_records(directory: Path) -> list[dict[str, Any]]:
    """Returns the complete lines of `metrics.jsonl`. A killed run may have cut the last."""
    path = directory / "metrics.jsonl"
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith(b"\n")]


def compute_median_speeds(records: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Returns `tokens_per_second` and any `mfu` of the step with the median speed."""
    median = sorted(records, key=lambda record: record["tokens_per_second"])[len(records) // 2]
    return {name: median[name] for name in ("tokens_per_second", "mfu") if name in median}


def _render_charts(records: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    charts = {}
    for name, title in CURVES.items():
        points = [(0, r[f"initial_{name}"]) for r in records[:1] if f"initial_{name}" in r]
        if points := points + [(r["step"], r[name]) for r in records if name in r]:
            charts[title] = render_chart(*zip(*points, strict=True))
    return charts


def write_report(directory: Path) -> None:
    """Writes `report.html` in the run directory. A speedrun's covers all its stages."""
    records = read_records(directory)
    latest = {name: value for record in records for name, value in record.items()}
    if "tokens_per_second" in latest:
        latest |= compute_median_speeds(records)
    charts = {"Curves": _render_charts(records)}
    scores = latest.pop("scores", {}) | _read_json(directory / SCORES_FILE)
    samples = latest.pop("samples", [])
    if speedrun := _read_json(directory / SPEEDRUN_FILE):
        base_directory = directory / SPEEDRUN_BASE_DIRECTORY
        base_records = read_records(base_directory)
        charts = {"Pretraining": _render_charts(base_records), "Fine-tuning": charts["Curves"]}
        base_scores = _read_json(base_directory / SCORES_FILE)
        scores = {f"{name} (base model)": result for name, result in base_scores.items()} | scores
        samples = [{"prompt": text, "reply": reply} for text, reply in speedrun["replies"].items()]
        speedrun["val_bpb"] = {
            stage: record["val_bpb"]
            for stage, stage_records in (("pretraining", base_records), ("fine-tuning", records))
            for record in stage_records
            if "val_bpb" in record
        }
    template = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        _read_json(directory / SETTINGS_FILE),
        name=directory.resolve().name,
        finished=(directory / "model").exists(),
        speedrun=speedrun,
        charts=charts,
        scores=scores,
        samples=samples,
        latest=latest,
    )
    _write_text(directory / "report.html", page)
