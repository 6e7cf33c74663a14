"""Chunks of a corpus file's documents, which can be read independently and in any order."""

import dataclasses
import functools
import io
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from keras_nanochat.data.discovery.data_files import TEXT_SUFFIXES
from keras_nanochat.data.readers import files, json_reader, records

DEFAULT_TEXT_COLUMN = "text"
# Anything else may be the first row of a file that has no header.
_COLUMN_NAME_PATTERN = re.compile(r"[^\W\d][\w-]{0,39}(?:[ .][\w-]+){0,2}")
_NUMERIC_CELL_PATTERN = re.compile(r"(?i:true|false|[-+\d\s.,:/%]*\d(?:e[-+]?\d+)?%?)")
# Where the values of a column have different types, the last of these is the column's.
_TYPE_PRECEDENCE = ("null", "number", "string", "nested")
CHUNK_BYTES = 2**20
MAX_ARROW_CHUNK_BYTES = 2**23
# A larger row group is streamed into a copy. Repeated texts are large only in their row count.
MAX_ROW_GROUP_BYTES, MAX_ROW_GROUP_ROWS = 2**24, 2**15
SAMPLE_RECORD_COUNT = 100  # The records from which a file's columns are inferred.
# An oversized line is split at a space, or else at a UTF-8 character boundary.
_BOUNDARY_PATTERNS = (re.compile(b" "), re.compile(b"[^\x80-\xbf]"))


def _get_arrow_type_name(data_type: pa.DataType) -> str:
    """Returns one of `_TYPE_PRECEDENCE`, or else Arrow's name, such as "binary"."""
    if pa.types.is_dictionary(data_type):
        data_type = data_type.value_type
    if pa.types.is_nested(data_type):
        return "nested"
    if pa.types.is_primitive(data_type) or pa.types.is_decimal(data_type):
        return "number"
    return "string" if "string" in str(data_type) else str(data_type)


def _select_schema_column(path: Path, schema: pa.Schema, text_column: str | None) -> str:
    """Returns the text column of a parquet or Arrow file."""
    fields = (x for x in schema if not x.name.startswith("__index_level"))  # pandas's index
    types = {field.name: _get_arrow_type_name(field.type) for field in fields}
    return _select_column(path, types, text_column, valid_types=("string", "null"))


def _select_record_column(path: Path, text_column: str | None) -> str:
    """Returns the text column of a JSON, CSV or TSV file, or "" if its records are strings."""
    is_csv = files.get_file_suffix(path) in records.DELIMITERS
    expected, types = text_column or DEFAULT_TEXT_COLUMN, dict[str, str]()
    for location, record in itertools.islice(records.read_records(path), SAMPLE_RECORD_COUNT):
        if isinstance(record, str | None):
            continue
        if not isinstance(record, dict):
            raise make_record_error(location, expected)
        if expected in record:
            return expected
        for name, value in record.items():
            if value is None or (is_csv and not value.strip()):
                type_name = "null"
            elif isinstance(value, str):
                is_numeric = is_csv and _NUMERIC_CELL_PATTERN.fullmatch(value.strip())
                type_name = "number" if is_numeric else "string"
            else:
                type_name = "nested" if isinstance(value, list | dict) else "number"
            types[name] = max(types.get(name, "null"), type_name, key=_TYPE_PRECEDENCE.index)
    return _select_column(path, types, text_column, _TYPE_PRECEDENCE) if types else ""


