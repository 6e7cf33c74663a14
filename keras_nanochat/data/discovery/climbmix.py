"""The built-in corpora, ClimbMix and TinyStories, whose shards are on the Hugging Face Hub.

`download` fetches shards in advance. `plan_shards` fetches each one when it is first read.
"""

import contextlib
import dataclasses
import json
import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
from huggingface_hub import hf_hub_download

from keras_nanochat.data.readers.chunks import CorpusChunk, split_into_chunks
from keras_nanochat.run_store.mirror import get_remote_url
from keras_nanochat.utils.downloads import MAX_OUTAGE_ATTEMPTS, retry_download
from keras_nanochat.utils.files import check_disk_space, write_atomically
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.integers import check_range
from keras_nanochat.utils.logging import logger
from keras_nanochat.utils.processes import prefetch_map

CLIMBMIX = "karpathy/climbmix-400b-shuffle"
VALIDATION_SHARD = 6542  # The last index, so it sorts last in any subset of the shards.
# Upstream's approximate sizes of a shard: compressed, and as text.
SHARD_FILE_BYTES, SHARD_TEXT_BYTES = 100_000_000, 250_000_000
PLAN_SUFFIX, PLAN_FORMAT_VERSION = ".shards", 1
PREFETCH_SHARD_COUNT = 2
# A shard's row groups are unknown before its download, so it has a fixed number of chunks, each
# about one shuffle window. These values determine the batches.
CHUNK_TEXT_BYTES = SHARD_TEXT_BYTES // 16


class HubCorpus(NamedTuple):
    """The shards of a corpus, of which the last is for validation, and their approximate sizes."""

    repository: str
    file_names: Sequence[str]
    shard_file_bytes: int
    chunks_per_shard: int


CORPORA = {
    "climbmix": HubCorpus(
        CLIMBMIX,
        [f"shard_{index:05d}.parquet" for index in range(VALIDATION_SHARD + 1)],
        SHARD_FILE_BYTES,
        chunks_per_shard=16,
    ),
    # Eldan and Li, 2023. The licence is CDLA-Sharing-1.0.
    "tinystories": HubCorpus(
        "roneneldan/TinyStories",
        [
            "data/train-00000-of-00004-2d5a1467fff1081b.parquet",
            "data/train-00001-of-00004-5852b56a2bd28fd9.parquet",
            "data/train-00002-of-00004-a26307300439e943.parquet",
            "data/train-00003-of-00004-d243063613e5a057.parquet",
            "data/validation-00000-of-00001-869c898b519ad725.parquet",
        ],
        shard_file_bytes=250_000_000,
        chunks_per_shard=30,
    ),
}


class Shard(NamedTuple):
    """The file `name` of `corpus`, whose local copy is below `directory`."""

    corpus: HubCorpus
    name: str
    directory: Path

    @property
    def path(self) -> Path:
        return self.directory / self.name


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
    shards = _list_shards(directory, num_files, "climbmix")
    _check_shard_space(shards)
    # Validation first: after an interruption, no training shard can be mistaken for it.
    if missing := [shard for shard in (shards[-1], *shards[:-1]) if not shard.path.exists()]:
        logger.info(f"Downloading {len(missing):,} shards of {CLIMBMIX} into {directory}.")
    results = prefetch_map(_fetch_shard, missing, num_workers, num_workers)
    for completed_count, shard in enumerate(results, 1):
        logger.info(f"Fetched {shard.name} ({completed_count} of {len(missing)}).")
    return {"folder": str(directory), "shards": len(shards), "fetched": len(missing)}


def count_shards(corpus: str, character_count: float) -> int:
    """Returns the number of training shards that hold `character_count`, or of all of them."""
    shard_count = math.ceil(character_count / CHUNK_TEXT_BYTES / CORPORA[corpus].chunks_per_shard)
    return max(1, min(shard_count, len(CORPORA[corpus].file_names) - 1))


def plan_shards(directory: str | os.PathLike, num_files: int, corpus: str = "climbmix") -> Path:
    """Checks the disk space for `num_files` training shards, and returns the path of their plan.

    That path is accepted wherever a corpus is. The shards are downloaded into `directory`.
    """
    directory = Path(directory).expanduser()
    shards = _list_shards(directory, num_files, corpus)
    _check_shard_space(shards)
    directory.mkdir(parents=True, exist_ok=True)
    plan_path = directory / f"{corpus}_{len(shards) - 1}{PLAN_SUFFIX}"
    plan = {"format_version": PLAN_FORMAT_VERSION, "corpus": corpus, "num_files": len(shards) - 1}
    with _lock_path(plan_path), write_atomically(plan_path) as temporary_path:
        temporary_path.write_text(json.dumps(plan))
    return plan_path


