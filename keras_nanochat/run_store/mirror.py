"""Output directories that may be in a bucket, and the local working copies of those that are."""

import atexit
import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from keras_nanochat.run_store import layout
from keras_nanochat.utils.files import get_cache_directory

# The presence of such a file marks its directory as complete, so it is uploaded last and deleted
# first. Objects cannot be renamed atomically, as a local run's `model.partial` is.
COMPLETION_FILES = {
    layout.STEP_DIRECTORY_PATTERN: layout.MARKER_FILE,
    layout.MODEL_DIRECTORY: layout.TRAINING_FILE,
}
FIRST_UPLOAD = f"files/{layout.METRICS_FILE}"  # of a checkpoint


def get_remote_url(path: str | os.PathLike | None) -> str | None:
    """Returns the URL if `path` is in a bucket. `Path` has reduced "gs://" to "gs:/"."""
    parts = Path(path or "").parts
    return "gs://" + "/".join(parts[1:]) if parts[:1] == ("gs:",) else None


def _is_complete(name: str, names: Collection[str]) -> bool:
    """Returns False if the file `name` is in a directory that lacks its completion file."""
    return all(
        str(parent / completion_file) in names
        for parent in PurePosixPath(name).parents
        for pattern, completion_file in COMPLETION_FILES.items()
        if parent.match(pattern)
    )


def _sort_for_upload(names: Collection[str]) -> list[str]:
    """Puts top-level files first, since they identify the run, and completion files last."""
    last_names = COMPLETION_FILES.values()
    return sorted(names, key=lambda n: (PurePosixPath(n).name in last_names, "/" in n, n))


class RemoteMirror:
    """Copies files between the directory at `url` and a new local directory of the same name.

    Attributes:
        directory: The working copy, which is the only entry of a temporary directory.
        remote_names: The relative paths of all files at `url`, when it was listed.
    """

    def __init__(self, url: str) -> None:
        import fsspec

        self.url, self.has_failed_upload = url, False
        self._versions: dict[str, tuple[int, int]] = {}  # of the files that both sides have
        self._filesystem, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        with self._wrap_errors("list"):
            paths = self._filesystem.find(self._root)
        names = (path.removeprefix(self._root + "/") for path in paths)
        self.remote_names = {n for n in names if not {"", ".."} & set(n.split("/"))}
        (parent := get_cache_directory() / "remote").mkdir(parents=True, exist_ok=True)
        name = PurePosixPath(url).name.replace("..", "_")
        self.directory = Path(tempfile.mkdtemp(dir=parent), name).resolve()
        self.directory.mkdir()

    @contextlib.contextmanager
    def _wrap_errors(self, action: str, advice: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each file system has its own exception classes.
            raise OSError(
                f"Could not {action} {self.url}: {error!s:.300}\nCheck the bucket's name, your "
                f"permissions and the connection.{advice}"
            ) from error

    def _get_version(self, name: str) -> tuple[int, int]:
        status = (self.directory / name).stat()
        return status.st_size, status.st_mtime_ns

    def download_entries(self, entries: Collection[str]) -> None:
        """Copies the complete files below the relative paths `entries` to the working copy."""
        for name in sorted(self.remote_names):
            parents = PurePosixPath(name).parents
            if name not in entries and not any(str(parent) in entries for parent in parents):
                continue
            if _is_complete(name, self.remote_names):
                (path := self.directory / name).parent.mkdir(parents=True, exist_ok=True)
                with self._wrap_errors("download from"):
                    self._filesystem.get_file(f"{self._root}/{name}", str(path))
                self._versions[name] = self._get_version(name)
            elif any(f"{parent}/{FIRST_UPLOAD}" in self.remote_names for parent in parents):
                self._versions[name] = 0, 0  # The next upload deletes this interrupted one.

    def upload_changes(self) -> None:
        """Uploads new and changed files, and then deletes those that the working copy deleted."""
        paths = (p.relative_to(self.directory) for p in self.directory.rglob("*") if p.is_file())
        names = {p.as_posix() for p in paths if not (layout.is_temporary(p) or "wandb" in p.parts)}
        advice = f" The run's files are in {self.directory}: pass that as resume_from."
        self.has_failed_upload = True
        with self._wrap_errors("write to", advice):
            for name in _sort_for_upload([name for name in names if _is_complete(name, names)]):
                if (version := self._get_version(name)) != self._versions.get(name):
                    self._upload_file(name, version[0])
                    self._versions[name] = version
            for name in reversed(_sort_for_upload(self._versions.keys() - names)):
                self._filesystem.rm_file(f"{self._root}/{name}")
                del self._versions[name]
        self.has_failed_upload = False

    def _upload_file(self, name: str, size: int) -> None:
        """Copies the first `size` bytes, because training may be appending to the file."""
        with (
            (self.directory / name).open("rb") as source,
            self._filesystem.open(f"{self._root}/{name}", "wb") as target,
        ):
            while block := source.read(min(size - source.tell(), 2**24)):
                target.write(block)


@dataclasses.dataclass(frozen=True)
class Location(os.PathLike):
    """A local `path`, which is in the working copy of `mirror` if it stands for a URL."""

    path: Path
    mirror: RemoteMirror | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.path / name, self.mirror)

    def __str__(self) -> str:
        """Returns the URL or the path that the user knows."""
        if self.mirror is None:
            return str(self.path)
        return str(self.path).replace(str(self.mirror.directory), self.mirror.url, 1)

    def upload_changes(self) -> None:
        """Uploads the changes of the working copy, if there is one."""
        if self.mirror:
            self.mirror.upload_changes()

    def reject_existing_entries(self, entries: Collection[str]) -> None:
        """Raises `FileExistsError` if one of `entries` exists, locally or in the bucket."""
        mirror = self.mirror
        remote_paths = [mirror.directory / name for name in mirror.remote_names] if mirror else []
        existing = [
            path.name
            for path in (self.path / name for name in entries)
            if path.exists() or any(remote.is_relative_to(path) for remote in remote_paths)
        ]
        if existing:
            raise FileExistsError(
                f"out={self} holds {', '.join(existing)}, which this run did not write and would "
                "replace. Use a new or empty directory."
            )


