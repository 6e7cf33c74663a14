"""Selects the column of a table or the key of a record that holds the documents."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import pyarrow as pa

DEFAULT_TEXT_COLUMN = "text"
MAX_PRINTED_COLUMNS = 20
# Anything else may be the first row of a file that has no header.
_COLUMN_NAME_PATTERN = re.compile(r"[^\W\d][\w-]{0,39}(?:[ .][\w-]+){0,2}")
_NUMERIC_CELL_PATTERN = re.compile(r"(?i:true|false|[-+\d\s.,:/%]*\d(?:e[-+]?\d+)?%?)")
_SCALAR_TYPES = ("number", "null")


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
