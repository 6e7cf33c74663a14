"""Adds the results of `eval` to a run's scores, without replacing those of other conditions."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from keras_nanochat.config.commands.evaluate import EvalSettings
from keras_nanochat.evaluation.chat_tasks import GRADERS
from keras_nanochat.evaluation.results import EvaluationResult
from keras_nanochat.formats.run_checkpoint import RunCheckpoint
from keras_nanochat.run_store import layout, report
from keras_nanochat.run_store.layout import SPEEDRUN_BASE_DIRECTORY


def store_scores(
    results: Mapping[str, EvaluationResult],
    settings: EvalSettings,
    stored_model: Path | RunCheckpoint | None,
) -> None:
    """Stores `results` in the run that wrote `stored_model`, if its directory is writable."""
    if isinstance(stored_model, RunCheckpoint):
        path, step = stored_model.directory, stored_model.step
    elif stored_model:
        path, step = stored_model, None
    else:
        return
    # A checkpoint in a scratch directory is outside its run directory.
    names = (str(path), settings.model, os.path.join(settings.model, SPEEDRUN_BASE_DIRECTORY))
    directories = filter(None, map(layout.find_run_directory, names))
    directory = next((d for d in directories if (d / "metrics.jsonl").is_file()), None)
    if directory is None or not os.access(directory, os.W_OK):
        return
    stored_scores, named_results = _read_scores(directory), {}
    for task, result in results.items():
        conditions = _list_conditions(task, settings, step)
        if task == "bpb" and settings.data and not _is_training_data(directory, settings.data):
            conditions.append(f"data={Path(settings.data).name}")
        stored_result = stored_scores.get(_format_name(task, conditions))
        if stored_result and not _can_replace(stored_result, result):
            conditions.append(f"n={result['examples']}")
        named_results[_format_name(task, conditions)] = result
    report.add_scores(directory, named_results)


def _read_scores(directory: Path) -> dict[str, EvaluationResult]:
    """Returns the scores that the report shows: those of training, and then those of `eval`."""
    records = (record for record in reversed(report.read_records(directory)) if "scores" in record)
    path = directory / report.SCORES_FILE
    stored_scores = json.loads(path.read_bytes()) if path.exists() else {}
    return next(records, {"scores": {}})["scores"] | stored_scores


def _is_training_data(directory: Path, data: str | os.PathLike) -> bool:
    """Returns whether `data` is the path that the run in `directory` was given."""
    path = directory / report.SETTINGS_FILE
    run_data = json.loads(path.read_bytes())["settings"].get("data", "") if path.exists() else ""
    return Path(run_data).expanduser().resolve() == Path(data).expanduser().resolve()


def _list_conditions(task: str, settings: EvalSettings, step: int | None) -> list[str]:
    """Returns the flags that are not at their defaults and change what `task` measures."""
    names = ["split"] if task == "bpb" else []
    if task in (*GRADERS, "chatcore"):
        names += ["max_new_tokens", "num_samples", "temperature"]
        names += ["top_k", "seed"] * (settings.temperature > 0)
    values = {name: getattr(settings, name) for name in names}
    conditions = [f"{k}={v}" for k, v in values.items() if v != getattr(EvalSettings, k)]
    conditions += ["dtype=int8"] * (settings.dtype == "int8")
    return conditions + [f"step={step}"] * (step is not None)


def _format_name(task: str, conditions: list[str]) -> str:
    return f"{task} ({', '.join(conditions)})" if conditions else task


def _can_replace(stored_result: EvaluationResult, result: EvaluationResult) -> bool:
    """Returns whether `result` repeats or completes `stored_result`."""
    if stored_result["partial"] and not result["partial"]:
        return result["examples"] >= stored_result["examples"]
    return all(result[key] == stored_result[key] for key in ("examples", "partial"))
