"""The names in a run directory, and the rules for recognizing runs and their checkpoints.

A checkpoint is a directory `step_N` with `state/` (Orbax), one `stream_K.npz` per corpus stream,
the vocabulary and copies of logs in `files/`, and the marker `run.json`. The marker is written last
and deleted first, so an incomplete checkpoint is never read, whenever a process is killed. `files/`
is created first and deleted last, so an incomplete checkpoint is still recognized.
"""

import contextlib
import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from keras_nanochat.utils.files import check_disk_space, delete_path

SETTINGS_FILE = "settings.json"
METRICS_FILE = "metrics.jsonl"
SCORES_FILE = "scores.json"
SPLITS_FILE = "splits.json"
REPORT_FILE = "report.html"
VOCABULARY_FILE = "vocabulary.tiktoken"
CHECKPOINTS_DIRECTORY = "checkpoints"
MODEL_DIRECTORY, PARTIAL_MODEL_DIRECTORY = "model", "model.partial"
TRAINING_FILE, ADAPTERS_FILE = "training.json", "adapters.lora.h5"  # in MODEL_DIRECTORY
# A speedrun pretrains in this subdirectory, and fine-tunes in its own directory.
SPEEDRUN_FILE, SPEEDRUN_BASE_DIRECTORY = "speedrun.json", "base"
# What a run replaces or deletes, besides its own checkpoints.
RUN_ENTRIES = (
    *(SETTINGS_FILE, METRICS_FILE, SCORES_FILE, SPLITS_FILE, REPORT_FILE, VOCABULARY_FILE),
    *(MODEL_DIRECTORY, PARTIAL_MODEL_DIRECTORY),
)
TEMPORARY_PATTERNS = ("*.lock", "*.partial")

FORMAT_VERSION = 1
MARKER_FILE = "run.json"
STEP_DIRECTORY_PATTERN = "step_" + "[0-9]" * 8
ENTRY_PATTERN = re.compile(r"files|state(\.orbax-.*)?|stream_\d+\.npz|run\.json(\.partial)?")
SUBCLASS_ARGUMENTS_KEY = "backbone arguments identity"  # in the marker's settings


def is_finished(directory: Path) -> bool:
    """Returns whether a run has its model, which gets its name only once it is complete."""
    return (directory / MODEL_DIRECTORY).exists()


def is_run_directory(directory: Path) -> bool:
    """Returns whether a training command or `speedrun` has started a run in `directory`."""
    checkpoint_log = f"{CHECKPOINTS_DIRECTORY}/{STEP_DIRECTORY_PATTERN}/files/{METRICS_FILE}"
    patterns = (SPEEDRUN_FILE, f"{MODEL_DIRECTORY}/{TRAINING_FILE}", checkpoint_log)
    try:
        if any(any(directory.glob(pattern)) for pattern in patterns):
            return True
        return "keras-nanochat" in json.loads((directory / SETTINGS_FILE).read_bytes())["versions"]
    except (OSError, ValueError, LookupError, TypeError):
        return False


def find_run_directory(path: str | os.PathLike) -> Path | None:
    """Returns the run directory if `path` is that directory, its model or a checkpoint."""
    directory = Path(path).expanduser()
    if directory.match(STEP_DIRECTORY_PATTERN):
        directory = directory.parent
    if directory.name in (MODEL_DIRECTORY, CHECKPOINTS_DIRECTORY):
        return next(filter(is_run_directory, (directory, directory.parent)), None)
    return directory if is_run_directory(directory) else None


