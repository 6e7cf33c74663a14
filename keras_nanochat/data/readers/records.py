"""Streams the records of tables and JSON files, with their locations for error messages."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from keras_nanochat.data.discovery.data_files import SHARD_SUFFIXES
from keras_nanochat.data.readers import files
from keras_nanochat.data.readers.json_reader import read_json

FILE_FORMAT_MAGIC = b"ARROW1"
BATCH_ROW_COUNT = 64
DELIMITERS = {".csv": ",;\t|", ".tsv": "\t"}  # The first is the default.
_DELIMITER_LINE = re.compile(r'"?sep=(.)"?\s*')  # Excel's optional first line
type LocatedRecord = tuple[str, Any]  # A location for error messages, and an unvalidated record.


def read_records(
    path: Path,
    on_invalid: Callable[[ValueError], None] | None = None,
    columns: list[str] | None = None,
) -> Iterator[LocatedRecord]:
    """Yields `(location, record)` for each table row, JSON line or JSON array item, streaming.

    The cells of CSV and TSV are strings. A line or row that cannot be parsed raises `ValueError`,
    or is skipped if `on_invalid` is given, which receives that error. An error after which the next
    record cannot be found, such as one in a JSON array, is always raised. Of a parquet file,
    only `columns` are read.
    """
    suffix = files.get_file_suffix(path)
    if suffix in SHARD_SUFFIXES:
        rows = enumerate(_read_table_rows(path, columns), 1)
        yield from ((f"{path}, row {number}", row) for number, row in rows)
        return
    for location, record in _read_csv(path) if suffix in DELIMITERS else read_json(path):
        if not isinstance(record, ValueError):
            yield location, record
        elif on_invalid:
            on_invalid(record)
        else:
            raise record


def _read_table_rows(path: Path, columns: list[str] | None) -> Iterator[dict[str, object]]:
    with files.report_corruption(path), contextlib.ExitStack() as stack:
        if files.get_file_suffix(path) == ".arrow":
            batches = (batch for _, batch in read_arrow_batches(path))
        else:  # Without these options, pyarrow reads a whole row group into memory.
            file = pq.ParquetFile(files.decompress_file(path), buffer_size=2**20, pre_buffer=False)
            batches = stack.enter_context(file).iter_batches(BATCH_ROW_COUNT, columns=columns)
        for batch in batches:
            for start in range(0, batch.num_rows, BATCH_ROW_COUNT):
                yield from batch.slice(start, BATCH_ROW_COUNT).to_pylist()


def read_arrow_batches(path: Path, start: int = 0) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yields each memory-mapped record batch with its position, which is a valid `start`.

    `datasets` writes Arrow's stream format, and Feather is its file format.
    """
    with files.report_corruption(path), pa.memory_map(str(files.decompress_file(path))) as source:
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


def _read_csv(path: Path) -> Iterator[tuple[str, dict[str, str] | ValueError]]:
    """Yields each row as strings by column name, or as the `ValueError` that it causes."""
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_RECORD_BYTES))
    separator = _find_separator(path)
    is_tsv = separator[0] == "\t" or files.get_file_suffix(path) == ".tsv"
    is_quoted = not is_tsv or _has_quoted_fields(path, separator)
    header: list[str] = []
    for line, fields in _read_rows(path, separator, is_quoted):
        location = f"{path}, line {line}"
        if not header:
            header, header_line = _parse_header(location, fields), line
        elif any(map(files.has_invalid_bytes, fields)):
            yield location, files.make_encoding_error(location)
        elif not any(fields):
            continue
        elif any(fields[len(header) :]) or any(header[len(fields) :]):
            message = (
                f"{location}, has {len(fields)} fields, and the header on line {header_line} has "
                f"{len(header)}. The first row must name the columns, and a field that contains "
                f"{separator[0]!r} must be in quotes."
            )
            yield location, ValueError(message)
        else:
            # An unnamed column is pandas's index or a spreadsheet's padding, if it is not text.
            pairs = enumerate(zip(header, fields, strict=False), 1)
            yield location, {k or f"column {n}": v for n, (k, v) in pairs if k or v}


def _has_quoted_fields(path: Path, separator: str) -> bool:
    """Returns whether quotes enclose a TSV file's fields, as in pandas, or are ordinary text."""
    widths: collections.Counter[int] = collections.Counter()  # of the lines that start in quotes
    header_width, open_line, longest_span, line = 0, None, 0, 0
    for line, cells in _read_rows(path, separator, is_quoted=False):
        # A writer that quotes fields doubles every quote that does not start or end one.
        if any('"' in cell.replace('""', "").strip()[1:-1] for cell in cells):
            return False
        header_width = header_width or len(cells)
        if open_line:
            widths[len(cells)] += 1
            longest_span = max(longest_span, line - open_line)
        if sum(cell.count('"') for cell in cells) % 2:
            open_line = None if open_line else line
    if header_width > 1 and widths[header_width] > widths.total() / 2:
        return False  # Those lines are rows.
    try:
        collections.deque(_read_rows(path, separator, is_quoted=True), maxlen=0)
    except ValueError:
        return False
    if header_width == 1 and longest_span > line / 2:
        raise ValueError(
            f"{path} has {longest_span + 1} of its {line} lines between two quotes, so they may be "
            "one field or a row each. Save the data as CSV or JSON lines."
        )
    return True


def _parse_header(location: str, fields: list[str]) -> list[str]:
    if any(map(files.has_invalid_bytes, fields)):
        raise files.make_encoding_error(location)
    header = [name.strip() for name in fields]
    if duplicates := [name for name, n in collections.Counter(header).items() if name and n > 1]:
        raise ValueError(
            f"{location}, has two columns named {duplicates[0][:40]!r}. The first row must give "
            "each column a unique name."
        )
    return header if any(header) else []


def _find_separator(path: Path) -> str:
    """Returns the header's most frequent delimiter, and a space if one always follows it."""
    with files.open_text(path) as file:
        lines = iter(lambda: file.readline(2**16), "")
        header = next((line for line in lines if line.strip()), "")
    if match := _DELIMITER_LINE.fullmatch(header):
        return match[1]
    if header.strip().strip('"').lower() == "text":
        return "\0"  # With one column, a spreadsheet quotes only its own locale's delimiter.
    header = re.sub('"[^"]*"', "_", header)
    delimiter = max(DELIMITERS[files.get_file_suffix(path)], key=header.count)
    has_spaces = delimiter in header and header.count(delimiter) == header.count(f"{delimiter} ")
    return f"{delimiter} " if has_spaces else delimiter


def _read_rows(path: Path, separator: str, is_quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the fields of each row that is not a blank line."""
    with files.open_text(path) as file:
        has_delimiter_line = bool(_DELIMITER_LINE.fullmatch(file.readline(16)))
        if not has_delimiter_line:
            file.seek(0)
        lines = iter(lambda: file.readline(2 * files.MAX_RECORD_BYTES), "")
        reader = csv.reader(
            lines,
            delimiter=separator[0],
            skipinitialspace=len(separator) > 1,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            strict=True,
        )
        line = first_line = 2 if has_delimiter_line else 1
        try:
            for fields in reader:
                if len(fields) > 1 or "".join(fields).strip():
                    yield line, fields
                line = first_line + reader.line_num
        except csv.Error as error:  # The start of the next row is unknown.
            raise ValueError(
                f"{path}, line {line}, starts a row that is not valid CSV ({error}). Enclose a "
                "field that has a quote in quotes, and double each quote inside it."
            ) from None
