"""Parsing and checks that the flag dataclasses share."""

import math
import re
from collections.abc import Iterable
from typing import Any

from keras_nanochat.utils.integers import check_range


def parse_duration(duration: str | float) -> float:
    """Returns the seconds in a duration such as "8h30m", "90s" or 90."""
    if isinstance(duration, int | float) and duration >= 0:
        return duration
    decimal = r"(\d+(?:\.\d+)?)"
    match = re.fullmatch(f"(?:{decimal}h)?(?:{decimal}m)?(?:{decimal}s?)?", str(duration))
    if not match or not any(match.groups()):
        raise ValueError(f"{duration!r} is not a duration. Write one like 8h30m, 15m or 90s.")
    return sum(float(n or 0) * unit for n, unit in zip(match.groups(), (3600, 60, 1), strict=True))


def format_duration(seconds: float) -> str:
    """Returns a duration in the form that `parse_duration` reads, such as "8h30m" or "1m5s"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    counts = {"h": hours, "m": minutes, "s": 0 if hours else seconds}
    return "".join(f"{count}{unit}" for unit, count in counts.items() if count) or "0s"


def check_field_ranges(
    settings: object, names: Iterable[str], minimum: float, maximum: float = math.inf
) -> None:
    """Checks the range of each field in `names`, unless it is None."""
    for name, value in select_fields(settings, *names).items():
        if value is not None:
            check_range(name, value, minimum, maximum)


def select_fields(settings: object, *names: str) -> dict[str, Any]:
    """Returns the fields `names` of `settings`."""
    return {name: getattr(settings, name) for name in names}
