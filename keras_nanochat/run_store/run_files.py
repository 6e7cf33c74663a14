"""The files of a run directory: which ones a run may replace, and what an earlier run stored."""

import contextlib
import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from keras_nanochat import backends
from keras_nanochat.config.commands.run import RunSettings
from keras_nanochat.data.discovery.splits import SPLITS_FILE
from keras_nanochat.formats.keras_preset import VOCABULARY_FILE
from keras_nanochat.run_store import layout, report
from keras_nanochat.run_store import mirror as remote_storage

TRAINING_FILE = "training.json"  # in the finished model, beside the preset's own files
# What a run replaces or deletes. It only adds files to `tensorboard/` and `profile/`.
RUN_ENTRIES = (
    report.SETTINGS_FILE,
    report.SCORES_FILE,
    SPLITS_FILE,
    VOCABULARY_FILE,
    "metrics.jsonl",
    "report.html",
    "model",
    "model.partial",
)


def _is_run_directory(directory: Path) -> bool:
    """Returns whether a command of this package, in any release, has trained in `directory`."""
    if (directory / "model" / TRAINING_FILE).exists():
        return True
    if (directory / layout.SPEEDRUN_FILE).exists():
        return True
    checkpoint = layout.find_latest_checkpoint([directory / "checkpoints"])
    if checkpoint and (checkpoint / "files" / VOCABULARY_FILE).exists():
        return True
    try:
        versions = json.loads((directory / report.SETTINGS_FILE).read_bytes())["versions"]
        return "keras-nanochat" in versions
    except (OSError, ValueError, LookupError, TypeError):
        return False


def reject_existing_entries(directory: Path, entries: Collection[str]) -> None:
    """Raises `FileExistsError` if one of `entries` is in `directory`, or in its bucket."""
    mirror = remote_storage.find_mirror(directory)
    paths = [directory / name for name in entries]
    existing = [p.name for p in paths if p.exists() or (mirror and mirror.has_remote_entry(p))]
    if existing:
        raise FileExistsError(
            f"out={remote_storage.format_path(directory)} holds {', '.join(existing)}, which "
            "this run did not write and would replace. Use a new or empty directory."
        )


def check_output_directory(directory: Path) -> None:
    """Raises `FileExistsError` if a run in `directory` would replace files that no run wrote."""
    entries = set(RUN_ENTRIES)
    if (directory / "assets" / "tokenizer" / VOCABULARY_FILE).exists():
        entries.remove(SPLITS_FILE)  # The `tokenizer` command wrote it.
    try:
        reject_existing_entries(directory, sorted(entries))
    except FileExistsError:  # Checked second, because another process may be starting the run.
        if not _is_run_directory(directory):
            raise


def open_buckets(
    stack: contextlib.ExitStack, paths: Iterable[Path | None], entries: Collection[str] = ()
) -> None:
    """Downloads the run's files and `entries` from each of `paths` that is in a bucket."""
    for url in dict.fromkeys(filter(None, map(remote_storage.get_remote_url, paths))):
        if backends.distributed.get_process_count() > 1:
            raise ValueError(
                f"Several processes cannot use {url}, because each would have its own working "
                "copy. Mount the bucket on every host with gcsfuse, and pass that directory."
            )
        stack.enter_context(
            remote_storage.open_mirror(url, [*RUN_ENTRIES, "checkpoints", *entries])
        )


def get_local_directories(settings: RunSettings) -> tuple[Path, Path | None]:
    """Returns `out` and `resume_from`, or their working copies if they are in a bucket."""
    resume_from = settings.resume_from and remote_storage.get_local_path(settings.resume_from)
    return remote_storage.get_local_path(settings.out), resume_from or None


def find_finished_directory(settings: RunSettings) -> Path | None:
    """Returns `out` or else `resume_from`, if its run is finished."""
    return next((d for d in get_local_directories(settings) if d and (d / "model").exists()), None)


def find_resume_checkpoint(settings: RunSettings) -> Path | None:
    """Returns the latest checkpoint in `out`, `resume_from` and `scratch`."""
    directories = [d / "checkpoints" for d in get_local_directories(settings) if d]
    scratch = [Path(settings.scratch).expanduser()] if settings.scratch else []
    return layout.find_latest_checkpoint(directories + scratch)


def read_saved_settings(settings: RunSettings) -> dict[str, Any]:
    """Returns the resume config of the run that `settings` continues, or {} for a new run.

    Call it inside `set_up_run`. `identity.has_identity` is false for what release 0.2.0 stored.
    """
    if directory := find_finished_directory(settings):
        path = directory / "model" / TRAINING_FILE
        if not path.exists():
            raise FileExistsError(f"{path.parent} exists without {path.name}. Use another out.")
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{path} is truncated or invalid ({error}), so the finished run cannot be compared "
                "with this one. Copy it again, or use another out. The model still loads."
            ) from error
    checkpoint = find_resume_checkpoint(settings)
    return layout.read_marker(checkpoint)["settings"] if checkpoint else {}
