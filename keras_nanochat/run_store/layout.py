"""The names in a run directory, and finding the training checkpoints among other files.

A checkpoint is a directory `step_N` with `state/` (Orbax), one `stream_K.npz` per corpus stream,
the vocabulary and copies of logs in `files/`, and the marker `run.json`. The marker is written last
and deleted first, so an incomplete checkpoint is never read, whenever a process is killed. `files/`
is created first and deleted last, so an incomplete checkpoint is still recognized.
"""

import contextlib
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
MARKER_FILE = "run.json"
STEP_DIRECTORY_PATTERN = "step_" + "[0-9]" * 8
ENTRY_PATTERN = re.compile(r"files|state(\.orbax-.*)?|stream_\d+\.npz|run\.json(\.partial)?")
SUBCLASS_ARGUMENTS_KEY = "backbone arguments identity"  # in the marker's settings
# A speedrun pretrains in this subdirectory, and fine-tunes in its own directory.
SPEEDRUN_FILE, SPEEDRUN_BASE_DIRECTORY = "speedrun.json", "base"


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


def find_latest_checkpoint(directories: Iterable[Path]) -> Path | None:
    """Returns the complete checkpoint with the highest step in any of `directories`."""
    pattern = f"{STEP_DIRECTORY_PATTERN}/{MARKER_FILE}"
    candidates = [marker.parent for path in directories for marker in path.glob(pattern)]
    checkpoints = [p for p in candidates if (p / "state").is_dir() or (p / "files").is_dir()]
    return max(checkpoints, key=lambda path: path.name, default=None)


def read_marker(checkpoint: Path) -> dict[str, Any]:
    """Returns a checkpoint's `step` and `settings`, and the keys that 0.2.0 did not write."""
    with wrap_checkpoint_errors(checkpoint, MARKER_FILE):
        marker = json.loads((checkpoint / MARKER_FILE).read_bytes())
        if (version := marker["format_version"]) <= FORMAT_VERSION:
            defaults = {"total_steps": marker["settings"]["updates"], "seconds": 0.0}
            return defaults | marker | {"step": int(marker["step"])}
    raise ValueError(
        f"{checkpoint} is in format {version}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade keras_nanochat."
    )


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