def _select_column(
    path: Path, types: Mapping[str, str], text_column: str | None, valid_types: Sequence[str]
) -> str:
    """Returns `text_column`, or else "text" in any case, or else the only column of strings."""
    expected = DEFAULT_TEXT_COLUMN if text_column is None else text_column
    matches = [name for name in types if name.casefold() == expected.casefold()]
    if expected in types or len(matches) == 1:
        if types[name := expected if expected in types else matches[0]] in valid_types:
            return name
    elif text_column is None and not any(map(_NUMERIC_CELL_PATTERN.fullmatch, types)):
        match [column for column in types.items() if column[1] not in ("number", "null")]:
            case [(name, "string")] if _COLUMN_NAME_PATTERN.fullmatch(name):
                return name
    columns = ", ".join(f"{name[:40]!r} ({type_name})" for name, type_name in types.items())
    raise ValueError(
        f"{path} has no column of strings named {expected!r}. Its columns are: {columns:.1000}. "
        "Name the one that has the documents with --text-column (text_column= in Python), or move "
        "the file out of the corpus. In CSV and TSV, the first row must be a header. "
        "Conversations are not a corpus: `sft` trains on them."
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
    trims_whitespace: bool = True  # Whether a text file loses its leading and trailing blank lines.
    has_records: ClassVar[bool] = True  # Whether the format delimits documents.
    is_planned: ClassVar[bool] = False  # Whether reading it may first download its file.

    def get_content_path(self) -> Path:
        """Returns the file that is read, which for some formats is a temporary copy of `path`."""
        return files.decompress_file(self.path)

    def read_records(self) -> list[str | None]:
        """Returns all documents in the chunk, including null and empty ones."""
        raise NotImplementedError

    def read_documents(self) -> list[str]:
        """Returns the non-empty documents in `text_range`."""
        texts = [text for text in self.read_records() if text and not text.isspace()]
        start, stop = self.text_range
        if self.slices_documents or len(texts) == 1:
            return _slice_characters(texts, start, stop)
        return texts[int(start * len(texts)) : int(stop * len(texts))]


class ParquetChunk(CorpusChunk):
    """A row group."""

    def read_records(self) -> list[str | None]:
        with files.report_corruption(self.path), pq.ParquetFile(self.get_content_path()) as file:
            return file.read_row_group(self.index, [self.column], use_threads=False)[0].to_pylist()


@dataclasses.dataclass(frozen=True)
class ArrowChunk(CorpusChunk):
    """Rows of the record batch at position `index`."""

    row_range: tuple[int, int] = (0, 0)

    def read_records(self) -> list[str | None]:
        _, batch = next(records.read_arrow_batches(self.path, self.index))
        with files.report_corruption(self.path):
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
            text = self._decode_content(file.read(stop - start), start)
            is_last = not (file.peek().strip() or file.read(CHUNK_BYTES).strip())
        if self.trims_whitespace:
            text = text if self.index else re.sub(r"\A\s*\n", "", text)
            text = text.rstrip() if is_last else text
        return [text]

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
    """Returns the chunks of the file at `path`, in order."""
    suffix = files.get_file_suffix(path)
    if suffix in TEXT_SUFFIXES:
        return _split_lines(TextChunk(path, 0, 0))
    if suffix == ".arrow":
        return _split_arrow(path, text_column)
    if suffix == ".parquet":
        with files.report_corruption(path):
            metadata = pq.read_metadata(files.decompress_file(path))
        column = _select_schema_column(path, metadata.schema.to_arrow_schema(), text_column)
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        if keep_row_groups or all(
            group.total_byte_size <= MAX_ROW_GROUP_BYTES and group.num_rows <= MAX_ROW_GROUP_ROWS
            for group in groups
        ):
            sizes = enumerate(group.total_byte_size for group in groups)
            return (ParquetChunk(path, index, size, column=column) for index, size in sizes)
    else:
        column = _select_record_column(path, text_column)
        if suffix not in records.DELIMITERS and json_reader.is_json_lines(path):
            return _split_lines(JsonLinesChunk(path, 0, 0, column=column))
    converted_path = _convert_to_jsonl(path.absolute(), files.get_file_version(path), column)
    return _split_lines(JsonLinesChunk(path, 0, 0, column=column, converted_path=converted_path))


def _split_lines(template: CorpusChunk) -> Iterator[CorpusChunk]:
    size = template.get_content_path().stat().st_size
    for index, start in enumerate(range(0, size, CHUNK_BYTES)):
        byte_count = min(CHUNK_BYTES, size - start)
        yield dataclasses.replace(template, index=index, byte_count=byte_count)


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
