from types import SimpleNamespace

import pytest
from helpers import BACKEND

pytestmark = pytest.mark.skipif(BACKEND != "torch", reason="torch-tpu is a torch device")


@pytest.mark.parametrize("memory_field", ["total_memory", "hbm_bytes_per_device"])
def test_device_info_reads_memory_of_each_torch_tpu_release(monkeypatch, memory_field):
    import torch

    from keras_nanochat.backends.torch import xla

    properties = SimpleNamespace(name="TPU v5e", **{memory_field: 2**34})
    device_module = SimpleNamespace(get_device_properties=lambda: properties)
    monkeypatch.setattr(torch, "tpu", device_module, raising=False)
    monkeypatch.setattr(xla, "DEVICE_TYPE", "tpu")
    assert xla.get_device_info.__wrapped__()[:4] == ("tpu", "TPU v5e", 1, 2**34)
