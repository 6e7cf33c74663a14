"""Converts every kind of `data` argument to a local path. Remote data is kept in a cache."""

import functools
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import filelock
import fsspec
import huggingface_hub
from fsspec.utils import glob_translate

from keras_nanochat.data.discovery import data_files
from keras_nanochat.data.readers.files import create_temporary_file
from keras_nanochat.run_store.mirror import get_remote_url
from keras_nanochat.utils.downloads import TIMEOUT_SECONDS, retry_download
from keras_nanochat.utils.files import check_disk_space, get_cache_directory, write_atomically
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.logging import logger
from keras_nanochat.utils.processes import prefetch_map

if TYPE_CHECKING:
    import datasets
    import pandas

type DataSource = str | os.PathLike | datasets.Dataset | datasets.DatasetDict | pandas.DataFrame

DOWNLOAD_THREAD_COUNT = 4
MAX_LISTING_ATTEMPTS = 4  # A mistyped path can look like a dataset id, so this fails sooner.
MANIFEST_FILE, MANIFEST_FORMAT_VERSION = "manifest.json", 1
# The YAML file is the index of an evaluation bundle.
BUCKET_DATA = data_files.DataKind("data", (*data_files.CORPUS_SUFFIXES, ".yaml"))
_URL_PATTERN = re.compile(r"[a-z][a-z0-9]+://")
_DATASET_ID = r"\w[\w.-]*/\w[\w.-]*"
_HUB_URL_PATTERN = re.compile(rf"hf://(?:datasets/)?({_DATASET_ID})(?:@([^/]+))?(?:/(.*?))?/*")


class RemoteFile(NamedTuple):
    """A file's size, a value that changes with its contents, and a function that downloads it."""

    size: int
    version: str
    download: Callable[[Path], object]


type Listing = dict[Path, RemoteFile]  # by relative path


def is_table(value: object) -> bool:
    """Returns whether `value` is a DataFrame, `Dataset` or `DatasetDict`, without any import."""
    classes = (("pandas", "DataFrame"), ("datasets", "Dataset"), ("datasets", "DatasetDict"))
    return any(isinstance(value, getattr(sys.modules.get(m), name, ())) for m, name in classes)


def is_source(value: object) -> bool:
    """Returns whether `resolve_source` accepts the type of `value`."""
    return isinstance(value, str | os.PathLike) or is_table(value)


def get_source_name(data: object) -> str:
    """Returns the text that a run's settings store for `data`."""
    return os.fspath(data) if isinstance(data, str | os.PathLike) else f"<{type(data).__name__}>"


def resolve_source(data: DataSource) -> Path:
    """Returns a local file or directory with the contents of `data`.

    A local path is returned whether or not it exists. A URL, or a Hub dataset id as a
    `str`, is downloaded into the cache. A table is copied to JSONL, until the process exits.
    """
    if isinstance(data, str) and is_remote(data):
        return download_source(data)
    if isinstance(data, str | os.PathLike):
        url = get_remote_url(data)
        return download_source(url) if url else Path(data).expanduser()
    if not is_table(data):
        raise ValueError(
            f"data has the type {type(data).__name__}. Pass a path, a gs:// URL, a Hub dataset id, "
            "a pandas DataFrame, or a `datasets.Dataset` or `DatasetDict` that is not streaming."
        )
    with create_temporary_file(name := type(data).__name__, name) as root:
        tables = {root.with_suffix(".jsonl"): data}
        if isinstance(data, dict):
            root.mkdir()
            tables = {root / f"{split}.jsonl": table for split, table in data.items()}
        for path, table in tables.items():  # Unlike Arrow, JSONL accepts a column of mixed types.
            table.to_json(path, orient="records", lines=True, force_ascii=False, date_format="iso")
    return root if isinstance(data, dict) else path


def is_remote(source: str) -> bool:
    """Returns whether `source` is a URL, or is `owner/name` and cannot be a local path."""
    if _URL_PATTERN.match(source):
        return True
    path = Path(source)
    has_data_suffix = data_files.get_file_suffix(path) in data_files.CORPUS_SUFFIXES
    return bool(re.fullmatch(_DATASET_ID, source)) and not (path.parent.exists() or has_data_suffix)


def download_source(source: str) -> Path:
    """Returns an up-to-date local copy of the data files at `source`, which `is_remote`."""
    source = source.rstrip("/")
    is_hub = source.startswith("hf://") or not _URL_PATTERN.match(source)
    cache_directory = get_cache_directory() / "data" / compute_fingerprint([source.encode()])
    root = cache_directory / "files" / source.rpartition("/")[2]
    listing = _list_hub_files(source, cache_directory) if is_hub else _list_bucket_files(source)
    listing = {root / path: file for path, file in listing.items()}
    skipped: dict[Path, str] = {}
    if root not in listing:
        # A Hub repository often has the same data both as shards and in its original format.
        kind = data_files.CORPUS if is_hub else BUCKET_DATA
        sizes = {path: file.size for path, file in listing.items()}
        files, skipped = data_files.select_files(root, sizes, kind)
        if not (listing := {file: listing[file] for file in files}):
            raise FileNotFoundError(
                f"{source} has no data files. Check the path, and that it has "
                f"{', '.join(data_files.CORPUS_SUFFIXES)} files. "
                f"Skipped: {data_files.format_skipped(skipped, root) or 'nothing'}."
            )
    cache_directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache_directory / "lock"):
        _synchronize_files(source, cache_directory, listing)
        if root.is_dir():
            reasons = {str(path.relative_to(root)): reason for path, reason in skipped.items()}
            with write_atomically(root / data_files.SKIPPED_FILE) as temporary_path:
                temporary_path.write_text(json.dumps(reasons))
    return root


