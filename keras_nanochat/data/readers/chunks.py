"""Chunks of a corpus file's documents, which can be read independently and in any order."""

import dataclasses
import functools
import io
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from keras_nanochat.data.discovery.data_files import TEXT_SUFFIXES
from keras_nanochat.data.readers import files, json_reader, records

DEFAULT_TEXT_COLUMN = "text"
MAX_PRINTED_COLUMNS = 20
# Anything else may be the first row of a file that has no header.
_COLUMN_NAME_PATTERN = re.compile(r"[^\W\d][\w-]{0,39}(?:[ .][\w-]+){0,2}")
_NUMERIC_CELL_PATTERN = re.compile(r"(?i:true|false|[-+\d\s.,:/%]*\d(?:e[-+]?\d+)?%?)")
_SCALAR_TYPES = ("number", "null")
CHUNK_BYTES = 2**20
MAX_ARROW_CHUNK_BYTES = 2**23
# A larger row group is streamed into a copy. Repeated texts are large only in their row count.
MAX_ROW_GROUP_BYTES, MAX_ROW_GROUP_ROWS = 2**24, 2**15
SAMPLE_RECORD_COUNT = 100  # The records from which a file's columns are inferred.
# An oversized line is split at a space, or else at a UTF-8 character boundary.
_BOUNDARY_PATTERNS = (re.compile(b" "), re.compile(b"[^\x80-\xbf]"))


def get_schema_types(schema: pa.Schema) -> dict[str, str]:
    """Returns "string", "number", or the name of another type, for each field of `schema`."""

    def get_type_name(data_type: pa.DataType) -> str:
        if pa.types.is_dictionary(data_type):
            data_type = data_type.value_type
        if pa.types.is_nested(data_type):
            return "nested"
        if pa.types.is_primitive(data_type) or pa.types.is_decimal(data_type):
            return "number"
        return "string" if "string" in str(data_type) else str(data_type)

    # pandas stores its index under this name.
    return {f.name: get_type_name(f.type) for f in schema if not f.name.startswith("__index_level")}


def infer_record_types(records: Iterable[Mapping], has_string_cells: bool) -> dict[str, str]:
    """Like `get_schema_types`, for a sample of records. CSV has `has_string_cells`."""
    precedence = ["null", "number", "string", "nested"]
    types: dict[str, str] = {}
    for record in records:
        for name, value in record.items():
            if value is None or (has_string_cells and not value.strip()):
                type_name = "null"
            elif isinstance(value, str):
                is_numeric = has_string_cells and _NUMERIC_CELL_PATTERN.fullmatch(value.strip())
                type_name = "number" if is_numeric else "string"
            else:
                type_name = "nested" if isinstance(value, list | dict) else "number"
            types[name] = max(types.get(name, "null"), type_name, key=precedence.index)
    return types


def select_text_column(path: Path, types: Mapping[str, str], text_column: str | None) -> str:
    """Returns `text_column`, or else "text" in any case, or else the only column of strings."""
    expected = DEFAULT_TEXT_COLUMN if text_column is None else text_column
    matches = [name for name in types if name.casefold() == expected.casefold()]
    if expected in types or len(matches) == 1:
        return expected if expected in types else matches[0]
    names = [name for name, type_name in types.items() if type_name not in _SCALAR_TYPES]
    has_header = not any(map(_NUMERIC_CELL_PATTERN.fullmatch, types))
    is_unambiguous = len(names) == 1 and types[names[0]] == "string" and has_header
    if text_column is None and is_unambiguous and _COLUMN_NAME_PATTERN.fullmatch(names[0]):
        return names[0]
    raise make_column_error(path, types, expected)


