"""Reading runs for `compare`, and grouping those that differ only in their seed."""

import dataclasses
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_nanochat.callbacks.metrics import METRIC_TITLES
from keras_nanochat.config.commands.finetuning import RLSettings, SFTSettings
from keras_nanochat.config.commands.pretrain import PretrainSettings
from keras_nanochat.formats.keras_preset import VOCABULARY_FILE, wrap_read_errors
from keras_nanochat.run_store import layout, report
from keras_nanochat.run_store.layout import TRAINING_FILE
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.logging import logger

MANIFEST_FILE, MANIFEST_VERSION = "sweep.json", 1
# These do not change a run's result, or follow from settings that do.
IGNORED_SETTINGS = """out seed run tensorboard profile save_interval save_every time_limit scratch
resume_from coordinator process_id parameters batch_tokens sample_every core_metric_every
eval_every chatcore_every"""
STAGE_SETTINGS = {cls.stage: cls for cls in (PretrainSettings, SFTSettings, RLSettings)}
NOISY_METRICS = ("loss", "reward")  # measured on one batch, so averaged over the last steps
FINAL_STEP_FRACTION = 0.1
COMPILATION_FACTOR = 10  # A step this many times slower than the median included a compilation.
MAX_NAMED_SETTINGS = 3


@dataclasses.dataclass
class Run:
    """What a run directory holds. `settings` has hashes in place of the paths of its inputs."""

    directory: Path
    seed: int
    settings: dict[str, Any]
    records: list[dict[str, Any]]
    hardware: str
    parameters: int | None
    batch_tokens: int | None
    data_path: str
    configuration: str | None = None  # its name in a sweep
    shared_device: bool = False

    def compute_seconds(self) -> np.ndarray | None:
        """Returns the training time up to each step, without compilation and evaluation."""
        if not self.batch_tokens:
            return None
        speeds = np.array([record["tokens_per_second"] for record in self.records])
        median = report.compute_median_speeds(self.records)["tokens_per_second"]
        is_compilation = (speeds * COMPILATION_FACTOR < median) | (np.arange(len(speeds)) == 0)
        return np.cumsum(self.batch_tokens / np.where(is_compilation, median, speeds))

    def compute_final_metrics(self) -> dict[str, float]:
        """Returns the last value of each evaluation metric, and the run's cost."""
        last = {name: value for record in self.records for name, value in record.items()}
        metrics = {name: last[name] for name in METRIC_TITLES if name in last}
        final_records = self.records[-max(1, round(FINAL_STEP_FRACTION * len(self.records))) :]
        for name in NOISY_METRICS:
            if values := [record[name] for record in final_records if name in record]:
                metrics[name] = statistics.fmean(values)
        seconds = self.compute_seconds()
        costs = {"parameters": self.parameters, "steps": last["step"], "flops": last.get("flops")}
        costs["seconds"] = None if seconds is None else float(seconds[-1])
        return metrics | {name: value for name, value in costs.items() if value is not None}


@dataclasses.dataclass
class Group:
    """Runs that have the same settings."""

    name: str
    settings: dict[str, Any]
    runs: list[Run]

    def compute_seed_values(self, metric: str) -> dict[int, float]:
        """Returns the final `metric` by seed. Repeats of one seed are averaged."""
        values: dict[int, list[float]] = {}
        for run in self.runs:
            if (value := run.compute_final_metrics().get(metric)) is not None:
                values.setdefault(run.seed, []).append(value)
        return {seed: statistics.fmean(repeats) for seed, repeats in values.items()}


def read_manifest(directory: Path) -> dict[str, dict[str, Any]]:
    """Returns a sweep's runs by relative path, or {} if `directory` is not a sweep's."""
    if not (path := directory / MANIFEST_FILE).exists():
        return {}
    try:
        manifest = json.loads(path.read_bytes())
        version, runs = int(manifest["format_version"]), dict(manifest["runs"])
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"{path} was not written by `sweep`. Use another directory.") from None
    if version > MANIFEST_VERSION:
        raise ValueError(f"{path} is in format {version}. Upgrade keras_nanochat.")
    return runs


