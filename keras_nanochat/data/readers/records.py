"""Reads records, such as conversations and questions, with their locations for error messages."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from keras_nanochat.data.discovery.data_files import RECORD_FILE_SUFFIXES, SHARD_SUFFIXES
from keras_nanochat.data.readers import arrow_reader, files
from keras_nanochat.data.readers.csv_reader import DELIMITERS, read_csv
from keras_nanochat.data.readers.json_reader import has_roles, read_json

__all__ = ["RECORD_FILE_SUFFIXES", "LocatedRecord", "has_roles", "read_records"]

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
    with arrow_reader.report_corruption(path):
        for batch in _read_table_batches(path):
            for start in range(0, batch.num_rows, BATCH_ROW_COUNT):
                yield from batch.slice(start, BATCH_ROW_COUNT).to_pylist()


def _read_table_batches(path: Path) -> Iterator[pa.RecordBatch]:
    if files.get_file_suffix(path) == ".arrow":
        yield from (batch for _, batch in arrow_reader.read_batches(path))
        return
    with pq.ParquetFile(files.decompress_file(path)) as file:
        yield from file.iter_batches(BATCH_ROW_COUNT)