def copy_entries(source: Path, target: Path, names: Iterable[str]) -> None:
    """Copies each of the relative paths `names` that `source` has and `target` lacks.

    Each copy appears atomically, and is writable even if `source` is read-only.
    """
    for name in names:
        if not (entry := source / name).exists() or (target / name).exists():
            continue
        paths = [path.relative_to(entry) for path in (entry, *entry.rglob("*")) if path.is_file()]
        paths = [path for path in paths if not is_temporary(path)]
        delete_path(partial_path := target / f"{name}.partial")
        byte_count = sum((entry / path).stat().st_size for path in paths)
        check_disk_space(target, byte_count, f"Copying {entry}", "Free disk space.")
        for path in paths:
            (partial_path / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(entry / path, partial_path / path)
        if paths:
            partial_path.rename(target / name)


def is_temporary(relative_path: Path) -> bool:
    """Returns whether `relative_path` is a lock or a part of an incomplete write."""
    return any(Path(x).match(p) for x in relative_path.parts for p in TEMPORARY_PATTERNS)


@contextlib.contextmanager
def wrap_checkpoint_errors(checkpoint: Path, filename: str) -> Iterator[None]:
    """Converts errors from reading `filename` to a ValueError that says how to recover."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"The checkpoint {checkpoint} is corrupt: {filename} is missing, truncated or invalid "
            f"({error!s:.300}). Copy the checkpoint again from its source, or move it elsewhere "
            "to continue from an earlier checkpoint, if there is one, or else from step 0."
        ) from error


def read_marker(checkpoint: Path) -> dict[str, Any]:
    """Returns a checkpoint's `step`, `total_steps`, `seconds`, `settings` and file `sizes`."""
    with wrap_checkpoint_errors(checkpoint, MARKER_FILE):
        marker = json.loads((checkpoint / MARKER_FILE).read_bytes())
        if (version := marker["format_version"]) <= FORMAT_VERSION:
            # Release 0.2.0 stored none of these, and 0.3.0 only the sizes of the logs.
            sizes = {f"files/{name}": size for name, size in marker.get("file_sizes", {}).items()}
            older = {"total_steps": marker["settings"]["updates"], "seconds": 0.0, "sizes": sizes}
            return older | marker | {"step": int(marker["step"])}
    raise ValueError(f"{checkpoint} is in format {version}. Upgrade keras_nanochat.")


def check_file_sizes(checkpoint: Path) -> None:
    """Raises `ValueError` unless each file of `checkpoint` has the size that was written."""
    for name, expected_size in read_marker(checkpoint)["sizes"].items():
        with wrap_checkpoint_errors(checkpoint, name):
            if (size := (checkpoint / name).stat().st_size) != expected_size:
                raise ValueError(f"it has {size} of {expected_size} bytes")


def is_intact(checkpoint: Path) -> bool:
    """Returns False if a file is missing or truncated, as after an interrupted upload."""
    try:
        check_file_sizes(checkpoint)
    except ValueError:
        return False
    return True


def list_checkpoints(directories: Iterable[Path]) -> list[Path]:
    """Returns the checkpoints in `directories` that have a marker, with the highest step first."""
    pattern = f"{STEP_DIRECTORY_PATTERN}/{MARKER_FILE}"
    candidates = [marker.parent for path in directories for marker in path.glob(pattern)]
    checkpoints = [p for p in candidates if (p / "state").is_dir() or (p / "files").is_dir()]
    return sorted(checkpoints, key=lambda path: path.name, reverse=True)


def find_latest_checkpoint(directories: Iterable[Path]) -> Path | None:
    """Returns the latest intact checkpoint, or else the latest one, whose reader then raises."""
    checkpoints = list_checkpoints(directories)
    return next(filter(is_intact, checkpoints), checkpoints[0] if checkpoints else None)


def is_own_checkpoint(directory: Path) -> bool:
    """Returns whether this package wrote `directory`, which may be an incomplete checkpoint."""
    if directory.is_symlink() or not directory.is_dir():
        return False
    names = [path.name for path in directory.iterdir()]
    if not names or ("files" in names and all(map(ENTRY_PATTERN.fullmatch, names))):
        return True
    try:
        read_marker(directory)
    except ValueError:
        return False
    return True
