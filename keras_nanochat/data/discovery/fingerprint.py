"""The fingerprints of a corpus, which decide whether a run may resume on it."""

import itertools
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from keras_nanochat.data.discovery import climbmix
from keras_nanochat.data.readers.chunks import CorpusChunk
from keras_nanochat.data.readers.files import decompress_file, get_file_suffix
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.prefetch import THREAD_COUNT, prefetch_map

# Runs store the fingerprint, so a change to these values or the hashed data needs a new version.
FINGERPRINT_VERSION = 1
MAX_HASHED_BYTES = 2**30
BLOCK_BYTES = 2**16


def compute_corpus_fingerprint(chunks: Sequence[CorpusChunk]) -> str:
    """Hashes the contents of the files of `chunks`, and not their names or timestamps.

    Up to `MAX_HASHED_BYTES`, every byte is hashed. Of a larger corpus, about that much is: evenly
    spaced blocks of each file, which include its first and last. Planned shards are not read.
    """
    if climbmix.has_planned_chunks(chunks):
        return f"{FINGERPRINT_VERSION}:{climbmix.compute_plan_fingerprint(chunks)}"
    first_chunks = [next(group) for _, group in itertools.groupby(chunks, lambda c: c.path)]
    paths = [  # A parquet file has one fingerprint, whether or not it is read from a copy.
        decompress_file(c.path) if get_file_suffix(c.path) == ".parquet" else c.get_content_path()
        for c in first_chunks
    ]
    total_bytes = max(1, sum(path.stat().st_size for path in paths))
    digests = prefetch_map(
        lambda path: _hash_file(path, total_bytes), paths, THREAD_COUNT, THREAD_COUNT
    )
    column_names = (chunk.column.casefold().encode(errors="replace") for chunk in first_chunks)
    return f"{FINGERPRINT_VERSION}:{compute_fingerprint(itertools.chain(digests, column_names))}"


def _hash_file(path: Path, total_bytes: int) -> bytes:
    """Hashes the size of a file, and its proportion of the `MAX_HASHED_BYTES` of `total_bytes`."""
    size = path.stat().st_size
    digest = sha256(f"{size}\0".encode())
    sampled_bytes = size * min(MAX_HASHED_BYTES, total_bytes) // total_bytes
    block_count = max(2, -(-sampled_bytes // BLOCK_BYTES))
    with path.open("rb") as file:
        for index in range(block_count):
            file.seek(max(0, size - BLOCK_BYTES) * index // (block_count - 1))
            digest.update(file.read(BLOCK_BYTES))
    return digest.digest()


def get_corpus_resume_config(chunks: Sequence[CorpusChunk]) -> dict[str, str]:
    """Returns the hashes by which a run recognizes `chunks`. Release 0.2.0 stored only "data"."""
    return {
        "data": compute_chunk_fingerprint(chunks),
        "data identity": compute_corpus_fingerprint(chunks),
    }


def compute_chunk_fingerprint(chunks: Sequence[CorpusChunk]) -> str:
    """Hashes the chunk sizes and the first chunk's text, which do not depend on the path."""
    if climbmix.has_planned_chunks(chunks):
        return climbmix.compute_plan_fingerprint(chunks)
    sizes = repr([(chunk.byte_count, chunk.text_range) for chunk in chunks])
    texts = [sizes, *chunks[0].read_documents(as_saved=True)]
    return compute_fingerprint(text.encode(errors="replace") for text in texts)
