"""Selects the data files of a directory, and gives the reason for skipping each other entry."""

import collections
import json
import mimetypes
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from keras_nanochat.run_store import layout
from keras_nanochat.utils.logging import log_once

SHARD_SUFFIXES, TEXT_SUFFIXES = (".parquet", ".arrow"), (".txt", ".md")
RECORD_FILE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", *SHARD_SUFFIXES)
CORPUS_SUFFIXES = TEXT_SUFFIXES + RECORD_FILE_SUFFIXES
MAX_PRINTED_NAMES = 10
# Leaving out more than both of these is an error.
MAX_UNUSED_FRACTION, MAX_UNUSED_BYTES = 0.2, 4096
SKIPPED_FILE = ".not_downloaded.json"  # In the copy of a remote directory: reasons by name.
# A directory that has all the entries of one of these sets is this package's output.
OUTPUT_MARKERS = (
    {layout.SPEEDRUN_FILE},
    {"sweep.json"},
    {layout.VOCABULARY_FILE},
    {layout.SETTINGS_FILE, layout.METRICS_FILE},
    {layout.SETTINGS_FILE, layout.CHECKPOINTS_DIRECTORY},
    {layout.MARKER_FILE, "state"},  # a checkpoint
    {"metadata.json", "config.json"},  # a preset
    {"tokenizer.json", "assets"},  # a tokenizer
)
# These are skipped where the output directory is the data directory itself.
OUTPUT_NAMES = {*layout.RUN_ENTRIES}.union(*OUTPUT_MARKERS) - {"assets", "state"}
_DOCUMENTATION_PATTERN = re.compile(
    r"(?i:(?<![a-z])readme(?![a-z])|^(licen[cs]es?|copying)\.)|(?<![A-Z])LICEN[CS]ES?(?![A-Z])"
)
# Written by `datasets`, LLaMA-Factory and Kaggle. A cache file repeats the rows of the dataset.
_METADATA_PATTERN = re.compile(
    r"dataset[-_](infos?|dict|metadata)\.json|cache-[0-9a-f]{16}\w*\.arrow"
)
# The data files below a path, and the reason for which each other entry is skipped.
type FileSelection = tuple[list[Path], dict[Path, str]]


class DataKind(NamedTuple):
    """The suffixes of a kind of data. `metadata_suffixes` are not data beside parquet or Arrow."""

    name: str
    suffixes: Sequence[str]
    metadata_suffixes: Sequence[str] = ()


CORPUS = DataKind("corpus", CORPUS_SUFFIXES, (*TEXT_SUFFIXES, ".jsonl", ".json", ".csv", ".tsv"))
CONVERSATIONS = DataKind("conversations", RECORD_FILE_SUFFIXES, (".csv", ".tsv"))


def get_file_suffix(path: PurePath) -> str:
    """Returns the lowercase suffix of `path`, ignoring a final `.gz`."""
    return PurePath(path.name.lower().removesuffix(".gz")).suffix


def scan_path(root: Path, kind: DataKind) -> FileSelection:
    """Applies `select_files` to the files below `root`. Raises an error if none is data."""
    if not root.exists():
        raise FileNotFoundError(f"Found no {kind.name} at {root}. Pass a file or directory.")
    if root.is_dir():
        files, skipped = _walk_directory(root)
        if (skipped_path := root / SKIPPED_FILE) in files:
            files.remove(skipped_path)
            skipped |= {root / k: v for k, v in json.loads(skipped_path.read_text()).items()}
        sizes = {file: file.stat().st_size if file.exists() else 0 for file in files}
        files, skipped_files = select_files(root, sizes, kind)
        skipped = dict(sorted((skipped | skipped_files).items()))
    elif get_file_suffix(root) in kind.suffixes:
        files, skipped = [root], {}
    else:
        files, skipped = [], {root: "unsupported format"}
    if not files:
        raise ValueError(
            f"{root} has no data files. Skipped: {format_skipped(skipped, root) or 'nothing'}. "
            f"Save the {kind.name} as {', '.join(kind.suffixes)} files, which may be gzipped."
        )
    if broken_link := next((file for file in files if not file.exists()), None):
        raise FileNotFoundError(
            f"{broken_link} is a broken link to {broken_link.readlink()}. Restore or remove it."
        )
    return files, skipped


def list_files(root: Path, kind: DataKind) -> list[Path]:
    """Returns the data files of `scan_path`, and logs the skipped ones."""
    files, skipped = scan_path(root, kind)
    if skipped:
        log_once(f"Skipped in {root}: {format_skipped(skipped, root)}.")
    return files


