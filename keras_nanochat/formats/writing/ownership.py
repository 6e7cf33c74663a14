"""Writing files without replacing another program's, and without losing any on failure.

In every release, a file in one of Keras's formats has a marker in its contents. An export is in
another library's format, so a manifest lists its files. The manifest's hashes also protect a file
that was edited afterwards, such as a model card.
"""

import contextlib
import hashlib
import json
import os
import tempfile
import zipfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import h5py

from keras_nanochat.formats.keras_preset import VOCABULARY_FILE, read_json, read_shard_paths

STAGING_PREFIX = ".saving"
# Config keys of the backbone and of the tokenizer, which subclasses and containers also store.
CONFIG_MARKERS = (b'"value_gate_channels"', b'"special_token_names"')
WEIGHTS_MARKER = "/nanochat_"  # HDF5 keys derive from the class names of layers.
LORA_ATTRIBUTES = {"format_version", "rank", "layers"}
# Each config of a preset, and the files that are written with it.
PRESET_FILES = {
    "config.json": ["metadata.json"],
    "task.json": ["task.weights.h5"],
    "preprocessor.json": [],
    "tokenizer.json": [f"assets/tokenizer/{VOCABULARY_FILE}"],
}
EXPORT_MANIFEST_FILE, MANIFEST_VERSION = "keras_nanochat_export.json", 1


def resolve_output_path(path: str | os.PathLike) -> Path:
    """Expands `~` in a local path, and rejects a URL, which `Path` would treat as relative."""
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is not a local path. Save to a local path, and upload the files.")
    return Path(path).expanduser()


def check_replaceable(paths: Iterable[Path], own_paths: Collection[Path]) -> None:
    """Raises FileExistsError if any of `paths` has content and is not among `own_paths`."""
    conflicts = [
        path
        for path in sorted(paths)
        if path not in own_paths and path.exists() and (path.is_dir() or path.stat().st_size)
    ]
    if conflicts:
        raise FileExistsError(
            f"Saving would overwrite {', '.join(map(str, conflicts))}, which keras_nanochat did "
            "not write in this format, or which changed since. Nothing was written. Choose "
            "another path, or move or delete the existing files."
        )


def list_files(directory: Path) -> list[Path]:
    """Returns the files under `directory`, relative to it."""
    return sorted(path.relative_to(directory) for path in directory.rglob("*") if path.is_file())


@contextlib.contextmanager
def stage_files(
    directory: Path, own_paths: Collection[Path] = (), superseded_paths: Collection[Path] = ()
) -> Iterator[Path]:
    """Yields an empty directory, whose files move to `directory` if the block raises no error.

    Args:
        directory: The output directory, which is created if necessary.
        own_paths: The existing files that may be replaced. Any other raises FileExistsError.
        superseded_paths: The existing files to delete unless they are replaced. The block may
            add to this collection.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory, prefix=STAGING_PREFIX) as name:
        yield Path(name)
        moves = {directory / path: name / path for path in list_files(Path(name))}
        check_replaceable(moves, own_paths)
        for target in moves:  # Unlike a rename, this needs disk space, so it comes first.
            target.parent.mkdir(parents=True, exist_ok=True)
        for target, source in moves.items():
            source.replace(target)
    for path in set(superseded_paths) - moves.keys():
        path.unlink(missing_ok=True)


def _has_marker(path: Path) -> bool:
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            is_lora_file = file.attrs.keys() >= LORA_ATTRIBUTES
            return is_lora_file or bool(file.visit(lambda key: WEIGHTS_MARKER in key or None))
    if path.name.endswith("weights.json"):
        return any(WEIGHTS_MARKER in key for key in read_json(path, "weight_map"))
    config = (zipfile.Path(path, "config.json") if path.suffix == ".keras" else path).read_bytes()
    return b'"registered_name"' in config and any(key in config for key in CONFIG_MARKERS)


def find_own_files(path: Path) -> set[Path]:
    """Returns `path` and the files that belong to it, or no file if it has no marker."""
    try:
        if not _has_marker(path):
            return set()
        if path.name.endswith("weights.json"):
            return {path, *read_shard_paths(path)}
    except (OSError, RuntimeError, ValueError, zipfile.BadZipFile):  # It is absent or corrupt.
        return set()
    paths = {path, *(path.parent / name for name in PRESET_FILES.get(path.name, ()))}
    if path.name == "config.json":
        shard_paths = find_own_files(path.with_name("model.weights.json"))
        paths |= shard_paths or {path.with_name("model.weights.h5")}
    return paths


def compute_file_hash(path: Path) -> str:
    """Returns the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_export_manifest(path: Path) -> dict[str, str]:
    """Returns each file's hash by relative path. A missing or corrupt manifest lists no file."""
    try:
        manifest = json.loads(path.read_bytes())
        return dict(manifest["sha256"]) if manifest["format_version"] == MANIFEST_VERSION else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def write_export_manifest(directory: Path) -> None:
    """Records the hash of every other file in `directory`."""
    names = (path.as_posix() for path in list_files(directory))
    hashes = {x: compute_file_hash(directory / x) for x in names if x != EXPORT_MANIFEST_FILE}
    manifest = {"format_version": MANIFEST_VERSION, "sha256": hashes}
    (directory / EXPORT_MANIFEST_FILE).write_text(json.dumps(manifest, indent=2))


@contextlib.contextmanager
def stage_export(directory: Path) -> Iterator[Path]:
    """Yields an empty directory, whose files then replace an earlier export's unedited ones."""
    hashes = read_export_manifest(manifest_path := directory / EXPORT_MANIFEST_FILE)
    names = (path.as_posix() for path in list_files(directory)) if hashes else ()
    paths = {directory / name: hashes[name] for name in names if name in hashes}
    own_paths = {manifest_path, *(p for p, x in paths.items() if compute_file_hash(p) == x)}
    with stage_files(directory, own_paths, own_paths) as staging_directory:
        yield staging_directory
        write_export_manifest(staging_directory)
