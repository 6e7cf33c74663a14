"""Formatting a command's result as an aligned text table."""

import re
from typing import Any

from keras_nanochat.evaluation.results import format_result

# Control characters other than tab and newline, and Unicode bidirectional overrides.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Returns `text` with terminal control characters escaped, as in `\\x1b`."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_table(result: dict[str, Any]) -> str:
    """Returns one line for each value of `result`, with nested dictionaries flattened."""
    entries = []
    for name, value in result.items():
        if isinstance(value, dict) and "standard_error" in value:
            entries.append((escape_control_characters(name), format_result(value)))
        elif isinstance(value, dict):
            entries += [
                (f"{name}: {key}", _format_value(name, item)) for key, item in value.items()
            ]
        else:
            entries.append((name, _format_value(name, value)))
    name_width = max(len(name) for name, _ in entries)
    return "\n".join(f"{name:<{name_width}}  {text}" for name, text in entries)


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
    return escape_control_characters(str(value))
