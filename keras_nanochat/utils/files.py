"""File system helpers."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def get_cache_directory() -> Path:
    """Returns the directory for compiled functions and downloads."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "keras_nanochat"


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which replaces `path` if the block raises no error."""
    temporary_path = path.with_name(f"{path.name}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def delete_path(path: Path) -> None:
    """Deletes a file, a link or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def count_file_bytes(directory: Path, pattern: str) -> int:
    """Returns the total size of the files in `directory` that match the glob `pattern`."""
    return sum(path.stat().st_size for path in directory.glob(pattern) if path.is_file())


def find_existing_ancestor(path: Path) -> Path:
    """Returns `path` or its nearest parent that exists, which is on the disk that will hold it."""
    path = path.resolve()
    return next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())


def check_disk_space(directory: Path, byte_count: int, operation: str, hint: str) -> None:
    """Raises `OSError` unless `byte_count` bytes are free on the disk of `directory`."""
    if byte_count > (free_bytes := shutil.disk_usage(find_existing_ancestor(directory)).free):
        raise OSError(
            f"{operation} needs {byte_count / 1e9:,.2f} GB on the disk of {directory.absolute()}, "
            f"which has {free_bytes / 1e9:,.2f} GB free. {hint}"
        )