def _synchronize_files(source: str, directory: Path, listing: Listing) -> None:
    """Deletes the cached files that changed or are not in `listing`, and downloads the missing."""
    manifest_path = directory / MANIFEST_FILE
    versions = {str(path.relative_to(directory)): file.version for path, file in listing.items()}
    manifest = {"format_version": MANIFEST_FORMAT_VERSION, "source": source, "files": versions}
    if manifest_path.exists():
        for name, version in json.loads(manifest_path.read_text())["files"].items():
            if versions.get(name) != version:
                (directory / name).unlink(missing_ok=True)
    with write_atomically(manifest_path) as temporary_path:
        temporary_path.write_text(json.dumps(manifest))
    if not (missing_paths := [path for path in listing if not path.exists()]):
        return
    byte_count = sum(listing[path].size for path in missing_paths)
    hint = "Name a subdirectory of it, or set XDG_CACHE_HOME to a directory on a larger disk."
    check_disk_space(directory, byte_count, f"Downloading {source}", hint)
    logger.info(f"Downloading {byte_count / 1e6:,.1f} MB of {source} into {directory}.")

    def download_file(path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            download = functools.partial(listing[path].download, temporary_path)
            retry_download(download, f"{path.name} from {source}")
        return path

    paths = prefetch_map(download_file, missing_paths, DOWNLOAD_THREAD_COUNT, DOWNLOAD_THREAD_COUNT)
    for completed_count, path in enumerate(paths, 1):
        logger.info(f"Fetched {path.name} ({completed_count} of {len(missing_paths)}).")


def _list_bucket_files(url: str) -> Listing:
    try:
        if url.startswith(("http://", "https://")):
            raise ValueError("it is a web address")
        filesystem, root = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise ValueError(
            f"data={url} cannot be opened: {error}. Pass a local path, a Hub dataset as "
            "owner/name, or a gs:// URL, which needs the `gcs` extra."
        ) from None
    filesystem.invalidate_cache()
    hint = "Check the URL, the credentials and the network connection."
    entries = retry_download(lambda: filesystem.find(root, detail=True), url, hint)
    return {
        Path(name).relative_to(root): RemoteFile(
            info["size"],
            compute_fingerprint([json.dumps(info, default=str, sort_keys=True).encode()]),
            lambda path, name=name: filesystem.get_file(name, str(path)),  # type: ignore[misc]
        )
        for name, info in entries.items()
        if info["type"] == "file" and not name.endswith("/") and ".." not in Path(name).parts
    }


def _list_hub_files(source: str, cache: Path) -> Listing:
    url = source if source.startswith("hf://") else f"hf://datasets/{source}"
    if not (match := _HUB_URL_PATTERN.fullmatch(url)):
        raise ValueError(f"data={source} must have the form hf://datasets/owner/name[/directory].")
    repository, revision, subdirectory = match.groups("")
    hint = "Check the dataset id and the network connection. A gated dataset needs `hf auth login`."
    if url != source:
        hint = f"There is no file or directory {Path(source).absolute()} either. {hint}"
    info = retry_download(
        lambda: huggingface_hub.dataset_info(
            repository, revision=revision or None, timeout=TIMEOUT_SECONDS, files_metadata=True
        ),
        f"the Hub dataset {source}",
        hint,
        MAX_LISTING_ATTEMPTS,
    )

    def download_file(name: str, path: Path) -> None:
        # `local_dir` keeps a partial download for the next attempt, and is on the disk of `path`.
        staged_path = huggingface_hub.hf_hub_download(
            repository, name, repo_type="dataset", revision=info.sha, local_dir=cache / "staging"
        )
        Path(staged_path).replace(path)

    configs = info.card_data and info.card_data.to_dict().get("configs")
    patterns = {"**": ""} if subdirectory or not configs else _get_patterns(repository, configs)
    # The directory of a declared split assigns its files to it, whatever their names are.
    return {
        split / Path(file.rfilename).relative_to(subdirectory): RemoteFile(
            file.size or 0, str(file.blob_id), functools.partial(download_file, file.rfilename)
        )
        for file in info.siblings or ()
        for split in {s for p, s in patterns.items() if re.match(glob_translate(p), file.rfilename)}
        if Path(file.rfilename).is_relative_to(subdirectory)
    }


def _get_patterns(repository: str, configs: list[Mapping]) -> dict[str, str]:
    """Returns the file patterns of a dataset card's default configuration, with their splits."""
    defaults = [c for c in configs if c.get("default") or c.get("config_name") == "default"]
    if len(configs) > 1 and not defaults:
        raise ValueError(
            f"The Hub dataset {repository} has {len(configs)} configurations and no default. Pass "
            f"the directory or file of one, as hf://datasets/{repository}/PATH."
        )
    config = (defaults or configs)[0]
    # An entry is a pattern, or has a "split" and a "path".
    patterns, entries = {}, config.get("data_files") or "**"
    for entry in entries if isinstance(entries, list) else [entries]:
        paths, split = (entry, "") if isinstance(entry, str) else (entry["path"], entry["split"])
        for path in [paths] if isinstance(paths, str) else paths:
            pattern = Path(config.get("data_dir", ""), path).as_posix()
            patterns[pattern] = re.sub(r"\W", "_", str(split))
    return patterns
