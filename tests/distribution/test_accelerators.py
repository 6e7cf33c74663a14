import pytest

from keras_nanochat.backends.common import get_gpu_dtypes
from keras_nanochat.distribution.accelerators import get_peak_flops

pytestmark = pytest.mark.one_backend
PEAK_FLOPS = {
    "TPU v5 lite": 197e12,
    "TPU v5": 459e12,
    "TPU7x": 1155e12,
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA B200": 2250e12,
    "NVIDIA GB200": 2500e12,
    "NVIDIA L4": 121e12,
    "NVIDIA L40S": 362e12,
    "Tesla T4": 65e12,
    "NVIDIA L40": None,
    "NVIDIA T400": None,
    "NVIDIA RTX A1000": None,
    "cpu": None,
}


def test_peak_flops_are_looked_up_by_whole_words_of_the_device_name():
    assert {name: get_peak_flops(name) for name in PEAK_FLOPS} == PEAK_FLOPS


def test_gpu_dtypes_follow_the_nvidia_or_amd_architecture():
    assert get_gpu_dtypes("7.5") == (False, ("int8",))
    assert get_gpu_dtypes("12.0") == (True, ("int8", "float8"))
    assert get_gpu_dtypes("gfx90a:sramecc+:xnack-") == get_gpu_dtypes("gfx1100") == (True, ())
    assert get_gpu_dtypes("gfx1030") == get_gpu_dtypes("") == (False, ())
