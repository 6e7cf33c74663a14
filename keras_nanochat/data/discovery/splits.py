"""The rule that assigns files to the train, validation and test splits, for every command."""

import collections
import dataclasses
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from keras_nanochat.data.discovery import data_files
from keras_nanochat.data.discovery.climbmix import CORPORA
from keras_nanochat.data.discovery.data_files import format_names, format_skipped, get_file_suffix
from keras_nanochat.data.readers.files import get_uncompressed_size
from keras_nanochat.run_store.layout import SPLITS_FILE
from keras_nanochat.utils.files import write_atomically

SPLIT_BY_WORD = {  # It includes the words of Hugging Face's `datasets`, with their meanings.
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "tests", "testing", "holdout", "heldout"), "test"),
    **dict.fromkeys(("eval", "evals", "evaluation"), "test"),
}
# Where the components of a path have different labels, the first of these applies.
LABEL_PRECEDENCE = ("test", "validation", "train", "ambiguous")
HOLDOUT_FRACTION = 0.05
MAX_HOLDOUT_RECORDS = 2000
# A content hash, an index as in `-00000`, `-of-00008`, `_part3` and `7`, or a noun as in `_set`.
_SHARD_SUFFIX = (
    r"(?>[-_.][0-9a-f]{8,}(?![a-z])|(?:[-_. ]+(?:of|part|shard|chunk))?[-_. ]*\d+"
    r"|[-_. ]?(?:dataset|data|set|split)s?(?![a-z]))"
)


@dataclasses.dataclass(frozen=True)
class DataSplits:
    """The files of a dataset, by split.

    Attributes:
        root: The path that the user passed. Printed names are relative to it.
        train: Files to train on.
        validation: Files to validate on. Without a validation split these are the `test` files,
            and without those the files whose names are ambiguous.
        test: Files of the test split, which are never trained on.
        excluded: Other files, which are used for neither training nor validation.
        validation_is_fallback: Whether `validation` has test files or ambiguously named ones.
        holdout: Without `validation` files, a description of the part of `train` that validates.
        skipped: The files and directories that are not data, each with the reason.
        text_column: The column that the user named for the documents of a corpus.
        is_from_older_run: Whether to divide a corpus into the chunks of releases up to 0.3.0.
    """

    root: Path | None = None
    train: Sequence[Path] = ()
    validation: Sequence[Path] = ()
    test: Sequence[Path] = ()
    excluded: Sequence[Path] = ()
    validation_is_fallback: bool = False
    holdout: str | None = None
    skipped: Mapping[Path, str] = dataclasses.field(default_factory=dict)
    text_column: str | None = None
    is_from_older_run: bool = False

    def check_training_files(self) -> None:
        """Raises `ValueError` if no file is left for training."""
        if not self.train:
            names = format_names(sorted({*self.validation, *self.test, *self.excluded}), self.root)
            raise ValueError(
                f"{self.root} has no training data: every file is validation or test data "
                f"({names}). Add a train split, or pass a file directly as `data`, and not also "
                "as `val_data`, to train on it."
            )

    def count_files(self) -> dict[str, int]:
        """Returns nonzero counts by split or skip reason. Each file or directory is in one."""
        counts = collections.Counter(
            train_files=len(self.train),
            validation_files=len(self.validation),
            test_files=len(set(self.test) - set(self.validation)),
            excluded_files=len(self.excluded),
        )
        counts.update(f"skipped_{reason.replace(' ', '_')}" for reason in self.skipped.values())
        return dict(+counts)

    def format_summary(self) -> str:
        """Returns a heading and one line for each split that has data."""
        validation = format_names(self.validation, self.root)
        if self.validation_is_fallback:
            validation += " (there is no validation split)"
        rows = {
            "train": format_names(self.train, self.root),
            "validation": validation or (self.holdout and f"{self.holdout}, held out from train"),
            "test": format_names(self.test, self.root),
            "excluded": format_names(self.excluded, self.root, len(self.excluded)),
            "skipped": format_skipped(self.skipped, self.root),
        }
        lines = [f"  {split}: {names}" for split, names in rows.items() if names]
        return "\n".join([f"Splits of {self.root}:" if self.root else "Splits:", *lines])

    def save_json(self, directory: Path) -> None:
        """Writes `splits.json`, which lists every file."""
        keys = ("root", "train", "validation", "test", "excluded", "holdout")
        contents = {"format_version": 1} | {key: getattr(self, key) for key in keys}
        contents["skipped"] = {str(path): reason for path, reason in self.skipped.items()}
        with write_atomically(directory / SPLITS_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(contents, indent=2, default=os.fspath))


def find_splits(
    root: Path, kind: data_files.DataKind, validation_files: Sequence[Path] = ()
) -> DataSplits:
    """Assigns each data file, which is `root` itself or below it, to a split by its path.

    `validation_files` are passed by the user. They are never trained on, and no other file is used
    for validation. Raises `ValueError` if too much of the data has an ambiguous name.
    """
    files, skipped = data_files.scan_path(root, kind)
    reserved_paths = {file.resolve() for file in validation_files}
    groups = collections.defaultdict(list)
    labels = label_files(root, [*files, *skipped])
    # A link's label applies to its target. A link to a directory can lead to a link to a file.
    for paths in (skipped, files):
        targets = {path.resolve(): labels[path] for path in paths if labels[path] != "train"}
        for file in [file for file in files if targets and labels[file] == "train"]:
            real_paths = [path.resolve() for path in data_files.get_path_components(root, file)]
            ancestors = (ancestor for path in real_paths for ancestor in (path, *path.parents))
            labels[file] = next(filter(None, map(targets.get, ancestors)), "train")
    for file in files:
        if file.resolve() not in reserved_paths:
            groups[labels[file]].append(file)
    if groups["ambiguous"]:
        _check_ambiguous_fraction(root, groups["ambiguous"], files)
    validation = validation_files or groups["validation"]
    fallback = [] if validation else groups["test"] or groups["ambiguous"]
    validation = validation or fallback
    excluded = sorted({*groups["validation"], *groups["ambiguous"]} - set(validation))
    train, test = groups["train"], groups["test"]
    return DataSplits(root, train, validation, test, excluded, bool(fallback), skipped=skipped)


