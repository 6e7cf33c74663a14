"""A streaming reader of CSV and TSV files, as spreadsheets and scripts save them."""

import collections
import csv
import re
from collections.abc import Iterator
from pathlib import Path

from keras_nanochat.data.readers import files

DELIMITERS = {".csv": ",;\t|", ".tsv": "\t"}  # The first is the default.
_DELIMITER_LINE = re.compile(r'"?sep=(.)"?\s*')  # Excel's optional first line
type Row = tuple[int, list[str] | csv.Error]  # a line number, and the fields that start on it


def read_csv(path: Path) -> Iterator[tuple[str, dict[str, str] | ValueError]]:
    """Yields each row as strings by column name, or as the `ValueError` that it causes."""
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_RECORD_BYTES))
    separator = _find_separator(path)
    delimiter = separator[0]
    # Spreadsheets and pandas quote TSV fields. In other TSV files a quote is an ordinary character.
    is_quoted = delimiter != "\t" or not any(
        isinstance(fields, csv.Error) for _, fields in _read_rows(path, separator, True)
    )
    header: list[str] = []
    for line, fields in _read_rows(path, separator, is_quoted):
        location = f"{path}, line {line}"
        if isinstance(fields, csv.Error):  # The start of the next row is unknown.
            raise ValueError(
                f"{location}, starts a row that is not valid CSV ({fields}). Enclose a field that "
                "has a quote in quotes, and double each quote inside it."
            )
        if not header:
            header = _parse_header(location, fields)
            header_line = line
        elif any(map(files.has_invalid_bytes, fields)):
            yield location, files.make_encoding_error(location)
        elif not any(fields):
            continue
        elif any(fields[len(header) :]) or any(header[len(fields) :]):
            message = (
                f"{location}, has {len(fields)} fields, and the header on line {header_line} has "
                f"{len(header)}. The first row must name the columns, and a field that contains "
                f"{delimiter!r} must be in quotes."
            )
            yield location, ValueError(message)
        else:
            # An unnamed column is pandas's index or a spreadsheet's padding, if it is not text.
            pairs = enumerate(zip(header, fields, strict=False), 1)
            yield location, {k or f"column {n}": v for n, (k, v) in pairs if k or v}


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


def _read_rows(path: Path, separator: str, is_quoted: bool) -> Iterator[Row]:
    """Yields the rows other than blank lines, up to and including the first syntax error."""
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
        except csv.Error as error:
            yield line, error