def make_column_error(path: Path, types: Mapping[str, str], expected: str) -> ValueError:
    """Returns the error for a file that has no column of strings named `expected`."""
    columns = [f"{name[:40]!r} ({type_name})" for name, type_name in types.items()]
    listing = ", ".join(columns[:MAX_PRINTED_COLUMNS]) or "none"
    if len(columns) > MAX_PRINTED_COLUMNS:
        listing += f" and {len(columns) - MAX_PRINTED_COLUMNS:,} more"
    hint = "Name the one that has the documents with --text-column (text_column= in Python)"
    if types.keys() & {"messages", "conversations"}:
        hint = "These are conversations, which `sft` trains on"
    elif {".csv", ".tsv"} & {*map(str.lower, path.suffixes)}:
        hint = f"The first row must be a header. {hint}"
    return ValueError(
        f"{path} has no column of strings named {expected!r}. Its columns are: {listing}. {hint}. "
        "If the file is not part of the corpus, move it out of the directory."
    )


def get_document(record: object, column: str) -> str | None:
    """Returns the text of `record`, or None for null and NaN. Raises `TypeError` if it has none."""
    if isinstance(record, dict) and column in record:
        record = record[column]
        if record is None or (isinstance(record, float) and math.isnan(record)):
            return None
    elif column:  # Without a column, each record is itself a string.
        raise TypeError
    if not isinstance(record, str | None):
        raise TypeError
    return record


def make_record_error(location: str, column: str) -> ValueError:
    """Returns the error for a record for which `get_document` fails."""
    expected = f'a JSON object with a string under "{column}"' if column else "a JSON string"
    return ValueError(f"{location}, is not {expected}. Fix or remove it.")


@dataclasses.dataclass(frozen=True)
class CorpusChunk:
    """A part of a corpus file. There is a subclass for each way of reading one."""

    path: Path
    index: int
    byte_count: int  # Uncompressed size.
    text_range: tuple[float, float] = (0.0, 1.0)  # Start and stop, as fractions of the text.
    column: str = ""
    slices_documents: bool = False  # Whether `text_range` counts characters, and not documents.
    has_records: ClassVar[bool] = True  # Whether the format delimits documents.

    def get_content_path(self) -> Path:
        """Returns the file that is read, which for some formats is a temporary copy of `path`."""
        return files.decompress_file(self.path)

    def read_records(self) -> list[str | None]:
        """Returns all documents in the chunk, including null and empty ones."""
        raise NotImplementedError

    def read_documents(self, as_saved: bool = False) -> list[str]:
        """Returns the non-empty documents in `text_range`.

        Unless `as_saved`, a text file's leading blank lines and trailing whitespace are removed.
        """
        texts = [text for text in self.read_records() if text and not text.isspace()]
        if not as_saved:
            texts = list(map(self._trim_whitespace, texts))
        start, stop = self.text_range
        if self.slices_documents or len(texts) == 1:
            return _slice_characters(texts, start, stop)
        return texts[int(start * len(texts)) : int(stop * len(texts))]

    def _trim_whitespace(self, text: str) -> str:
        return text


class ParquetChunk(CorpusChunk):
    """A row group."""

    def read_records(self) -> list[str | None]:
        with records.report_corruption(self.path), pq.ParquetFile(self.get_content_path()) as file:
            return file.read_row_group(self.index, [self.column], use_threads=False)[0].to_pylist()


@dataclasses.dataclass(frozen=True)
class ArrowChunk(CorpusChunk):
    """Rows of the record batch at position `index`."""

    row_range: tuple[int, int] = (0, 0)

    def read_records(self) -> list[str | None]:
        _, batch = next(records.read_arrow_batches(self.path, self.index))
        with records.report_corruption(self.path):
            texts = batch[self.column][slice(*self.row_range)]
            texts.validate(full=True)  # A memory-mapped batch is not validated when it is read.
            return texts.to_pylist()


class _LineChunk(CorpusChunk):
    """The lines that start in a range of `CHUNK_BYTES` bytes."""

    def _decode_content(self, content: bytes, start: int) -> str:
        try:
            if files.is_binary(content):
                raise UnicodeDecodeError("utf-8", content, 0, 1, "")
            return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
        except UnicodeDecodeError as error:
            raise files.make_encoding_error(self._format_location(start + error.start)) from None

    def _format_location(self, position: int, line_offset: int = 0) -> str:
        with self.get_content_path().open("rb") as file:
            offsets = range(0, position, CHUNK_BYTES)
            blocks = (file.read(min(CHUNK_BYTES, position - offset)) for offset in offsets)
            newline_count = sum(block.count(b"\n") for block in blocks)
        return f"{self.path}, line {newline_count + line_offset + 1}"


