import math

import pytest

from keras_nanochat.backends.common import get_gpu_dtypes
from keras_nanochat.distribution.estimates import ACCELERATORS, get_peak_flops

pytestmark = pytest.mark.one_backend
# Multiprocessors, the tensor cores' boost clock in GHz, and each multiprocessor's
# dense 16-bit FLOPs per cycle with float32 accumulation.
GPU_UNITS = {
    "NVIDIA H100 80GB HBM3": (132, 1.83, 4096),
    "NVIDIA H100 PCIe": (114, 1.62, 4096),
    "NVIDIA A100-SXM4-40GB": (108, 1.41, 2048),
    "NVIDIA L40S": (142, 2.52, 1024),
    "NVIDIA L4": (58, 2.04, 1024),
    "NVIDIA GeForce RTX 4090": (128, 2.52, 512),
    "Tesla T4": (40, 1.59, 1024),
}


@pytest.mark.parametrize("name", GPU_UNITS)
def test_gpu_peak_flops_equal_units_times_clock(name):
    assert get_peak_flops(name) == pytest.approx(math.prod(GPU_UNITS[name]) * 1e9, rel=0.015)


@pytest.mark.parametrize(
    ("hardware", "device_kind", "core_count"),
    [
        ("v4", "TPU v4", 2),
        ("v5e", "TPU v5 lite", 1),
        ("v5p", "TPU v5", 2),
        ("v6e", "TPU v6 lite", 1),
        ("tpu7x", "TPU7x", 1),
    ],
)
def test_tpu_specifications_match_pallas(hardware, device_kind, core_count):
    from jax._src import tpu_info

    version = tpu_info.chip_version_from_device_kind(device_kind)
    core = tpu_info.get_tpu_info_for_chip(version, core_count)
    expected = core_count * core.bf16_ops_per_second, core_count * core.hbm_capacity_bytes
    actual = get_peak_flops(device_kind), ACCELERATORS[hardware].memory_bytes
    assert actual == pytest.approx(expected, rel=0.01)


def test_devices_are_matched_by_whole_words_of_their_names():
    for name in ("NVIDIA L40", "NVIDIA T400", "NVIDIA RTX A1000", "cpu"):
        assert get_peak_flops(name) is None
    assert [get_peak_flops(f"NVIDIA {name}") for name in ("B200", "GB200")] == [2250e12, 2500e12]


def test_gpu_dtypes_follow_the_nvidia_or_amd_architecture():
    assert get_gpu_dtypes("7.5") == (False, ("int8",))
    assert get_gpu_dtypes("12.0") == (True, ("int8", "float8"))
    assert get_gpu_dtypes("gfx90a:sramecc+:xnack-") == get_gpu_dtypes("gfx1100") == (True, ())
    assert get_gpu_dtypes("gfx1030") == get_gpu_dtypes("") == (False, ())
