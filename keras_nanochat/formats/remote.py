"""Downloads of `hf://`, `kaggle://` and `gs://` handles."""

import functools
import glob
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import kagglehub
from huggingface_hub import hf_hub_download, snapshot_download

from keras_nanochat.formats.upstream import STEP_FILE_PATTERN
from keras_nanochat.run_store import mirror
from keras_nanochat.utils.downloads import retry_download

# Weights are downloaded on demand: a repository may contain many steps, stages and formats.
METADATA_PATTERNS = ("*.json", "*.tiktoken", "*.jinja")
HANDLE_HINT = "Check the name and the connection, and log in if the model is private."


def download_preset(handle: str) -> tuple[Path, Callable[[Path], Path]]:
    """Returns the local path of `handle`, and a function that downloads weights below it."""
    scheme, name = handle.split("://", 1)
    if scheme == "hf":
        return _download_from_hub(handle, name.strip("/").split("/"))
    if scheme == "kaggle":
        directory = retry_download(lambda: kagglehub.model_download(name), handle, HANDLE_HINT)
        return Path(directory), Path
    if url := mirror.get_remote_url(handle):
        return mirror.download_run_model(url), Path
    raise ValueError(f"{handle} has an unknown scheme. Use hf://, kaggle://, gs:// or a directory.")


def _download_from_hub(handle: str, parts: list[str]) -> tuple[Path, Callable[[Path], Path]]:
    repository, subpath = "/".join(parts[:2]), PurePosixPath(*parts[2:])
    if ".." in parts:
        raise ValueError(f"{handle} contains `..`. Use hf://OWNER/REPOSITORY[/SUBDIRECTORY].")
    subdirectory = subpath.parent if STEP_FILE_PATTERN.fullmatch(subpath.name) else subpath
    prefix = PurePosixPath(glob.escape(str(subdirectory)))
    # Upstream's layout has the tokenizer outside the checkpoint's directory.
    patterns = [*(str(prefix / pattern) for pattern in METADATA_PATTERNS), "*tokenizer.pkl"]
    root = Path(
        retry_download(
            lambda: snapshot_download(repository, allow_patterns=patterns), handle, HANDLE_HINT
        )
    )
    if not (root / subdirectory).is_dir():
        raise ValueError(f"{handle} contains no model and no tokenizer. Check its path.")

    def fetch_file(path: Path) -> Path:
        filename = path.relative_to(root).as_posix()
        # The name of a snapshot directory is its commit hash.
        download: Callable[..., object] = functools.partial(hf_hub_download, filename=filename)
        if not path.suffix:  # the directory of a training checkpoint's arrays
            pattern = f"{glob.escape(filename)}/*"
            download = functools.partial(snapshot_download, allow_patterns=[pattern])
        description = f"hf://{repository}/{filename}"
        retry_download(lambda: download(repository, revision=root.name), description)
        return path

    return root / subpath, fetch_file