def label_files(root: Path, files: Sequence[Path]) -> dict[Path, str]:
    """Returns one of `LABEL_PRECEDENCE` for each file, from its path components below `root`."""
    if list(files) == [root]:
        return {root: "train"}
    components = {file: data_files.get_path_components(root, file) for file in files}
    labels = _label_names(itertools.chain(*components.values()))
    return {
        file: min(
            (labels[path] for path in paths if path in labels),
            key=LABEL_PRECEDENCE.index,
            default="train",
        )
        for file, paths in components.items()
    }


def has_validation_shard(files: Sequence[Path]) -> bool:
    """Returns whether `files` are numbered parquet shards whose last is not most of the data."""
    series = {(file.parent, re.sub(_SHARD_SUFFIX, "", _get_stem(file))) for file in files}
    if len(series) > 1 or {get_file_suffix(file) for file in files} != {".parquet"}:
        return False
    *sizes, last_size = map(get_uncompressed_size, files)
    is_upstream_split = files[-1].name == CORPORA["climbmix"].file_names[-1]
    return bool(sizes) and (is_upstream_split or last_size <= sum(sizes))


def find_named_split(directory: Path, split: str) -> list[Path]:
    """Returns the files of one split of a built-in task, which are only those named for it.

    `split` plus shard suffixes takes precedence, so that a variant such as `test_socratic.jsonl`
    is not mixed into `test.jsonl`.
    """
    paths = [
        path
        for path in sorted(directory.glob("[!.]*"))
        if path.is_dir() or get_file_suffix(path) in data_files.RECORD_FILE_SUFFIXES
    ]
    entries = [path for path in paths if _is_split_name(_get_stem(path), split)]
    entries = entries or [path for path, label in _label_names(paths).items() if label == split]
    files = [f for entry in entries for f in data_files.list_files(entry, data_files.CONVERSATIONS)]
    if split == "train":
        return [file for file, label in label_files(directory, files).items() if label == split]
    return files


def select_holdout_indices(record_count: int, min_count: int = 0) -> set[int]:
    """Returns deterministic indices of validation records, for data with no validation file."""
    count = max(min(int(HOLDOUT_FRACTION * record_count), MAX_HOLDOUT_RECORDS), min_count)
    return set(np.random.default_rng(0).choice(record_count, count, replace=False).tolist())


def _get_stem(path: Path) -> str:
    """Returns the lowercase name without a data suffix, as `my_test` for `MyTest.txt.gz`."""
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", path.name).lower().removesuffix(".gz")
    if (suffix := get_file_suffix(path)) in data_files.CORPUS_SUFFIXES:
        name = name.removesuffix(suffix)
    return re.sub("(h[eo]ld)[-_ ]out", r"\1out", name)


def _is_split_name(stem: str, word: str) -> bool:
    return bool(re.fullmatch(f"{word}{_SHARD_SUFFIX}*", stem))


def _get_name_patterns(stem: str) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields `(pattern, split)` for each split word, as `("wiki", "*"), "test"` for `wiki.test`."""
    words = re.findall(r"[^\W\d_]+", re.sub(_SHARD_SUFFIX, " ", stem))
    for index, word in enumerate(words):
        if word in SPLIT_BY_WORD:
            yield (*words[:index], "*", *words[index + 1 :]), SPLIT_BY_WORD[word]


def _label_names(paths: Iterable[Path]) -> dict[Path, str]:
    """Labels each path by its name and those of its siblings, unless they imply no split."""
    patterns = {path: list(_get_name_patterns(_get_stem(path))) for path in dict.fromkeys(paths)}
    sibling_splits = collections.defaultdict(set)
    for path, path_patterns in patterns.items():
        for pattern, split in path_patterns:
            sibling_splits[path.parent, pattern].add(split)
    labels = {}
    for path in filter(patterns.get, patterns):
        splits = [s for word, s in SPLIT_BY_WORD.items() if _is_split_name(_get_stem(path), word)]
        splits += [
            split
            for pattern, split in patterns[path]
            if {"train"} < sibling_splits[path.parent, pattern]  # `train` and another split
        ]
        if splits:
            labels[path] = min(splits, key=LABEL_PRECEDENCE.index)
        elif any(split != "train" for _, split in patterns[path]):
            labels[path] = "ambiguous"
    return labels


def _check_ambiguous_fraction(
    root: Path, ambiguous_files: Sequence[Path], files: Sequence[Path]
) -> None:
    sizes = {file: get_uncompressed_size(file) for file in files}
    ambiguous_size, total_size = sum(sizes[file] for file in ambiguous_files), sum(sizes.values())
    if ambiguous_size > data_files.MAX_UNUSED_FRACTION * total_size:
        raise ValueError(
            f"The split of {ambiguous_size / total_size:.0%} of the data in {root} is ambiguous: "
            f"{format_names(ambiguous_files, root)}. Each path contains a word such as dev, test "
            "or eval, but is not the name of a split. To train on these files, remove that "
            "word or move them into a subdirectory named train. To keep them out of training, "
            "move them into one named validation or test, or pass them to sft as --val-data."
        )