def read_plan(plan_path: Path) -> list[Shard]:
    """Returns a plan's training shards and then its validation shard, or [] for any other path."""
    if not (plan_path.suffix == PLAN_SUFFIX and plan_path.is_file()):
        return []
    plan = json.loads(plan_path.read_text())
    if (version := plan.get("format_version")) != PLAN_FORMAT_VERSION:
        raise ValueError(f"{plan_path} has format_version={version}. Upgrade keras-nanochat.")
    return _list_shards(plan_path.parent, plan["num_files"], plan.get("corpus", "climbmix"))


@dataclasses.dataclass(frozen=True)
class PlannedChunk(CorpusChunk):
    """Part `index` of the row groups of a shard, which is downloaded when it is first read."""

    shards: tuple[Shard, ...] = ()  # This shard, and those that are downloaded in the background.
    is_planned = True

    def read_records(self) -> list[str | None]:
        shard, *next_shards = self.shards
        # Once a shard has arrived, an error is an outage, and not a machine without a network.
        is_outage = not self.path.exists() and any(self.path.parent.glob("*.parquet"))
        _fetch_shard(shard, MAX_OUTAGE_ATTEMPTS if is_outage else None)
        for next_shard in next_shards:
            _prefetch_shard(next_shard)
        row_groups = list(split_into_chunks(self.path, keep_row_groups=True))
        # Rounding up gives the first chunk of a small shard a row group.
        start, stop = (
            math.ceil(len(row_groups) * index / shard.corpus.chunks_per_shard)
            for index in (self.index, self.index + 1)
        )
        return [text for group in row_groups[start:stop] for text in group.read_records()]


def build_planned_chunks(shards: tuple[Shard, ...]) -> list[CorpusChunk]:
    """Returns the chunks of `shards`, without reading them."""
    chunks: list[CorpusChunk] = []
    for shard_index, shard in enumerate(shards):
        path, window = shard.path, shards[shard_index : shard_index + 1 + PREFETCH_SHARD_COUNT]
        chunks += (
            PlannedChunk(path, index, CHUNK_TEXT_BYTES, shards=window)
            for index in range(shard.corpus.chunks_per_shard)
        )
    return chunks


def compute_plan_fingerprint(chunks: Sequence[CorpusChunk]) -> str:
    """Hashes the repository and the list of shards."""
    shards = [c.shards[0] for c in chunks if isinstance(c, PlannedChunk) and c.index == 0]
    names = [shards[0].corpus.repository, *(shard.name for shard in shards)]
    return compute_fingerprint(name.encode() for name in names)


def _list_shards(directory: Path, num_files: int, corpus: str) -> list[Shard]:
    """Returns the first `num_files` training shards, and then the validation shard."""
    if url := get_remote_url(directory):
        raise ValueError(f"Shards cannot be downloaded into {url}. Use a local directory.")
    *training_names, validation_name = CORPORA[corpus].file_names
    if num_files != -1 and not 1 <= num_files <= len(training_names):
        raise ValueError(f"{num_files=} must be from 1 to {len(training_names)}, or -1 for all.")
    training_names = training_names if num_files == -1 else training_names[:num_files]
    return [Shard(CORPORA[corpus], name, directory) for name in (*training_names, validation_name)]


def _check_shard_space(shards: Sequence[Shard]) -> None:
    sizes = [shard.corpus.shard_file_bytes for shard in shards if not shard.path.exists()]
    hint = "Free some space, choose a directory on another disk, or train on less data."
    check_disk_space(shards[0].directory, sum(sizes), f"Downloading {len(sizes):,} shards", hint)


def _lock_path(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path.parent / ".cache" / f"{path.name}.lock")


def _fetch_shard(shard: Shard, max_attempts: int | None = None) -> Shard:
    """Blocks until the shard exists. The lock is shared with other threads and processes."""
    repository, name, directory = shard.corpus.repository, shard.name, shard.directory

    def download_file() -> None:
        with _lock_path(shard.path):
            if not shard.path.exists():
                hf_hub_download(repository, name, repo_type="dataset", local_dir=directory)

    if not shard.path.exists():
        retry_download(download_file, f"{name} from {repository}", max_attempts=max_attempts)
    return shard


def _prefetch_shard(shard: Shard) -> None:
    def fetch_in_background() -> None:
        with contextlib.suppress(OSError):  # The reader retries the download, and then raises.
            _fetch_shard(shard)

    name = f"prefetch {shard.path}"
    if not shard.path.exists() and all(thread.name != name for thread in threading.enumerate()):
        threading.Thread(target=fetch_in_background, name=name, daemon=True).start()
