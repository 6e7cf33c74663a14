"""The manifest of an exported directory, which identifies its files by their hashes.

An export is in another library's format, so its contents cannot show who wrote it. With hashes, a
file that was edited afterwards, such as a model card, is not overwritten either.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from keras_nanochat.formats.writing import staging

MANIFEST_FILE = "keras_nanochat_export.json"
MANIFEST_VERSION = 1


def compute_file_hash(path: Path) -> str:
    """Returns the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(path: Path) -> dict[str, str]:
    """Returns each file's hash by relative path. A missing or corrupt manifest lists no file."""
    try:
        manifest = json.loads(path.read_bytes())
        return dict(manifest["sha256"]) if manifest["format_version"] == MANIFEST_VERSION else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def _read_hashes(directory: Path) -> dict[Path, str]:
    """Returns the recorded hash of each listed file that is in `directory`."""
    hashes = read_manifest(directory / MANIFEST_FILE)
    paths = staging.list_files(directory) if hashes else []
    return {directory / p: hashes[p.as_posix()] for p in paths if p.as_posix() in hashes}


def list_exported_files(directory: Path) -> list[Path]:
    """Returns the manifest and the files that it lists, or an empty list if there is none."""
    paths = list(_read_hashes(directory))
    return [*paths, directory / MANIFEST_FILE] if paths else []


@contextlib.contextmanager
def stage_export(directory: Path) -> Iterator[Path]:
    """Yields an empty directory, whose files then replace any earlier export in `directory`."""
    hashes = _read_hashes(directory)
    own_paths = {path for path, digest in hashes.items() if compute_file_hash(path) == digest}
    own_paths.add(directory / MANIFEST_FILE)
    with staging.stage_files(directory, own_paths, own_paths) as staging_directory:
        yield staging_directory
        paths = staging.list_files(staging_directory)
        new_hashes = {p.as_posix(): compute_file_hash(staging_directory / p) for p in paths}
        manifest = {"format_version": MANIFEST_VERSION, "sha256": new_hashes}
        (staging_directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=2))
