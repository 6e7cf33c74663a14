"""Adds the results of `eval` to a run's scores, without replacing those of other conditions."""

import os
from collections.abc import Mapping
from pathlib import Path

from keras_nanochat.config.commands.inference import EvalSettings
from keras_nanochat.evaluation.chat_tasks import GRADERS
from keras_nanochat.evaluation.results import EvaluationResult
from keras_nanochat.formats.run_checkpoint import RunCheckpoint
from keras_nanochat.run_store import layout, report

DEFAULT_DATA = "default"  # in place of the hash of a benchmark that is downloaded


def store_scores(
    results: Mapping[str, EvaluationResult],
    data_hashes: Mapping[str, str],
    settings: EvalSettings,
    stored_model: Path | RunCheckpoint | None,
) -> None:
    """Stores `results` in the run that wrote `stored_model`, if its directory is writable.

    `data_hashes` identifies each task's data. A score replaces only one of the same data.
    """
    if isinstance(stored_model, RunCheckpoint):
        path, step = stored_model.directory, stored_model.step
    elif stored_model:
        path, step = stored_model, None
    else:
        return
    # A checkpoint in a scratch directory is outside its run directory.
    names = (
        str(path),
        settings.model,
        os.path.join(settings.model, layout.SPEEDRUN_BASE_DIRECTORY),
    )
    directories = filter(None, map(layout.find_run_directory, names))
    directory = next((d for d in directories if (d / layout.METRICS_FILE).is_file()), None)
    if directory is None or not os.access(directory, os.W_OK):
        return
    stored_scores, named_results = report.read_scores(directory), {}
    added_names = report.read_json(directory / layout.SCORES_FILE).keys()
    for task, result in results.items():
        conditions, data_hash = _list_conditions(task, settings, step), data_hashes[task]
        data_condition = f"data={Path(settings.data or DEFAULT_DATA).name}"
        if task == "bpb" and settings.data and not _is_training_data(directory, settings.data):
            conditions.append(data_condition)
        for condition in (data_condition, f"data_hash={data_hash}"):
            # A score of training stays in metrics.jsonl, so it is only hidden if it had other data.
            name = _format_name(task, conditions)
            assumed_hash = None if name in added_names else DEFAULT_DATA
            is_taken = name in stored_scores
            if is_taken and stored_scores[name].get("data_hash", assumed_hash) != data_hash:
                conditions = list(dict.fromkeys([*conditions, condition]))
        stored_result = stored_scores.get(_format_name(task, conditions))
        if stored_result and not _can_replace(stored_result, result):
            conditions.append(f"n={result['examples']}")
        named_results[_format_name(task, conditions)] = result | {"data_hash": data_hash}
    report.add_scores(directory, named_results)


def _is_training_data(directory: Path, data: str | os.PathLike) -> bool:
    """Returns whether `data` is the path that the run in `directory` was given."""
    run_data = (
        report.read_json(directory / layout.SETTINGS_FILE).get("settings", {}).get("data", "")
    )
    return Path(run_data).expanduser().resolve() == Path(data).expanduser().resolve()


def _list_conditions(task: str, settings: EvalSettings, step: int | None) -> list[str]:
    """Returns the flags that are not at their defaults and change what `task` measures."""
    names = ["split"] if task == "bpb" else []
    if task in (*GRADERS, "chatcore"):
        names += ["max_new_tokens", "num_samples", "temperature"]
        if settings.temperature > 0:
            names += ["top_k", "seed"]
    values = {name: getattr(settings, name) for name in names}
    conditions = [f"{k}={v}" for k, v in values.items() if v != getattr(EvalSettings, k)]
    if settings.dtype == "int8":
        conditions.append("dtype=int8")
    return conditions if step is None else [*conditions, f"step={step}"]


def _format_name(task: str, conditions: list[str]) -> str:
    return f"{task} ({', '.join(conditions)})" if conditions else task


def _can_replace(stored_result: EvaluationResult, result: EvaluationResult) -> bool:
    """Returns whether `result` repeats or completes `stored_result`."""
    if stored_result["partial"] and not result["partial"]:
        return result["examples"] >= stored_result["examples"]
    return all(result[key] == stored_result[key] for key in ("examples", "partial"))