def _read_resume_config(directory: Path) -> dict[str, Any]:
    if (path := directory / "model" / TRAINING_FILE).exists():
        return json.loads(path.read_bytes())
    checkpoint = layout.find_latest_checkpoint([directory / "checkpoints"])
    return layout.read_marker(checkpoint)["settings"] if checkpoint else {}


def _read_run(directory: Path, records: list[dict[str, Any]]) -> Run:
    stored = json.loads((directory / report.SETTINGS_FILE).read_bytes())
    flags, versions, config = stored["settings"], stored["versions"], _read_resume_config(directory)
    # A run that is older than a flag had its default.
    fields = dataclasses.fields(STAGE_SETTINGS[stored["stage"]])
    settings = {f.name: f.default for f in fields if f.default is not dataclasses.MISSING} | flags
    settings |= {"stage": stored["stage"], "finished": (directory / "model").exists()}
    settings["data"] = config.get("data identity") or config.get("data") or flags.get("data")
    settings["dtype"] = config.get("precision") or settings["dtype"]
    for key, value in config.items():
        if key.endswith(" argument"):  # the hash of a Python object, such as a loss
            settings[key.removesuffix(" argument")] = value
        elif key.startswith("backbone code") and settings["backbone"]:
            settings["backbone"] += f" ({value[:8]})"
    if (path := directory / VOCABULARY_FILE).exists():
        settings["tokenizer"] = compute_fingerprint([vocabulary := path.read_bytes()])[:8]
        settings["tokenizer"] += f" ({len(vocabulary.splitlines()):,} ordinary tokens)"
        settings.pop("vocab_size", None)
    return Run(
        directory,
        flags["seed"],
        {k: v for k, v in settings.items() if k not in IGNORED_SETTINGS.split()},
        records,
        hardware=f"{versions.get('backend')} on {versions.get('devices')}",
        parameters=flags.get("parameters"),
        batch_tokens=flags.get("batch_tokens") or max(0, flags.get("total_batch_size", 0)),
        data_path=str(flags.get("data")),
    )


def iterate_runs(directory: Path) -> Iterator[Run]:
    """Yields the run in `directory`, or a sweep's runs that have started."""
    manifest = read_manifest(directory)
    if not manifest and not (directory / report.SETTINGS_FILE).exists():
        raise FileNotFoundError(
            f"{directory} is not a run or a sweep: it has no {report.SETTINGS_FILE} or "
            f"{MANIFEST_FILE}. Pass the `out` of pretrain, sft, rl or sweep."
        )
    for path, entry in (manifest or {"": {}}).items():
        with wrap_read_errors(run_directory := directory / path):
            records = report.read_records(run_directory)
            run = _read_run(run_directory, records) if records else None
        if run:
            run.configuration = path.partition("/")[0] or None
            run.shared_device = entry.get("shared_device", False)
            yield run
        elif not manifest:
            logger.warning(f"{directory} has not completed a step, so it is left out.")


def find_differences(settings: dict[str, Any], others: dict[str, Any]) -> list[str]:
    """Returns the names of the settings whose values differ."""
    return [name for name in settings | others if settings.get(name) != others.get(name)]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Groups runs by their settings, in the order of their first appearance."""
    groups: list[Group] = []
    for run in runs:
        if group := next((x for x in groups if x.settings == run.settings), None):
            group.runs.append(run)
            continue
        changed = [x for x in find_differences(run.settings, runs[0].settings) if x != "finished"]
        name = ", ".join(f"{key}={run.settings.get(key)}" for key in changed) or "baseline"
        if len(changed) > MAX_NAMED_SETTINGS or {"data", "tokenizer"} & set(changed):
            name = run.directory.resolve().name
        name = (run.configuration or name) + " (unfinished)" * (not run.settings["finished"])
        if any(group.name == name for group in groups):
            name = f"{name} in {run.directory}"
        groups.append(Group(name, run.settings, [run]))
    return groups
