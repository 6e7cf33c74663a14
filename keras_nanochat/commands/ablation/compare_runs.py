"""Reading runs for `compare`, and grouping those that differ only in their seed."""

import dataclasses
import json
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_nanochat.callbacks.metrics import METRIC_TITLES
from keras_nanochat.formats.keras_preset import wrap_read_errors
from keras_nanochat.run_store import fingerprint, layout, report
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.logging import logger

MANIFEST_FILE, MANIFEST_VERSION = "sweep.json", 1
# These do not change a run's result, or do so only through a value in its fingerprint.
IGNORED_FLAGS = {
    *("out", "scratch", "resume_from", "save_interval", "save_every", "time_limit", "finish_in"),
    *("run", "tensorboard", "profile", "coordinator", "process_id"),
    *("sample_every", "eval_every", "core_metric_every", "chatcore_every"),
    *("data", "model", "model_step", "tokenizer", "vocab_size"),
}
# The fingerprint's keys that are shown, besides flags and code hashes. The rest follow from these.
INPUT_KEYS = ("stage", "data", "problems", "validation data", "tokenizer", "model")
CODE_SUFFIXES = (" code", " arguments", " argument")  # Release 0.3.0 used the last.
NOISY_METRICS = ("loss", "reward")  # measured on one batch, so averaged over the last steps
FINAL_STEP_FRACTION = 0.1
COMPILATION_FACTOR = 10  # A step this many times slower than the median included a compilation.
MAX_NAMED_SETTINGS = 3


@dataclasses.dataclass
class Run:
    """What a run directory holds.

    Attributes:
        settings: The fingerprint without the seed, and the flags of execution and evaluation.
        flags: The stored flags, in which inputs are paths, and the sizes that follow from them.
        configuration: The name of its configuration, if it is in a sweep.
    """

    directory: Path
    settings: dict[str, Any]
    flags: dict[str, Any]
    records: list[dict[str, Any]]
    hardware: str
    configuration: str | None = None

    def _get_step_seconds(self, record: dict[str, Any]) -> float:
        if "step_seconds" in record:
            return record["step_seconds"]
        # Older releases stored only the speed, which for `rl` counts the generated tokens.
        token_count = self.flags.get("batch_tokens") or self.flags.get("total_batch_size") or 0
        if "reply_tokens" in record:
            sample_count = self.flags["examples_per_step"] * self.flags["num_samples"]
            token_count = record["reply_tokens"] * sample_count
        return max(token_count, 0) / record["tokens_per_second"]

    def compute_seconds(self) -> np.ndarray:
        """Returns the training time up to each step, without compilation and evaluation."""
        seconds = np.array([self._get_step_seconds(record) for record in self.records])
        median = statistics.median_low(seconds)
        seconds[0] = median
        return np.cumsum(np.where(seconds > COMPILATION_FACTOR * median, median, seconds))

    def get_setting(self, name: str) -> object:
        """Returns the value to show for a name from `list_changes`. An input has its path too."""
        value = self.settings.get(f"{name} identity") or self.settings.get(name)
        has_path = name in ("data", "model", "tokenizer") and self.flags.get(name)
        return f"{self.flags[name]} ({value})" if has_path else value

    def compute_final_metrics(self) -> dict[str, float]:
        """Returns the last value of each evaluation metric, and the run's cost."""
        last = report.merge_records(self.records)
        metrics = {name: last[name] for name in METRIC_TITLES if name in last}
        final_records = self.records[-max(1, round(FINAL_STEP_FRACTION * len(self.records))) :]
        for name in NOISY_METRICS:
            if values := [record[name] for record in final_records if name in record]:
                metrics[name] = statistics.fmean(values)
        costs = {"parameters": self.flags.get("parameters"), "steps": last["step"]}
        costs |= {"flops": last.get("flops"), "seconds": float(self.compute_seconds()[-1])}
        return metrics | {name: value for name, value in costs.items() if value}


@dataclasses.dataclass
class Group:
    """Runs that have the same settings."""

    name: str
    runs: list[Run]

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    def compute_mean(self, metric: str) -> float | None:
        """Returns the mean of the final `metric` over the seeds, if the runs have it."""
        values = self.compute_seed_values(metric).values()
        return statistics.fmean(values) if values else None

    def compute_seed_values(self, metric: str) -> dict[int, float]:
        """Returns the final `metric` by seed. Repeats of one seed are averaged."""
        values: dict[int, list[float]] = {}
        for run in self.runs:
            if (value := run.compute_final_metrics().get(metric)) is not None:
                values.setdefault(run.flags["seed"], []).append(value)
        return {seed: statistics.fmean(repeats) for seed, repeats in values.items()}


