"""Downloads upstream's pretraining shards."""

import os
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub

from keras_nanochat.run_store.mirror import get_remote_url
from keras_nanochat.utils.downloads import retry_download
from keras_nanochat.utils.files import check_disk_space
from keras_nanochat.utils.integers import check_range
from keras_nanochat.utils.logging import logger
from keras_nanochat.utils.prefetch import prefetch_map

CLIMBMIX = "karpathy/climbmix-400b-shuffle"
VALIDATION_SHARD = 6542  # The last index, so it sorts last in any subset of the shards.
# Upstream's approximate sizes of a shard: compressed, and as text.
SHARD_FILE_BYTES, SHARD_TEXT_BYTES = 100_000_000, 250_000_000


def download(
    out: str | os.PathLike, num_files: int = 8, num_workers: int = 4
) -> dict[str, str | int]:
    """Downloads shards of ClimbMix, upstream's pretraining corpus, from the Hugging Face Hub.

    A shard is renamed to its final path only when complete, and existing shards are skipped, so
    a second call resumes an interrupted download. Network and server errors are retried with
    exponential backoff.

    Args:
        out: The output directory, which can then be passed to `pretrain` as `data`.
        num_files: Number of training shards, of about 100 MB each, or -1 for all. The validation
            shard is always added.
        num_workers: Number of concurrent downloads.

    Returns:
        A dict with the output directory (`folder`), the number of requested shards including the
        validation shard (`shards`), and the number that this call downloaded (`fetched`).

    Example:
    ```python
    def download_and_pretrain():  # Calling this requires network access.
        summary = kn.download("climbmix", num_files=2)
        return kn.pretrain(summary["folder"], "runs/base", depth=4)
    ```
    """
    check_range("num_workers", num_workers, 1)
    directory = Path(out).expanduser()
    paths = list_shard_paths(directory, num_files)
    check_shard_space(paths)
    if missing_paths := [path for path in paths if not path.exists()]:
        # Validation first: after an interruption, no training shard can be mistaken for it.
        missing_paths.sort(key=lambda path: path != paths[-1])
        logger.info(f"Downloading {len(missing_paths):,} shards of {CLIMBMIX} into {directory}.")
    downloaded_paths = prefetch_map(download_shard, missing_paths, num_workers, num_workers)
    for completed_count, path in enumerate(downloaded_paths, 1):
        logger.info(f"Fetched {path.name} ({completed_count} of {len(missing_paths)}).")
    return {"folder": str(directory), "shards": len(paths), "fetched": len(missing_paths)}


def list_shard_paths(directory: Path, num_files: int) -> list[Path]:
    """Returns the paths of the first `num_files` training shards, and then the validation shard."""
    if url := get_remote_url(directory):
        raise ValueError(f"Shards cannot be downloaded into {url}. Use a local directory.")
    if not (num_files == -1 or 1 <= num_files <= VALIDATION_SHARD):
        raise ValueError(f"{num_files=} must be from 1 to {VALIDATION_SHARD}, or -1 for all.")
    indices = [*range(VALIDATION_SHARD if num_files == -1 else num_files), VALIDATION_SHARD]
    return [directory / f"shard_{index:05d}.parquet" for index in indices]


def check_shard_space(paths: Sequence[Path]) -> None:
    """Raises `OSError` if the disk is too small for those of the shards `paths` that are absent."""
    missing_count = sum(not path.exists() for path in paths)
    hint = "Free some space, choose a directory on another disk, or train on less data."
    operation = f"Downloading {missing_count:,} shards"
    check_disk_space(paths[0].parent, missing_count * SHARD_FILE_BYTES, operation, hint)


def download_shard(path: Path) -> Path:
    """Downloads the shard named `path.name` to `path` unless it exists, and returns `path`."""
    if not path.exists():
        retry_download(
            lambda: huggingface_hub.hf_hub_download(
                CLIMBMIX, path.name, repo_type="dataset", local_dir=path.parent
            ),
            f"{path.name} from {CLIMBMIX}",
            "Check the network connection and disk space, then retry. Completed shards are kept.",
        )
    return path