@contextlib.contextmanager
def open_location(path: str | os.PathLike, entries: Collection[str] = ()) -> Iterator[Location]:
    """Yields the location of `path`. From a bucket, it downloads a run's files and `entries`.

    The working copy is deleted afterwards, unless an upload has failed.
    """
    if isinstance(path, Location) or not (url := get_remote_url(path)):
        yield path if isinstance(path, Location) else Location(Path(path).expanduser())
        return
    mirror = RemoteMirror(url)
    try:
        mirror.download_entries([*layout.RUN_ENTRIES, layout.CHECKPOINTS_DIRECTORY, *entries])
        yield Location(mirror.directory, mirror)
    finally:
        if not mirror.has_failed_upload:
            shutil.rmtree(mirror.directory.parent)


def download_run_model(url: str) -> Path:
    """Returns a local copy, deleted at exit, of a preset or of only a run's latest model."""
    mirror = RemoteMirror(url)
    atexit.register(shutil.rmtree, mirror.directory.parent, ignore_errors=True)
    if not mirror.remote_names:
        raise FileNotFoundError(f"There are no files in {url}. Check the bucket and the path.")
    names = [name for name in mirror.remote_names if _is_complete(name, mirror.remote_names)]
    entries = [layout.MODEL_DIRECTORY, layout.CHECKPOINTS_DIRECTORY]
    entries += [f"{layout.SPEEDRUN_BASE_DIRECTORY}/{entry}" for entry in entries]
    entry = next((e for e in entries if any(name.startswith(f"{e}/") for name in names)), ".")
    mirror.download_entries([entry, layout.SPEEDRUN_FILE])
    return mirror.directory
