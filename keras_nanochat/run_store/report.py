"""Reading a run's metrics, settings and scores, and writing its self-contained `report.html`."""

import base64
import dataclasses
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import jinja2
import numpy as np

from keras_nanochat.callbacks.metrics import METRIC_TITLES, NON_SCALAR_FIELDS
from keras_nanochat.config.commands.finetuning import RLSettings, SFTSettings
from keras_nanochat.config.commands.pretrain import MODEL_DEFAULTS, PretrainSettings
from keras_nanochat.config.commands.run import format_duration
from keras_nanochat.evaluation.results import EvaluationResult
from keras_nanochat.run_store import layout
from keras_nanochat.utils.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes

STAGE_SETTINGS = {cls.stage: cls for cls in (PretrainSettings, SFTSettings, RLSettings)}
CURVES = {
    "loss": "training loss",
    "reward": "reward",
    **METRIC_TITLES,
    "learning_rate": "Muon's learning rate",
    "reply_tokens": "tokens per reply",
    "tokens_per_second": "tokens per second",
}
TEMPLATE_PATH = Path(__file__).with_name("report.html.jinja")
MAX_CURVE_POINTS = 200
MAX_MARKED_POINTS = 30


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in `path`, or {} if there is no such file."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def write_text(path: Path, text: str) -> None:
    """Writes `text` atomically, with any lone surrogates escaped."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_run_settings(directory: Path, stage: str, settings: Mapping, versions: Mapping) -> None:
    """Writes the run's settings and package versions, which the report shows."""
    contents = {"stage": stage, "settings": settings, "versions": versions}
    write_text(directory / layout.SETTINGS_FILE, json.dumps(contents, indent=2, default=str))


def get_default_flags(stage: str) -> dict[str, Any]:
    """Returns the default of each flag of `stage`, which is None for a required flag."""
    fields = dataclasses.fields(STAGE_SETTINGS[stage])
    defaults = {f.name: None if f.default is dataclasses.MISSING else f.default for f in fields}
    return defaults | MODEL_DEFAULTS if stage == PretrainSettings.stage else defaults


def read_records(directory: Path) -> list[dict[str, Any]]:
    """Returns the complete lines of `metrics.jsonl`. A killed run may have truncated the last."""
    path = directory / layout.METRICS_FILE
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith(b"\n")]


def merge_records(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the latest value of each field."""
    return {name: value for record in records for name, value in record.items()}


def compute_median_speeds(records: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Returns `tokens_per_second` and any `mfu` of the step with the median speed."""
    median = sorted(records, key=lambda record: record["tokens_per_second"])[len(records) // 2]
    return {name: median[name] for name in ("tokens_per_second", "mfu") if name in median}


def read_scores(directory: Path) -> dict[str, EvaluationResult]:
    """Returns the latest scores of training, and then those that `eval` has added."""
    training_scores = merge_records(read_records(directory)).get("scores", {})
    return training_scores | read_json(directory / layout.SCORES_FILE)


def add_scores(directory: Path, results: Mapping[str, EvaluationResult]) -> None:
    """Merges `results` into the run's scores, and rewrites the report."""
    with filelock.FileLock(directory / ".scores.lock"):
        path = directory / layout.SCORES_FILE
        write_text(path, json.dumps(read_json(path) | dict(results), indent=2))
        write_report(directory)


def create_axes(x_title: str) -> "Axes":
    """Returns the axes of a new chart."""
    from matplotlib.figure import Figure

    axes = Figure((4.6, 3), layout="constrained").subplots()
    axes.set_xlabel(x_title)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def smooth_curve(points: Sequence[tuple]) -> np.ndarray:
    """Returns `[2, N]` coordinates. A long curve has the means of groups of points."""
    groups = np.array_split(np.array(points, float), min(len(points), MAX_CURVE_POINTS))
    return np.array([group.mean(axis=0) for group in groups]).T


def draw_curve(axes: "Axes", curve: np.ndarray, **style: Any) -> None:
    """Draws the result of `smooth_curve`, with a marker at each point if there are few."""
    marker = "o" if curve.shape[1] < MAX_MARKED_POINTS else ""
    axes.plot(*curve, marker=marker, markersize=3, **style)


def encode_chart(axes: "Axes") -> str:
    """Returns the chart as an SVG data URL."""
    image, metadata = io.BytesIO(), {"Date": None, "Creator": None}
    axes.figure.savefig(image, format="svg", metadata=metadata)  # type: ignore[union-attr]
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def write_page(path: Path, template_path: Path, **variables: Any) -> None:
    """Renders an HTML template, in which every variable is escaped."""
    template = jinja2.Template(template_path.read_text(encoding="utf-8"), autoescape=True)
    write_text(path, template.render(variables, format_duration=format_duration))


def _render_charts(records: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    charts = {}
    for name, title in CURVES.items():
        points = [(0, r[f"initial_{name}"]) for r in records[:1] if f"initial_{name}" in r]
        if points := points + [(r["step"], r[name]) for r in records if name in r]:
            axes = create_axes("Step")
            axes.locator_params("x", integer=True, nbins=6)
            draw_curve(axes, smooth_curve(points))
            charts[title] = encode_chart(axes)
    return charts


def _describe_run(directory: Path, default_stage: str) -> dict[str, Any]:
    """Returns what the report shows of one training run, which may not have started."""
    records, stored = read_records(directory), read_json(directory / layout.SETTINGS_FILE)
    stage, latest = stored.get("stage", default_stage), merge_records(records)
    if "tokens_per_second" in latest:
        latest |= compute_median_speeds(records)
    defaults = get_default_flags(stage)
    return {
        "stage": stage,
        "is_finished": layout.is_finished(directory),
        "charts": _render_charts(records),
        "scores": read_scores(directory),
        "samples": {sample["prompt"]: sample["reply"] for sample in latest.get("samples", [])},
        "metrics": {k: v for k, v in latest.items() if k not in NON_SCALAR_FIELDS},
        "flags": {k: v for k, v in stored.get("settings", {}).items() if v != defaults.get(k)},
        "versions": stored.get("versions", {}),
    }


def write_report(directory: Path) -> None:
    """Writes `report.html` in the run directory. A speedrun's covers all its stages."""
    if speedrun := read_json(directory / layout.SPEEDRUN_FILE):
        chat = _describe_run(directory, SFTSettings.stage)
        base = _describe_run(directory / layout.SPEEDRUN_BASE_DIRECTORY, PretrainSettings.stage)
        chat["samples"], base["samples"] = speedrun["replies"], speedrun.get("base_samples", {})
        runs = [base, chat]
    else:
        runs = [_describe_run(directory, PretrainSettings.stage)]
    variables = {"name": directory.resolve().name, "runs": runs, "speedrun": speedrun}
    write_page(directory / layout.REPORT_FILE, TEMPLATE_PATH, **variables)
