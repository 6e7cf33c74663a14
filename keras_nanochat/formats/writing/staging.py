"""Writing a set of files without replacing another program's, and without losing any on failure."""

import contextlib
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

STAGING_PREFIX = ".saving"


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
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=directory, prefix=STAGING_PREFIX) as name:
            try:
                yield Path(name)
            except OSError as error:
                is_nested = directory.name.startswith(STAGING_PREFIX)
                if error.errno is None or is_nested:
                    raise
                message = f"Could not save to {directory}: {error.strerror}."
                raise OSError(error.errno, f"{message} Its files are unchanged.") from error
            moves = {directory / path: name / path for path in list_files(Path(name))}
            check_replaceable(moves, own_paths)
            for target in moves:  # Unlike a rename, this needs disk space, so it comes first.
                target.parent.mkdir(parents=True, exist_ok=True)
            for target, source in moves.items():
                source.replace(target)
        for path in set(superseded_paths) - moves.keys():
            path.unlink(missing_ok=True)
    finally:
        if is_new:
            with contextlib.suppress(OSError):  # It fails unless the directory is empty.
                directory.rmdir()