class TextChunk(_LineChunk):
    """Lines of a text file, which are one document."""

    has_records = False

    def read_records(self) -> list[str | None]:
        with self.get_content_path().open("rb") as file:
            stop = self._find_start_offset(file, self.index + 1)
            start = file.seek(self._find_start_offset(file, self.index))
            return [self._decode_content(file.read(stop - start), start)]

    def _trim_whitespace(self, text: str) -> str:
        with self.get_content_path().open("rb") as file:
            file.seek(self._find_start_offset(file, self.index + 1))
            is_last = not file.read(CHUNK_BYTES).strip()
        text = text if self.index else re.sub(r"\A\s*\n", "", text)
        return text.rstrip() if is_last else text

    def _find_start_offset(self, file: io.BufferedReader, index: int) -> int:
        """Returns the byte offset of the first line that starts in chunk `index` or later."""
        if not index:
            return 0
        position = file.seek(index * CHUNK_BYTES - 1)
        if len(line := file.readline(CHUNK_BYTES)) < CHUNK_BYTES or line.endswith(b"\n"):
            return position + len(line)
        matches = (pattern.search(line, 1) for pattern in _BOUNDARY_PATTERNS)
        boundary = next(filter(None, matches), None)
        return position + (boundary.start() if boundary else 1)


@dataclasses.dataclass(frozen=True)
class JsonLinesChunk(_LineChunk):
    """Lines of a JSONL file, or of `converted_path`, which has the documents of another format."""

    converted_path: Path | None = None

    def get_content_path(self) -> Path:
        return self.converted_path or super().get_content_path()

    def read_records(self) -> list[str | None]:
        start, content = self._read_lines()
        column = DEFAULT_TEXT_COLUMN if self.converted_path else self.column
        texts = []
        for line_index, line in enumerate(self._decode_content(content, start).split("\n")):
            try:
                if line.strip():
                    texts.append(get_document(json.loads(line), column))
            except (ValueError, TypeError, RecursionError):
                location = self._format_location(start, line_index)
                raise make_record_error(location, column) from None
        return texts

    def _read_lines(self) -> tuple[int, bytes]:
        """Returns the offset and the bytes of the lines. A chunk inside a long line has none."""
        with self.get_content_path().open("rb") as file:
            if self.index:
                file.seek(self.index * CHUNK_BYTES - 1)
                file.readline(CHUNK_BYTES + 1)
            start = file.tell()
            content = file.read((self.index + 1) * CHUNK_BYTES - start)
            if content and not content.endswith(b"\n"):
                content += (line_end := file.readline(files.MAX_RECORD_BYTES))
                if len(line_end) == files.MAX_RECORD_BYTES and not line_end.endswith(b"\n"):
                    location = self._format_location(file.tell())
                    raise json_reader.make_length_error(location)
        return start, content


def _slice_characters(texts: list[str], start: float, stop: float) -> list[str]:
    """Returns the parts of `texts` from fraction `start` to `stop` of all their characters."""
    *offsets, length = itertools.accumulate(map(len, texts), initial=0)
    parts = (
        text[max(0, int(start * length) - offset) : max(0, int(stop * length) - offset)]
        for text, offset in zip(texts, offsets, strict=True)
    )
    return [part for part in parts if part]


def split_into_chunks(
    path: Path, text_column: str | None = None, keep_row_groups: bool = False
) -> Iterator[CorpusChunk]:
    """Yields the chunks of the file at `path`, in order."""
    suffix = files.get_file_suffix(path)
    if suffix == ".parquet":
        yield from _split_parquet(path, text_column, keep_row_groups)
    elif suffix == ".arrow":
        yield from _split_arrow(path, text_column)
    elif suffix in TEXT_SUFFIXES:
        yield from _split_lines(TextChunk(path, 0, 0))
    else:
        yield from _split_lines(_open_record_file(path, text_column))