def read_manifest(directory: Path) -> list[str]:
    """Returns the relative paths of all of a sweep's runs, or [] if `directory` is not a sweep."""
    if not (path := directory / MANIFEST_FILE).exists():
        return []
    try:
        manifest = json.loads(path.read_bytes())
        version, runs = int(manifest["format_version"]), list(dict(manifest["runs"]))
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"{path} was not written by `sweep`. Use another directory.") from None
    if version > MANIFEST_VERSION:
        raise ValueError(f"{path} is in format {version}. Upgrade keras_nanochat.")
    # Release 0.3.0 listed only the runs of the latest call.
    paths = (path.relative_to(directory).as_posix() for path in sorted(directory.glob("*/seed_*")))
    return runs + [path for path in paths if path not in runs and path[-1].isdigit()]


def _read_run(directory: Path, records: list[dict[str, Any]]) -> Run:
    stored = json.loads((directory / layout.SETTINGS_FILE).read_bytes())
    defaults, versions = report.get_default_flags(stored["stage"]), stored["versions"]
    flags = defaults | stored["settings"]  # A run that is older than a flag had its default.
    settings = {name: flags[name] for name in defaults if name not in IGNORED_FLAGS}
    for key, value in fingerprint.read_fingerprint(directory).items():
        settings.setdefault(key, value)  # The fingerprint's value of a flag may depend on `depth`.
    settings |= {"stage": stored["stage"], "finished": layout.is_finished(directory)}
    settings["dtype"] = settings.get("precision") or settings["dtype"]
    # The steps of `sft` depend on the seed, so they are a setting only if `finish_in` cut them.
    planned_steps = settings.get("updates", math.inf if flags["finish_in"] else 0)
    is_shortened = settings["finished"] and records[-1]["step"] < planned_steps
    settings["total steps"] = records[-1]["step"] if is_shortened else None
    if (path := directory / layout.VOCABULARY_FILE).exists():  # Older runs may lack its hash.
        settings["tokenizer"] = compute_fingerprint([path.read_bytes()])
    for name in ("seed", "updates", "optimizer schedule", "vocab_size", "given tokenizer identity"):
        settings.pop(name, None)
    hardware = f"{versions.get('backend')} on {versions.get('devices')}"
    return Run(directory, settings, flags, records, hardware)


def iterate_runs(directory: Path) -> Iterator[Run]:
    """Yields the run in `directory`, or a sweep's runs that have started."""
    manifest = read_manifest(directory)
    if not manifest and not (directory / layout.SETTINGS_FILE).exists():
        raise FileNotFoundError(
            f"{directory} is not a run or a sweep: it has no {layout.SETTINGS_FILE} or "
            f"{MANIFEST_FILE}. Pass the `out` of pretrain, sft, rl or sweep."
        )
    for path in manifest or [""]:
        with wrap_read_errors(run_directory := directory / path):
            records = report.read_records(run_directory)
            run = _read_run(run_directory, records) if records else None
        if run:
            run.configuration = path.partition("/")[0] or None
            yield run
        elif not manifest:
            logger.warning(f"{directory} has not completed a step, so it is left out.")


def list_changes(run: Run, baseline: Run) -> list[str]:
    """Returns the flags, inputs and code that differ, or else any other values that do."""
    keys = fingerprint.find_differences(run.settings, baseline.settings)
    names = list(dict.fromkeys(key.removesuffix(" identity") for key in keys if key != "finished"))
    causes = [x for x in names if x in run.flags or x in INPUT_KEYS or x.endswith(CODE_SUFFIXES)]
    return causes or names


def _is_replicate(run: Run, other: Run) -> bool:
    """Returns whether the runs differ at most in their seed. Named configurations never merge."""
    names = {run.configuration, other.configuration} - {None}
    return len(names) < 2 and not fingerprint.find_differences(run.settings, other.settings)


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Groups runs by their settings, in the order of their first appearance."""
    groups: list[Group] = []
    for run in runs:
        if group := next((g for g in groups if all(_is_replicate(run, x) for x in g.runs)), None):
            group.runs.append(run)
            continue
        changes = list_changes(run, runs[0]) if groups else []
        name = ", ".join(f"{key}={run.get_setting(key)}" for key in changes) or "baseline"
        if len(changes) > MAX_NAMED_SETTINGS or set(changes) & set(INPUT_KEYS):
            name = run.directory.resolve().name
        name = run.configuration or name
        if not run.settings["finished"]:
            name += " (unfinished)"
        if any(group.name == name for group in groups):
            name = f"{name} in {run.directory}"
        groups.append(Group(name, [run]))
    return groups
