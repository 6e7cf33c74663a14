"""Download and parsing of upstream's bundle of CORE tasks."""

import csv
import os
import random
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import pooch
import yaml

from keras_nanochat.data.discovery.resolve import resolve_source
from keras_nanochat.data.readers.records import read_records
from keras_nanochat.utils import downloads
from keras_nanochat.utils.files import get_cache_directory

BUNDLE_URL = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip"
SHUFFLE_SEED = 1337  # upstream's, so that the first N examples match upstream's
REQUIRED_FIELDS = {
    "multiple_choice": {"query", "choices", "gold"},
    "schema": {"context_options", "continuation", "gold"},
    "language_modeling": {"context", "continuation"},
}


class CoreTask(NamedTuple):
    """One task of the bundle, with its examples in upstream's order."""

    label: str
    task_type: str
    shot_count: int
    delimiter: str
    baseline: float
    examples: list[dict[str, Any]]


def _download_archive(directory: str) -> str:
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=downloads.TIMEOUT_SECONDS)
    # pooch logs the URL, and the SHA256 hash because no known hash is pinned.
    return pooch.retrieve(BUNDLE_URL, None, "bundle.zip", directory, downloader=downloader)


def _download_bundle() -> Path:
    directory = get_cache_directory() / "core"
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as staging_directory:
            unpacked = Path(staging_directory, "core")
            downloads.retry_download(
                lambda: shutil.unpack_archive(_download_archive(staging_directory), unpacked),
                BUNDLE_URL,
                "Check the connection, or pass the directory of an unpacked bundle.",
            )
            if not directory.exists():  # Another process may have finished first.
                unpacked.rename(directory)
    return directory


def read_bundle(path: str | os.PathLike | None = None) -> list[CoreTask]:
    """Returns the tasks of the bundle in or under `path`. If None, downloads upstream's bundle."""
    root = _download_bundle() if path is None else resolve_source(path)
    patterns = ("core.yaml", "*/core.yaml", "*/*/core.yaml")
    candidates = (path for pattern in patterns for path in sorted(root.glob(pattern)))
    if (config_path := root if root.suffix == ".yaml" else next(candidates, None)) is None:
        hint = "Pass an unpacked eval bundle, or omit the directory to download upstream's."
        raise FileNotFoundError(f"There is no core.yaml in {root}. {hint}")
    directory, tasks = config_path.parent, []
    try:
        with (directory / "eval_meta_data.csv").open(encoding="utf-8-sig", newline="") as file:
            baselines = {row["Eval Task"]: row["Random baseline"] for row in csv.DictReader(file)}
        for entry in yaml.safe_load(config_path.read_bytes())["icl_tasks"]:
            label, task_type = entry["label"], entry["icl_task_type"]
            shot_count, baseline = entry["num_fewshot"][0], float(baselines[label]) / 100
            delimiter = entry.get("continuation_delimiter", " ")
            examples = _read_examples(directory / "eval_data" / entry["dataset_uri"], task_type)
            tasks.append(CoreTask(label, task_type, shot_count, delimiter, baseline, examples))
    except (LookupError, TypeError, yaml.YAMLError) as error:
        raise ValueError(f"{config_path} is invalid ({error!r}). Unpack it again.") from None
    return tasks


def _read_examples(path: Path, task_type: str) -> list[dict[str, Any]]:
    examples, fields = [], REQUIRED_FIELDS[task_type]
    for location, example in read_records(path):
        if not isinstance(example, dict) or fields - example.keys():
            raise ValueError(f"{location}, needs the fields {sorted(fields)}. Fix or remove it.")
        examples.append(example)
    if not examples:
        raise ValueError(f"{path} is empty. Unpack the bundle again.")
    random.Random(SHUFFLE_SEED).shuffle(examples)
    return examples
