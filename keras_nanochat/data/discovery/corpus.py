"""The splits of a corpus on disk: loading, checking and fingerprinting their chunks."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from keras_nanochat.data.discovery import climbmix, data_files
from keras_nanochat.data.discovery.data_files import format_names
from keras_nanochat.data.discovery.resolve import DataSource, resolve_source
from keras_nanochat.data.discovery.splits import (
    HOLDOUT_FRACTION,
    DataSplits,
    find_splits,
    has_validation_shard,
)
from keras_nanochat.data.readers.chunks import DEFAULT_TEXT_COLUMN, CorpusChunk, split_into_chunks
from keras_nanochat.data.readers.files import decompress_file, get_file_suffix
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.logging import log_once, logger
from keras_nanochat.utils.processes import map_in_threads

MAX_VALIDATION_BYTES = 2**28
SAMPLE_CHUNK_COUNT = 8  # from which the size of the text is estimated
# Runs store the fingerprint, so a change to these values or the hashed data needs a new version.
FINGERPRINT_VERSION = 1
MAX_HASHED_BYTES = 2**30
BLOCK_BYTES = 2**16


def find_corpus_splits(data: DataSource, text_column: str | None = None) -> DataSplits:
    """Assigns a corpus's files to splits.

    If no filename implies a validation split, the last of a series of parquet shards is used, as
    in upstream, or else the last `HOLDOUT_FRACTION` of the text.
    """
    if shards := climbmix.read_plan(root := resolve_source(data)):
        *train, validation = (shard.path for shard in shards)
        return DataSplits(root, train, [validation])
    splits = dataclasses.replace(find_splits(root, data_files.CORPUS), text_column=text_column)
    if splits.validation:
        return splits
    if has_validation_shard(splits.train):
        return dataclasses.replace(splits, train=splits.train[:-1], validation=splits.train[-1:])
    holdout = f"the last {HOLDOUT_FRACTION:.0%} of the text (up to {MAX_VALIDATION_BYTES >> 20} MB)"
    return dataclasses.replace(splits, holdout=holdout)


def load_corpus(
    data: DataSource, split: str = "train", text_column: str | None = None
) -> list[CorpusChunk]:
    """Returns the chunks for "train", "validation" or "all", which includes test data."""
    root = resolve_source(data)
    if split != "all" or climbmix.read_plan(root):
        splits = find_corpus_splits(root, text_column)
        log_once(splits.format_summary())
        return load_split(splits, split)
    files = data_files.list_files(root, data_files.CORPUS)
    return load_split(DataSplits(root, files, text_column=text_column), "all")


def load_split(splits: DataSplits, split: str) -> list[CorpusChunk]:
    """Returns the chunks for "train", for "validation", or for "all", which is both."""
    if split not in ("train", "validation", "all"):
        raise ValueError(f'split={split!r} must be "train", "validation" or "all".')
    if split == "train":
        splits.check_training_files()
    if split == "all":
        files = sorted([*splits.train, *splits.validation])
    else:
        files = list(splits.train if split == "train" or splits.holdout else splits.validation)
    if splits.root and (shards := {x.path: x for x in climbmix.read_plan(splits.root)}):
        return climbmix.build_planned_chunks(tuple(shards[file] for file in files))
    chunks = _read_chunks(files, splits)
    if splits.holdout and split != "all" and _has_text(chunks):
        train, validation = _hold_out_text(chunks)
        if not splits.is_from_older_run and _is_most_of(validation[0], chunks):
            train[-1] = dataclasses.replace(train[-1], slices_documents=True)
            validation[0] = dataclasses.replace(validation[0], slices_documents=True)
        chunks = train if split == "train" else validation
    if not _has_text(chunks):
        names = format_names(files, splits.root)
        raise ValueError(f"The corpus at {splits.root} is empty: {split=} has no text in {names}.")
    return chunks


def _read_chunks(files: Sequence[Path], splits: DataSplits) -> list[CorpusChunk]:
    """Returns the chunks of `files`, in order. They must have their documents in one column."""
    options = splits.text_column, splits.is_from_older_run
    chunks = [chunk for file in files for chunk in split_into_chunks(file, *options)]
    examples = {chunk.column.casefold(): chunk for chunk in reversed(chunks) if chunk.column}
    descriptions = [f"{chunk.column!r} in {chunk.path}" for chunk in examples.values()]
    if len(examples) > 1:
        raise ValueError(
            f"The files have their text in different columns: {', '.join(descriptions)}. Give the "
            "columns one name, or move a file that is not part of the corpus out of the directory."
        )
    if splits.text_column is None and (names := examples.keys() - {DEFAULT_TEXT_COLUMN}):
        log_once(f"Reading the column {examples[names.pop()].column!r}, the only one with text.")
    return chunks


def estimate_text_bytes(chunks: Sequence[CorpusChunk]) -> float:
    """Estimates the UTF-8 size of the documents, without other columns and JSON's escapes."""
    sizes = [chunk.byte_count * (chunk.text_range[1] - chunk.text_range[0]) for chunk in chunks]
    if chunks[0].is_planned:
        return sum(sizes)
    sampled_bytes = text_bytes = 0.0
    for index in range(0, len(chunks), -(-len(chunks) // SAMPLE_CHUNK_COUNT)):
        if documents := chunks[index].read_documents():
            sampled_bytes += sizes[index]
            # A document that extends past its chunk is also in the sizes of the next chunks.
            text_bytes += min(sizes[index], len("".join(documents).encode(errors="replace")))
    return sum(sizes) * (text_bytes / sampled_bytes if sampled_bytes else 1)


def _has_text(chunks: Sequence[CorpusChunk]) -> bool:
    return any(chunk.read_documents() for chunk in chunks)


def _is_most_of(tail: CorpusChunk, chunks: Sequence[CorpusChunk]) -> bool:
    """Returns whether long documents in `tail` may make the holdout half of the text."""
    tail_bytes = len("".join(tail.read_documents()).encode(errors="replace"))
    return tail_bytes > (0.5 - HOLDOUT_FRACTION) * estimate_text_bytes(chunks)


def _hold_out_text(chunks: list[CorpusChunk]) -> tuple[list[CorpusChunk], list[CorpusChunk]]:
    """Like `_hold_out_tail`, but the validation chunks always contain text."""
    train, validation = _hold_out_tail(chunks)
    if _has_text(validation):
        return train, validation
    # A document belongs to the chunk in which it starts, so the chunks after the start of a long
    # last document are empty. Their bytes are counted with that chunk.
    index = next(i for i in reversed(range(len(chunks))) if chunks[i].read_documents())
    byte_count = sum(chunk.byte_count for chunk in chunks[index:])
    last_chunk = dataclasses.replace(chunks[index], byte_count=byte_count)
    train, validation = _hold_out_tail([*chunks[:index], last_chunk])
    # They stay in the split, so that their empty documents are counted.
    return train, [*validation, *chunks[index + 1 :]]


def _hold_out_tail(chunks: list[CorpusChunk]) -> tuple[list[CorpusChunk], list[CorpusChunk]]:
    """Divides `chunks` into training and validation, which gets the last `HOLDOUT_FRACTION`."""
    total_bytes = sum(chunk.byte_count for chunk in chunks)
    validation_bytes = min(HOLDOUT_FRACTION * total_bytes, MAX_VALIDATION_BYTES)
    index = len(chunks) - 1
    while chunks[index].byte_count < validation_bytes:
        validation_bytes -= chunks[index].byte_count
        index -= 1
    split_fraction = 1 - validation_bytes / chunks[index].byte_count
    head = dataclasses.replace(chunks[index], text_range=(0.0, split_fraction))
    tail = dataclasses.replace(chunks[index], text_range=(split_fraction, 1.0))
    return [*chunks[:index], head], [tail, *chunks[index + 1 :]]


def check_corpus(chunks: Sequence[CorpusChunk], split: str = "train") -> dict[str, int]:
    """Reads and counts the documents, so that invalid data raises an error before training."""
    if chunks[0].is_planned:
        return {}

    def count_documents(chunk: CorpusChunk) -> dict[str, int]:
        texts = chunk.read_records()
        document_count = sum(bool(text and not text.isspace()) for text in texts)
        # Of the two parts of a chunk that the holdout divides, the first has the empty documents.
        is_first_part = chunk.text_range[0] == 0 and chunk.text_range[1] > 0
        empty_count = len(texts) - document_count if chunk.has_records and is_first_part else 0
        if chunk.text_range != (0.0, 1.0):
            document_count = len(chunk.read_documents())
        return {f"{split}_documents": document_count, "empty_documents": empty_count}

    counts = collections.Counter[str]()
    for chunk_counts in map_in_threads(count_documents, chunks):
        counts.update(chunk_counts)
    if counts["empty_documents"]:
        logger.info(f"Skipped {counts['empty_documents']:,} null or empty documents.")
    return dict(counts)


def check_splits(splits: DataSplits) -> dict[str, int]:
    """Validates the train and validation splits, and returns the nonzero counts for a summary.

    They are those of `count_files`, and the `*_documents` counts, of which each record that is
    read is in one. A document that the holdout divides counts for both splits.
    """
    counts = collections.Counter(splits.count_files())
    for split in ("train", "validation"):
        counts.update(check_corpus(load_split(splits, split), split))
    return dict(+counts)


def compute_corpus_fingerprint(chunks: Sequence[CorpusChunk]) -> str:
    """Hashes the contents of the files of `chunks`, and not their names or timestamps.

    Up to `MAX_HASHED_BYTES`, every byte is hashed. Of a larger corpus, about that much is: evenly
    spaced blocks of each file, which include its first and last. Planned shards are not read.
    """
    if chunks[0].is_planned:
        return f"{FINGERPRINT_VERSION}:{climbmix.compute_plan_fingerprint(chunks)}"
    first_chunks = [next(group) for _, group in itertools.groupby(chunks, lambda c: c.path)]
    paths = [  # A parquet file has one fingerprint, whether or not it is read from a copy.
        decompress_file(c.path) if get_file_suffix(c.path) == ".parquet" else c.get_content_path()
        for c in first_chunks
    ]
    total_bytes = max(1, sum(path.stat().st_size for path in paths))
    digests = map_in_threads(lambda path: _hash_file(path, total_bytes), paths)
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
    if chunks[0].is_planned:
        fingerprint = climbmix.compute_plan_fingerprint(chunks)
    else:  # The chunk sizes and the first chunk's text do not depend on the path.
        sizes = repr([(chunk.byte_count, chunk.text_range) for chunk in chunks])
        texts = [sizes, *dataclasses.replace(chunks[0], trims_whitespace=False).read_documents()]
        fingerprint = compute_fingerprint(text.encode(errors="replace") for text in texts)
    return {"data": fingerprint, "data identity": compute_corpus_fingerprint(chunks)}
