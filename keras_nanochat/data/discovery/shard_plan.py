"""A corpus that is a planned list of ClimbMix shards, which are downloaded as they are read."""

import contextlib
import dataclasses
import json
import os
import threading
from collections.abc import Sequence
from pathlib import Path

import filelock

from keras_nanochat.data.discovery import climbmix
from keras_nanochat.data.discovery.splits import DataSplits
from keras_nanochat.data.readers.chunking import split_into_chunks
from keras_nanochat.data.readers.chunks import CorpusChunk
from keras_nanochat.utils.files import write_atomically
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.logging import logger

PLAN_SUFFIX, PLAN_FORMAT_VERSION = ".shards", 1
PREFETCH_SHARD_COUNT = 2
# A shard's row groups are unknown before its download, so it has a fixed number of chunks, each
# about one shuffle window. These values determine the batches.
CHUNKS_PER_SHARD = 16
CHUNK_TEXT_BYTES = climbmix.SHARD_TEXT_BYTES // CHUNKS_PER_SHARD


def plan_shards(directory: str | os.PathLike, num_files: int) -> Path:
    """Checks the disk space for `num_files` training shards, and returns the path of their plan.

    That path is accepted wherever a corpus is. The shards are downloaded into `directory`.
    """
    directory = Path(directory).expanduser()
    paths = climbmix.list_shard_paths(directory, num_files)
    climbmix.check_shard_space(paths)
    directory.mkdir(parents=True, exist_ok=True)
    plan_path = directory / f"climbmix_{len(paths) - 1}{PLAN_SUFFIX}"
    plan = {"format_version": PLAN_FORMAT_VERSION, "num_files": len(paths) - 1}
    with _lock_path(plan_path), write_atomically(plan_path) as temporary_path:
        temporary_path.write_text(json.dumps(plan))
    return plan_path


def is_shard_plan(path: Path) -> bool:
    """Returns whether `path` is a file that `plan_shards` wrote."""
    return path.suffix == PLAN_SUFFIX and path.is_file()


def load_planned_splits(plan_path: Path) -> DataSplits:
    """Returns the splits of a plan, whose files need not exist yet."""
    plan = json.loads(plan_path.read_text())
    if (version := plan.get("format_version")) != PLAN_FORMAT_VERSION:
        raise ValueError(f"{plan_path} has format_version={version}. Upgrade keras-nanochat.")
    *train, validation = climbmix.list_shard_paths(plan_path.parent, plan["num_files"])
    return DataSplits(plan_path, train, [validation])


@dataclasses.dataclass(frozen=True)
class PlannedChunk(CorpusChunk):
    """Part `index` of the row groups of a shard, which is downloaded when it is first read."""

    next_paths: tuple[Path, ...] = ()  # The shards that are downloaded in the background.

    def read_records(self) -> list[str | None]:
        _fetch_shard(self.path)
        for path in self.next_paths:
            _prefetch_shard(path)
        row_groups = list(split_into_chunks(self.path))
        # Rounding up gives the first chunk of a small shard a row group.
        start, stop = (
            -(-len(row_groups) * index // CHUNKS_PER_SHARD)
            for index in (self.index, self.index + 1)
        )
        return [text for group in row_groups[start:stop] for text in group.read_records()]


def build_planned_chunks(paths: Sequence[Path]) -> list[CorpusChunk]:
    """Returns the chunks of the shards `paths`, without reading them."""
    chunks: list[CorpusChunk] = []
    for shard_index, path in enumerate(paths, 1):
        next_paths = tuple(paths[shard_index : shard_index + PREFETCH_SHARD_COUNT])
        chunks += (
            PlannedChunk(path, index, CHUNK_TEXT_BYTES, next_paths=next_paths)
            for index in range(CHUNKS_PER_SHARD)
        )
    return chunks


def has_planned_chunks(chunks: Sequence[CorpusChunk]) -> bool:
    """Returns whether `chunks` are those of a shard plan."""
    return bool(chunks) and isinstance(chunks[0], PlannedChunk)


def compute_plan_fingerprint(chunks: Sequence[CorpusChunk]) -> str:
    """Hashes the repository and the list of shards."""
    names = [climbmix.CLIMBMIX, *(chunk.path.name for chunk in chunks if chunk.index == 0)]
    return compute_fingerprint(name.encode() for name in names)


def _lock_path(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path.with_name(f".{path.name}.lock"))


def _fetch_shard(path: Path) -> None:
    """Blocks until the shard exists. The lock is shared with other threads and processes."""
    if path.exists():
        return
    with _lock_path(path):
        if not path.exists():
            climbmix.download_shard(path)
            logger.info(f"Fetched {path.name}.")


def _prefetch_shard(path: Path) -> None:
    def fetch_in_background() -> None:
        with contextlib.suppress(OSError):  # The reader retries the download, and then raises.
            _fetch_shard(path)

    name = f"prefetch {path}"
    if not path.exists() and all(thread.name != name for thread in threading.enumerate()):
        threading.Thread(target=fetch_in_background, name=name, daemon=True).start()
