"""A streaming reader of JSON arrays, JSON lines and concatenated JSON values."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TextIO

from keras_nanochat.data.readers import files

BLOCK_LENGTH = 2**16
_NON_WHITESPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


def has_roles(items: list) -> bool:
    """Returns whether the first of `items` is a message, with a `role` or `from` key."""
    return bool(items) and isinstance(items[0], Mapping) and bool({"role", "from"} & {*items[0]})


class _JsonScanner:
    """A position in a text file. It buffers one block, or else one value."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.buffer, self.position, self.line = file, "", 0, 1

    def peek_character(self) -> str:
        """Skips whitespace, and returns the next character, or "" at the end of the file."""
        while not (match := _NON_WHITESPACE.search(self.buffer, self.position)):
            self.advance_to(len(self.buffer))
            if not self._extend_buffer():
                return ""
        self.advance_to(match.start())
        return match[0]

    def consume_character(self, expected: str) -> bool:
        """Skips the next character if it is `expected`, and returns whether it was."""
        if is_expected := self.peek_character() == expected:
            self.position += 1
        return is_expected

    def advance_to(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def skip_line(self) -> str:
        """Skips the rest of the line, and returns the part of it that was in the last buffer."""
        while (end := self.buffer.find("\n", self.position) + 1) == 0:
            self.position = len(self.buffer)
            if not self._extend_buffer():
                return ""
        text = self.buffer[self.position : end]
        self.advance_to(end)
        return text

    def read_value(self, location: str) -> object:
        """Returns the next value. On `ValueError`, which names `location`, the position is kept."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
                # A number at the end of the buffer may continue in the next block.
                if end < len(self.buffer) or not self._extend_buffer(location):
                    break
            except json.JSONDecodeError as error:
                if files.has_invalid_bytes(self.buffer[self.position : error.pos + 1]):
                    raise files.make_encoding_error(location) from None
                # A string has no line break, so an error before one is not due to truncation.
                if self.buffer.find("\n", error.pos) >= 0 or not self._extend_buffer(location):
                    raise _make_syntax_error(location, error.msg.removesuffix(" at")) from None
            except RecursionError:
                raise _make_syntax_error(location, "it is nested too deeply") from None
        if files.has_invalid_bytes(self.buffer[self.position : end]):
            raise files.make_encoding_error(location)
        self.advance_to(end)
        return value

    def _extend_buffer(self, location: str = "") -> bool:
        """Doubles the unread text, so that a long value is parsed in linear time."""
        if (unread_length := len(self.buffer) - self.position) > files.MAX_RECORD_BYTES:
            raise make_length_error(location)
        max_length = files.MAX_RECORD_BYTES + 1 - unread_length
        if block := self.file.read(max(BLOCK_LENGTH, min(unread_length, max_length))):
            self.buffer, self.position = self.buffer[self.position :] + block, 0
        return bool(block)


def make_length_error(location: str) -> ValueError:
    """Returns the error for a record that exceeds `MAX_RECORD_BYTES`."""
    return ValueError(
        f"{location}, is longer than the limit of {files.MAX_RECORD_BYTES >> 20} MB. Write one "
        "record per line, or save a long document as a .txt file."
    )


def _make_syntax_error(location: str, reason: str) -> ValueError:
    return ValueError(
        f"{location}, starts a record that is not valid JSON ({reason}). Fix or remove it."
    )


def _is_array(path: Path) -> bool:
    """Returns whether the file is one array of records, and not lists that are records."""
    with files.open_text(path) as file:
        scanner = _JsonScanner(file)
        if not scanner.consume_character("["):
            return False
        if scanner.peek_character() == "]":  # An empty list is a record if others follow it.
            return scanner.consume_character("]") and not scanner.peek_character()
        try:
            return not has_roles([scanner.read_value("")])
        except ValueError:
            return files.get_file_suffix(path) == ".json"


def is_json_lines(path: Path) -> bool:
    """Returns whether the first value is a record that is alone on its line."""
    with files.open_text(path) as file:
        scanner = _JsonScanner(file)
        if scanner.peek_character() in ("", "["):
            return False
        first_line = scanner.line
        scanner.read_value(f"{path}, line {first_line}")
        return scanner.line == first_line and (
            not scanner.peek_character() or scanner.line > first_line
        )


def read_json(path: Path) -> Iterator[tuple[str, object]]:
    """Yields each record with its location. An invalid line yields its `ValueError` as the record.

    An error in an array or in a multi-line value is raised, since the next record's start is
    unknown.
    """
    is_array = _is_array(path)
    with files.open_text(path) as file:
        scanner = _JsonScanner(file)
        yield from _read_array(path, scanner) if is_array else _read_values(path, scanner)


def _read_values(path: Path, scanner: _JsonScanner) -> Iterator[tuple[str, object]]:
    while scanner.peek_character():
        location = f"{path}, line {scanner.line}"
        try:
            value = scanner.read_value(location)
        except ValueError as error:
            if scanner.skip_line().strip() in ("{", "[") and scanner.peek_character() == '"':
                raise
            value = error
        yield location, value


def _read_array(path: Path, scanner: _JsonScanner) -> Iterator[tuple[str, object]]:
    scanner.consume_character("[")
    item_number = 0
    while not scanner.consume_character("]"):
        item_number += 1
        has_separator = item_number == 1 or scanner.consume_character(",")
        scanner.peek_character()
        location = f"{path}, item {item_number}, line {scanner.line}"
        if not has_separator:
            raise _make_syntax_error(location, "Expecting ',' or ']'")
        yield location, scanner.read_value(location)
    if scanner.peek_character():
        raise ValueError(
            f"{path}, line {scanner.line}, follows the end of a JSON array of records. Save one "
            "array, or one record per line."
        )
