"""Integer rounding and range checks."""

import math
import numbers


def round_up_to_bucket(size: int, minimum: int = 1) -> int:
    """Returns the smallest `minimum * 2**n` that is at least `size`."""
    return minimum << ((max(size, 1) - 1) // minimum).bit_length()


def round_up(value: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple


def check_range(
    name: str, value: float, minimum: float, maximum: float = math.inf, *, integer: bool = False
) -> None:
    """Raises ValueError unless the parameter `name` is finite and within the inclusive limits."""
    has_valid_type = not integer or isinstance(value, numbers.Integral)
    if not (has_valid_type and minimum <= value <= maximum and abs(value) < math.inf):
        limits = f"from {minimum} to {maximum}" if maximum < math.inf else f"at least {minimum}"
        raise ValueError(f"{name}={value!r} must be {'an integer, ' * integer}{limits}.")
