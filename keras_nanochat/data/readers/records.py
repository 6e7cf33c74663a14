"""Reads records, such as conversations and questions, with their locations for error messages."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from keras_nanochat.data.discovery.data_files import SHARD_SUFFIXES
from keras_nanochat.data.readers import files
from keras_nanochat.data.readers.csv_reader import DELIMITERS, read_csv
from keras_nanochat.data.readers.json_reader import read_json

FILE_FORMAT_MAGIC = b"ARROW1"
BATCH_ROW_COUNT = 1024
type LocatedRecord = tuple[str, Any]  # A location for error messages, and an unvalidated record.


def read_records(
    path: Path, on_invalid: Callable[[ValueError], None] | None = None
) -> Iterator[LocatedRecord]:
    """Yields `(location, record)` for each table row, JSON line or JSON array item, streaming.

    The cells of CSV and TSV are strings. A line or row that cannot be parsed raises `ValueError`,
    or is skipped if `on_invalid` is given, which receives that error. An error after which the next
    record cannot be found, such as one in a JSON array, is always raised.
    """
    suffix = files.get_file_suffix(path)
    if suffix in SHARD_SUFFIXES:
        yield from ((f"{path}, row {n}", row) for n, row in enumerate(_read_table_rows(path), 1))
        return
    for location, record in read_csv(path) if suffix in DELIMITERS else read_json(path):
        if not isinstance(record, ValueError):
            yield location, record
        elif on_invalid:
            on_invalid(record)
        else:
            raise record


def _read_table_rows(path: Path) -> Iterator[dict[str, object]]:
    is_arrow = files.get_file_suffix(path) == ".arrow"
    batches = (b for _, b in read_arrow_batches(path)) if is_arrow else read_parquet_batches(path)
    with report_corruption(path):
        for batch in batches:
            for start in range(0, batch.num_rows, BATCH_ROW_COUNT):
                yield from batch.slice(start, BATCH_ROW_COUNT).to_pylist()


def read_parquet_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """Yields the rows of a parquet file in batches."""
    with report_corruption(path), pq.ParquetFile(files.decompress_file(path)) as file:
        yield from file.iter_batches(BATCH_ROW_COUNT)


@contextlib.contextmanager
def report_corruption(path: Path) -> Iterator[None]:
    """Converts pyarrow's errors for the parquet or Arrow file at `path` to `ValueError`."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise
        raise files.make_corrupt_file_error(path, error) from None


def read_arrow_batches(path: Path, start: int = 0) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yields each memory-mapped record batch with its position, which is a valid `start`.

    `datasets` writes Arrow's stream format, and Feather is its file format.
    """
    with report_corruption(path), pa.memory_map(str(files.decompress_file(path))) as source:
        is_file_format = source.read(len(FILE_FORMAT_MAGIC)) == FILE_FORMAT_MAGIC
        source.seek(0)
        if is_file_format:
            reader = pa.ipc.open_file(source)
            yield from ((i, reader.get_batch(i)) for i in range(start, reader.num_record_batches))
            return
        reader = pa.ipc.open_stream(source)
        if start > source.tell():
            reader.read_next_batch()  # This loads any dictionaries, which precede the first batch.
            source.seek(start)
        positions = (source.tell() for _ in itertools.count())
        yield from zip(positions, reader, strict=False)
