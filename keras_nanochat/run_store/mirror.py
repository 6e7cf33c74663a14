"""A local working copy of a `gs://` directory, which fsspec keeps in step with the bucket."""

import atexit
import contextlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from keras_nanochat.utils.files import get_cache_directory

# The presence of such a file marks its directory as complete, so it is uploaded last and deleted
# first. Objects cannot be renamed atomically, as a local run's `model.partial` is.
COMPLETION_FILES = {"step_*": "run.json", "model": "training.json"}
FIRST_UPLOAD = "files/metrics.jsonl"  # of a checkpoint
LOCAL_PATTERNS = ("*.lock", "*.partial", "wandb")  # of names that are never uploaded

_open_mirrors: list["RemoteMirror"] = []


def get_remote_url(path: str | os.PathLike | None) -> str | None:
    """Returns the URL if `path` is in a bucket. `Path` has reduced "gs://" to "gs:/"."""
    parts = Path(path or "").parts
    return "gs://" + "/".join(parts[1:]) if parts[:1] == ("gs:",) else None


def find_mirror(directory: Path) -> "RemoteMirror | None":
    """Returns the open mirror whose working copy contains `directory`."""
    return next((m for m in _open_mirrors if directory.is_relative_to(m.directory)), None)


def get_local_path(path: str | os.PathLike) -> Path:
    """Returns the working copy if `path` is the URL of an open mirror, and otherwise `path`."""
    if url := get_remote_url(path):
        return next(mirror.directory for mirror in _open_mirrors if mirror.url == url)
    return Path(path).expanduser()


def format_path(path: Path) -> str:
    """Returns the URL of `path` if it is in a working copy, and otherwise `path`."""
    mirror = find_mirror(path)
    return str(path).replace(str(mirror.directory), mirror.url, 1) if mirror else str(path)


def upload_directory(directory: Path) -> None:
    """Uploads the changes of the working copy that contains `directory`, if there is one."""
    if mirror := find_mirror(directory):
        mirror.upload_changes()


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
    """Copies files between the directory at `url` and the local `directory`.

    Attributes:
        remote_names: The relative paths of all files at `url`, when it was listed.
    """

    def __init__(self, url: str, directory: Path) -> None:
        import fsspec

        self.url, self.directory = url, directory
        self.has_failed_upload = False
        self._versions: dict[str, tuple[int, int]] = {}  # of the files that both sides have
        try:
            self._filesystem, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except ImportError as error:
            raise ImportError(f"{url} needs `pip install gcsfs`, the `gcs` extra.") from error
        with self._wrap_errors("list"):
            paths = self._filesystem.find(self._root)
        names = (path.removeprefix(self._root + "/") for path in paths)
        self.remote_names = {n for n in names if not {"", ".."} & set(n.split("/"))}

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
        names = {
            path.as_posix()
            for path in paths
            if not any(Path(part).match(p) for part in path.parts for p in LOCAL_PATTERNS)
        }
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

    def has_remote_entry(self, path: Path) -> bool:
        """Returns whether the bucket had a file at or below the working copy's `path`."""
        return any((self.directory / name).is_relative_to(path) for name in self.remote_names)


def _create_working_copy() -> Path:
    (parent := get_cache_directory() / "remote").mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(dir=parent)).resolve()


@contextlib.contextmanager
def open_mirror(url: str, entries: Collection[str]) -> Iterator[RemoteMirror]:
    """Yields a mirror with `entries` downloaded. It is kept only after a failed upload."""
    directory, is_kept = _create_working_copy(), False
    try:
        mirror = RemoteMirror(url, directory)
        mirror.download_entries(entries)
        _open_mirrors.append(mirror)
        try:
            yield mirror
        finally:
            _open_mirrors.remove(mirror)
            is_kept = mirror.has_failed_upload
    finally:
        if not is_kept:
            shutil.rmtree(directory)


def download_run_model(url: str) -> Path:
    """Returns a local copy, deleted at exit, of a preset or of only a run's latest model."""
    directory = _create_working_copy()
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    mirror = RemoteMirror(url, directory)
    if not mirror.remote_names:
        raise FileNotFoundError(f"There are no files in {url}. Check the bucket and the path.")
    names = [name for name in mirror.remote_names if _is_complete(name, mirror.remote_names)]
    entries = ("model", "checkpoints", "base/model", "base/checkpoints")
    entry = next((e for e in entries if any(name.startswith(f"{e}/") for name in names)), ".")
    mirror.download_entries([entry, "speedrun.json"])
    return directory
