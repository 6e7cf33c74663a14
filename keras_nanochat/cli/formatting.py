"""Printing a command's result, as JSON or as aligned text tables."""

import contextlib
import json
import re
import sys
from collections.abc import Sequence
from typing import Any

import keras_nanochat
from keras_nanochat.commands.ablation.tables import build_tables
from keras_nanochat.evaluation.results import format_result

# Control characters other than tab and newline, and Unicode bidirectional overrides.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def redirect_stdout_to_stderr() -> contextlib.AbstractContextManager:
    """Returns a context that sends `sys.stdout` to stderr.

    Keras, kagglehub and the user's own code print messages there. kagglehub keeps the stream that
    it finds at import, so imports need this context too.
    """
    return contextlib.redirect_stdout(sys.stderr)


def escape_control_characters(text: str) -> str:
    """Returns `text` with terminal control characters escaped, as in `\\x1b`."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_table(result: dict[str, Any]) -> str:
    """Returns one line for each value of `result`, with nested dictionaries flattened."""
    entries = []
    for name, value in result.items():
        if isinstance(value, dict) and "standard_error" in value:
            entries.append((name, format_result(value)))
        elif isinstance(value, dict):
            entries += [(f"{name}: {key}", _format_value(name, x)) for key, x in value.items()]
        else:
            entries.append((name, _format_value(name, value)))
    return _align_columns(entries)


def _format_value(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return " ".join(_format_value(name, item) for item in value) or "none"
    if isinstance(value, int):
        return f"{value / 1e9:,.2f} GB" if "bytes" in name else f"{value:,}"
    if isinstance(value, float):
        if name.endswith("mfu"):
            return f"{value:.1%}"
        return f"{value:,.0f}" if 1e4 <= value < 1e9 else f"{value:,.5g}"
    return str(value)


def _align_columns(table: Sequence[Sequence[str]]) -> str:
    rows = [[escape_control_characters(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _format_comparison(result: dict[str, Any]) -> str:
    sections = [f"{title}\n{_align_columns(x)}" for title, x in build_tables(result).items()]
    return "\n\n".join([*sections, f"The curves are in {result['page']}."])


def print_result(function_name: str, as_json: bool, **flags: Any) -> int:
    """Calls the public function `function_name`, prints its result and returns the exit status."""
    with redirect_stdout_to_stderr():
        result = getattr(keras_nanochat, function_name)(**flags)
    format_text = _format_comparison if function_name in ("sweep", "compare") else format_table
    print(json.dumps(result) if as_json else format_text(result))
    return int(result.get("ok") is False)
