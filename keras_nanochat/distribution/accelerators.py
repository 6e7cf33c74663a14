"""Vendors' specifications of known accelerators."""

import re
from typing import NamedTuple


class AcceleratorSpec(NamedTuple):
    """One accelerator. `names` are lower-case whole words of its name in JAX or torch."""

    names: tuple[str, ...]
    peak_flops: float  # FLOP/s in dense bfloat16, or float16 where it has no bfloat16
    memory_bytes: float

    @property
    def is_gpu(self) -> bool:
        """Whether this is a GPU, and not a TPU."""
        return not self.names[0].startswith("tpu")


# The first match counts, so a name comes before any that it contains. A TPU's memory is
# that of `pallas.tpu.get_tpu_info`.
ACCELERATORS = {
    "v5e": AcceleratorSpec(("tpu v5 lite", "tpu v5e"), 197e12, 17.2e9),
    "v6e": AcceleratorSpec(("tpu v6 lite", "tpu v6e"), 918e12, 34.4e9),
    "v5p": AcceleratorSpec(("tpu v5", "tpu v5p"), 459e12, 103e9),
    "tpu7x": AcceleratorSpec(("tpu7x",), 1155e12, 103e9),  # a core, which JAX calls a device
    "v4": AcceleratorSpec(("tpu v4",), 275e12, 34.4e9),
    "gb200": AcceleratorSpec(("gb200",), 2500e12, 186e9),
    "b200": AcceleratorSpec(("b200",), 2250e12, 180e9),
    "h100-pcie": AcceleratorSpec(("h100 pcie",), 756e12, 80e9),
    "h100-nvl": AcceleratorSpec(("h100 nvl",), 835e12, 94e9),
    "h100": AcceleratorSpec(("h100",), 989e12, 80e9),
    "h200-nvl": AcceleratorSpec(("h200 nvl",), 836e12, 141e9),
    "h200": AcceleratorSpec(("h200", "gh200"), 989e12, 141e9),
    "a100-80gb": AcceleratorSpec(("a100-sxm4-80gb", "a100 80gb"), 312e12, 80e9),
    "a100": AcceleratorSpec(("a100",), 312e12, 40e9),
    "l40s": AcceleratorSpec(("l40s",), 362e12, 48e9),
    "l4": AcceleratorSpec(("l4",), 121e12, 24e9),
    "t4": AcceleratorSpec(("t4",), 65e12, 16e9),
    "rtx4090": AcceleratorSpec(("rtx 4090",), 165.2e12, 24e9),
}


def get_peak_flops(device_name: str) -> float | None:
    """Returns a device's peak FLOP/s, or None for an unknown device."""
    matches = (
        accelerator
        for accelerator in ACCELERATORS.values()
        if re.search(rf"\b({'|'.join(accelerator.names)})\b", device_name.lower())
    )
    return next((accelerator.peak_flops for accelerator in matches), None)


def parse_hardware(hardware: str) -> tuple[AcceleratorSpec, int]:
    """Returns the accelerator and count in a name such as "v5e-8". The default count is 1."""
    name, _, count = hardware.lower().rpartition("-")
    name, count = (name, count) if count.isdigit() else (hardware.lower(), "1")
    # Google names v4 and v5p slices by their cores, of which a TPU has two.
    device_count = -(-int(count) // 2) if name in ("v4", "v5p") else int(count)
    if name not in ACCELERATORS or device_count < 1:
        raise ValueError(
            f"Unknown hardware {hardware!r}. Write NAME-COUNT, as in v5e-8, with one of the names "
            f"{', '.join(ACCELERATORS)}."
        )
    return ACCELERATORS[name], device_count


def compute_mfu(flops_per_second: float, device_name: str, device_count: int) -> dict[str, float]:
    """Returns `{"mfu": ...}`, or an empty dictionary for an unknown device."""
    peak = get_peak_flops(device_name)
    return {"mfu": round(flops_per_second / (peak * device_count), 4)} if peak else {}