def select_files(root: Path, sizes: Mapping[Path, int], kind: DataKind) -> FileSelection:
    """Selects the data files among the keys of `sizes`. Raises `ValueError` if much is left out.

    An entry of `skipped` is a directory if everything below it is skipped for the same reason.
    """
    files = sorted(sizes)
    names_by_directory: dict[Path, set[str]] = collections.defaultdict(set)
    for file in files:
        for path in get_path_components(root, file):
            names_by_directory[path.parent].add(path.name)
    candidates, skipped = [], {}
    for file in files:
        if entry := _find_skipped_entry(root, file, names_by_directory, kind.suffixes):
            skipped[entry[0]] = entry[1]
        else:
            candidates.append(file)
    shards = (file for file in candidates if get_file_suffix(file) in SHARD_SUFFIXES)
    shard_directories = {directory for shard in shards for directory in shard.parents}
    unused = {path: reason for path, reason in skipped.items() if _may_be_data(root, path, reason)}
    for file in candidates:
        if file.parent in shard_directories and get_file_suffix(file) in kind.metadata_suffixes:
            skipped[file] = unused[file] = "metadata"
    selected_files = [file for file in candidates if file not in unused]
    if selected_files and (unused_bytes := sum(sizes[f] for f in unused)) > MAX_UNUSED_BYTES:
        fraction = unused_bytes / (unused_bytes + sum(sizes[file] for file in selected_files))
        if fraction > MAX_UNUSED_FRACTION:
            raise ValueError(
                f"{fraction:.0%} of the bytes in {root} would be skipped: "
                f"{format_skipped(unused, root)}. To use these files, save them as "
                f"{', '.join(kind.suffixes)} in a subdirectory with no parquet or Arrow file. "
                "Otherwise pass a file or directory that has only the data, or links to it."
            )
    return selected_files, skipped


def _may_be_data(root: Path, path: Path, reason: str) -> bool:
    """Returns whether a skipped file may be part of the dataset, unlike its README or an image."""
    is_media = str(mimetypes.guess_type(path.name)[0]).startswith(("image", "audio", "video"))
    is_nested_documentation = reason == "documentation" and path.parent != root
    return is_nested_documentation or (reason == "unsupported format" and not is_media)


def format_names(
    files: Sequence[Path], root: Path | None, max_names: int = MAX_PRINTED_NAMES
) -> str:
    """Returns up to `max_names` paths, relative to `root` where they are below it."""
    base = root and (root.parent if root in files or root.is_file() else root)
    names = [
        file.relative_to(base) if base and file.is_relative_to(base) else file
        for file in files[:max_names]
    ]
    remainder = f" and {len(files) - max_names:,} more" if len(files) > max_names else ""
    return ", ".join(map(str, names)) + remainder


def format_skipped(skipped: Mapping[Path, str], root: Path | None) -> str:
    """Returns the names of `skipped` grouped by reason, as in `a.pdf (unsupported format)`."""
    paths_by_reason = collections.defaultdict(list)
    for path, reason in skipped.items():
        paths_by_reason[reason].append(path)
    return "; ".join(
        f"{format_names(paths, root)} ({reason})" for reason, paths in paths_by_reason.items()
    )


def get_path_components(root: Path, file: Path) -> list[Path]:
    """Returns the paths from the child of `root` down to `file`."""
    return [*reversed(file.parents[: len(file.parts) - len(root.parts) - 1]), file]


def _is_hidden(name: str) -> bool:
    """Returns whether the operating system or an editor owns `name`. Office's start with `~$`."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "lost+found")


def _find_skipped_entry(
    root: Path, file: Path, names_by_directory: Mapping[Path, set[str]], suffixes: Collection[str]
) -> tuple[Path, str] | None:
    """Returns `file` or its outermost directory that is not data, and the reason."""
    for path in get_path_components(root, file):
        if _is_hidden(path.name):
            return path, "hidden"
        names = names_by_directory.get(path, set())
        directories = [names, names_by_directory[root]] if path.name in OUTPUT_NAMES else [names]
        if any(marker <= entries for marker in OUTPUT_MARKERS for entries in directories):
            return path, "run output"
    suffix = get_file_suffix(file)
    if suffix not in RECORD_FILE_SUFFIXES and _DOCUMENTATION_PATTERN.search(f"{file.stem}."):
        return file, "documentation"
    is_state = file.name == "state.json" and "dataset_info.json" in names_by_directory[file.parent]
    if is_state or _METADATA_PATTERN.fullmatch(file.name):
        return file, "metadata"
    return None if suffix in suffixes else (file, "unsupported format")


def _walk_directory(root: Path) -> FileSelection:
    """Returns the files below `root`, and skipped directories. Links are followed, but once."""
    files, skipped, visited = [], {}, set()
    pending = collections.deque([root])
    real_root = root.resolve()
    while pending:
        directory = pending.popleft()
        if (real_path := directory.resolve()) in visited or real_path in real_root.parents:
            skipped[directory] = "duplicate link"
            continue
        visited.add(real_path)
        for path in sorted(directory.iterdir()):
            if not path.is_dir():
                files.append(path)
            elif _is_hidden(path.name):
                skipped[path] = "hidden"
            elif path.is_symlink():  # Last, so that a directory keeps its real name.
                pending.append(path)
            else:
                pending.appendleft(path)
    return files, skipped