def _split_lines(template: CorpusChunk) -> Iterator[CorpusChunk]:
    size = template.get_content_path().stat().st_size
    for index, start in enumerate(range(0, size, CHUNK_BYTES)):
        byte_count = min(CHUNK_BYTES, size - start)
        yield dataclasses.replace(template, index=index, byte_count=byte_count)


def _select_schema_column(path: Path, schema: pa.Schema, text_column: str | None) -> str:
    types = get_schema_types(schema)
    column = select_text_column(path, types, text_column)
    if types[column] not in ("string", "null"):
        raise make_column_error(path, types, column)
    return column


def _split_parquet(
    path: Path, text_column: str | None, keep_row_groups: bool
) -> Iterator[CorpusChunk]:
    with records.report_corruption(path):
        metadata = pq.read_metadata(files.decompress_file(path))
    column = _select_schema_column(path, metadata.schema.to_arrow_schema(), text_column)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    if keep_row_groups or all(
        group.total_byte_size <= MAX_ROW_GROUP_BYTES and group.num_rows <= MAX_ROW_GROUP_ROWS
        for group in groups
    ):
        for index, group in enumerate(groups):
            yield ParquetChunk(path, index, group.total_byte_size, column=column)
    else:
        yield from _split_lines(_open_copy(path, column))


def _split_arrow(path: Path, text_column: str | None) -> Iterator[CorpusChunk]:
    column = ""
    for position, batch in records.read_arrow_batches(path):
        column = column or _select_schema_column(path, batch.schema, text_column)
        byte_count = max(batch[column].nbytes, batch.num_rows)
        part_count = min(-(-byte_count // MAX_ARROW_CHUNK_BYTES), batch.num_rows)
        stops = [batch.num_rows * (part + 1) // part_count for part in range(part_count)]
        for row_range in itertools.pairwise([0, *stops]):
            part_bytes = byte_count // part_count
            yield ArrowChunk(path, position, part_bytes, column=column, row_range=row_range)


def _open_record_file(path: Path, text_column: str | None) -> JsonLinesChunk:
    """Returns the template of a JSON, CSV or TSV file's chunks. JSON lines are read in place."""
    is_csv = files.get_file_suffix(path) in records.DELIMITERS
    expected_column, column = text_column or DEFAULT_TEXT_COLUMN, ""
    sample = _iterate_sample(path, expected_column)
    if types := infer_record_types(sample, has_string_cells=is_csv):
        column = select_text_column(path, types, text_column)
    if not is_csv and json_reader.is_json_lines(path):
        return JsonLinesChunk(path, 0, 0, column=column)
    return _open_copy(path, column)


def _open_copy(path: Path, column: str) -> JsonLinesChunk:
    converted_path = _convert_to_jsonl(path.absolute(), files.get_file_version(path), column)
    return JsonLinesChunk(path, 0, 0, column=column, converted_path=converted_path)


def _iterate_sample(path: Path, expected_column: str) -> Iterator[dict]:
    """Yields the objects at the start of a file, up to the first that has `expected_column`."""
    for location, record in itertools.islice(records.read_records(path), SAMPLE_RECORD_COUNT):
        if isinstance(record, dict):
            yield record
            if expected_column in record:
                return
        elif not isinstance(record, str | None):
            raise make_record_error(location, expected_column)


@functools.cache
def _convert_to_jsonl(path: Path, version: tuple[int, ...], column: str) -> Path:
    """Copies the documents of a format that cannot be read from an offset, until process exit."""
    # `backslashreplace` writes a lone surrogate as its JSON escape.
    with (
        files.create_temporary_file("documents.jsonl", path) as converted_path,
        converted_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        encoder = json.JSONEncoder(ensure_ascii=False)
        for location, record in records.read_records(path, columns=[column]):
            try:
                text = encoder.encode(get_document(record, column))
            except TypeError:
                raise make_record_error(location, column) from None
            if len(text.encode(errors="replace")) > files.MAX_RECORD_BYTES:
                raise json_reader.make_length_error(location)
            file.write(f'{{"{DEFAULT_TEXT_COLUMN}": {text}}}\n')
    return converted_path
