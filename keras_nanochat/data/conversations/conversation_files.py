"""Finds and reads the files of a dataset of conversations."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from keras_nanochat.data.conversations.records import parse_conversations
from keras_nanochat.data.conversations.skipped_records import SkippedRecords
from keras_nanochat.data.discovery.data_files import (
    SHARD_SUFFIXES,
    FileSelection,
    format_skipped,
    get_file_suffix,
    scan_path,
)
from keras_nanochat.data.discovery.resolve import DataSource, get_source_name, resolve_source
from keras_nanochat.data.discovery.splits import DataSplits, assign_splits
from keras_nanochat.data.readers.records import RECORD_FILE_SUFFIXES, LocatedRecord, read_records


def find_conversation_files(path: str | os.PathLike) -> FileSelection:
    """Returns the files of every split, of which there is at least one, and the skipped ones."""
    root = Path(path).expanduser()
    if not root.exists():
        raise FileNotFoundError(f"There are no conversations at {root}. Pass a file or directory.")
    selection = scan_path(root, RECORD_FILE_SUFFIXES)
    if any(get_file_suffix(file) in SHARD_SUFFIXES for file in selection.files):
        # Beside shards, a spreadsheet is metadata.
        selection = scan_path(root, (*SHARD_SUFFIXES, ".jsonl", ".json"), RECORD_FILE_SUFFIXES)
    if not selection.files:
        skipped = selection.skipped and f" Skipped: {format_skipped(selection.skipped, root)}."
        raise ValueError(
            f"{root} has no conversations. They must be in {', '.join(RECORD_FILE_SUFFIXES)} "
            f"files.{skipped or ''}"
        )
    return selection


def find_conversation_splits(
    path: str | os.PathLike | None, validation_path: str | os.PathLike | None = None
) -> DataSplits:
    """Assigns the files at `path` to splits. `path` is None for conversations in memory."""
    (files, skipped), (validation_files, skipped_validation) = (
        FileSelection([], {}) if x is None else find_conversation_files(x)
        for x in (path, validation_path)
    )
    if path is None:
        return DataSplits(validation=validation_files, skipped=skipped_validation)
    splits = assign_splits(Path(path).expanduser(), files, validation_files)
    splits.check_training_files()
    return dataclasses.replace(splits, skipped=skipped | skipped_validation)


def read_conversations(
    files: Sequence[Path], skipped: SkippedRecords | None = None
) -> Iterator[LocatedRecord]:
    """Yields each record of `files` with its location. `skipped` receives unreadable lines."""
    for file in files:
        yield from read_records(file, skipped.add_invalid if skipped else None)


def check_conversations(data: DataSource, skip_invalid: bool | None = None) -> int:
    """Validates the conversations that `sft` would read, and returns the training split's count."""
    splits, skipped = find_conversation_splits(resolve_source(data)), SkippedRecords(skip_invalid)
    training_count, _ = (
        sum(1 for _ in parse_conversations(read_conversations(files, skipped), skipped))
        for files in (splits.train, splits.validation)
    )
    if not training_count:
        raise ValueError(f"{get_source_name(data)} has no conversations to train on.")
    return training_count
