"""Divides a corpus file into chunks, according to its format."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from keras_nanochat.data.discovery.data_files import TEXT_SUFFIXES
from keras_nanochat.data.readers import arrow_reader, chunks, columns, files, json_reader, records
from keras_nanochat.data.readers.chunks import (
    ArrowChunk,
    CorpusChunk,
    JsonLinesChunk,
    ParquetChunk,
    TextChunk,
)
from keras_nanochat.data.readers.csv_reader import DELIMITERS

MAX_ARROW_CHUNK_BYTES = 2**23
SAMPLE_RECORD_COUNT = 100  # The records from which a file's columns are inferred.


def split_into_chunks(path: Path, text_column: str | None = None) -> Iterator[CorpusChunk]:
    """Yields the chunks of the file at `path`, in order."""
    suffix = files.get_file_suffix(path)
    if suffix == ".parquet":
        yield from _split_parquet(path, text_column)
    elif suffix == ".arrow":
        yield from _split_arrow(path, text_column)
    elif suffix in TEXT_SUFFIXES:
        yield from _split_lines(TextChunk(path, 0, 0))
    else:
        yield from _split_lines(_open_record_file(path, text_column))


def _split_lines(template: CorpusChunk) -> Iterator[CorpusChunk]:
    size = template.get_content_path().stat().st_size
    for index, start in enumerate(range(0, size, chunks.CHUNK_BYTES)):
        byte_count = min(chunks.CHUNK_BYTES, size - start)
        yield dataclasses.replace(template, index=index, byte_count=byte_count)


def _select_schema_column(path: Path, schema: pa.Schema, text_column: str | None) -> str:
    types = columns.get_schema_types(schema)
    column = columns.select_text_column(path, types, text_column)
    if types[column] not in ("string", "null"):
        raise columns.make_column_error(path, types, column)
    return column


def _split_parquet(path: Path, text_column: str | None) -> Iterator[CorpusChunk]:
    with arrow_reader.report_corruption(path):
        metadata = pq.read_metadata(files.decompress_file(path))
    column = _select_schema_column(path, metadata.schema.to_arrow_schema(), text_column)
    for index in range(metadata.num_row_groups):
        yield ParquetChunk(path, index, metadata.row_group(index).total_byte_size, column=column)


def _split_arrow(path: Path, text_column: str | None) -> Iterator[CorpusChunk]:
    column = ""
    for position, batch in arrow_reader.read_batches(path):
        column = column or _select_schema_column(path, batch.schema, text_column)
        byte_count = max(batch[column].nbytes, batch.num_rows)
        part_count = min(-(-byte_count // MAX_ARROW_CHUNK_BYTES), batch.num_rows)
        stops = [batch.num_rows * (part + 1) // part_count for part in range(part_count)]
        for row_range in itertools.pairwise([0, *stops]):
            part_bytes = byte_count // part_count
            yield ArrowChunk(path, position, part_bytes, column=column, row_range=row_range)


def _open_record_file(path: Path, text_column: str | None) -> JsonLinesChunk:
    """Returns the template of a JSON, CSV or TSV file's chunks. JSON lines are read in place."""
    is_csv = files.get_file_suffix(path) in DELIMITERS
    sample = _read_sample(path, text_column or columns.DEFAULT_TEXT_COLUMN)
    objects = [record for _, record in sample if isinstance(record, dict)]
    column = ""
    if objects:
        types = columns.infer_record_types(objects, has_string_cells=is_csv)
        column = columns.select_text_column(path, types, text_column)
    elif sample and not isinstance(sample[0][1], str):
        raise columns.make_record_error(sample[0][0], text_column or columns.DEFAULT_TEXT_COLUMN)
    if not is_csv and json_reader.is_json_lines(path):
        return JsonLinesChunk(path, 0, 0, column=column)
    converted_path = _convert_to_jsonl(path.absolute(), files.get_file_version(path), column)
    return JsonLinesChunk(path, 0, 0, column=column, converted_path=converted_path)


def _read_sample(path: Path, expected_column: str) -> list[records.LocatedRecord]:
    """Returns truncated records from the start, up to the first that has `expected_column`."""

    def truncate_value(value: object) -> object:
        if isinstance(value, list | dict):
            return []
        return value[:100] if isinstance(value, str) else value

    sample: list[records.LocatedRecord] = []
    for location, record in itertools.islice(records.read_records(path), SAMPLE_RECORD_COUNT):
        if not isinstance(record, dict):
            sample.append((location, truncate_value(record)))
            continue
        sample.append((location, {key: truncate_value(value) for key, value in record.items()}))
        if expected_column in record:
            break
    return sample


@functools.cache
def _convert_to_jsonl(path: Path, version: tuple[int, ...], column: str) -> Path:
    """Copies the documents of a format that cannot be read from an offset, until process exit."""
    # `backslashreplace` writes a lone surrogate as its JSON escape.
    with (
        files.create_temporary_file("documents.jsonl", path) as converted_path,
        converted_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        encoder = json.JSONEncoder(ensure_ascii=False)
        for location, record in records.read_records(path):
            try:
                text = encoder.encode(columns.get_document(record, column))
            except TypeError:
                raise columns.make_record_error(location, column) from None
            if 4 * len(text) > files.MAX_RECORD_BYTES < len(text.encode(errors="replace")):
                raise json_reader.make_length_error(location)
            file.write(f'{{"{columns.DEFAULT_TEXT_COLUMN}": {text}}}\n')
    return converted_path
