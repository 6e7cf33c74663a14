"""Finds and reads the files of a dataset of conversations."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from keras_nanochat.data.conversations.records import SkippedRecords, parse_conversations
from keras_nanochat.data.discovery.data_files import CONVERSATIONS, scan_path
from keras_nanochat.data.discovery.resolve import DataSource, get_source_name, resolve_source
from keras_nanochat.data.discovery.splits import DataSplits, find_splits
from keras_nanochat.data.readers.records import LocatedRecord, read_records


def find_conversation_splits(path: Path | None, validation_path: Path | None = None) -> DataSplits:
    """Assigns the files at `path` to splits. `path` is None for conversations in memory."""
    files, skipped = scan_path(validation_path, CONVERSATIONS) if validation_path else ([], {})
    if path is None:
        return DataSplits(validation=files, skipped=skipped)
    splits = find_splits(path, CONVERSATIONS, files)
    splits.check_training_files()
    return dataclasses.replace(splits, skipped={**splits.skipped, **skipped})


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
