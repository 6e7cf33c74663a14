import pytest
from helpers import BACKEND

import keras_nanochat as kn
from keras_nanochat.commands.plan import POOL_FRACTION_VARIABLES


def test_plan_fits_the_step_into_the_backends_memory_pool(monkeypatch):
    for name in POOL_FRACTION_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    estimate = kn.plan(depth=20, hardware="a100-1")
    pool_bytes = {"jax": 30e9, "torch": 40e9}[BACKEND]
    assert estimate["usable_memory_bytes"] == pytest.approx(0.9 * pool_bytes)
    assert estimate["fits"] and estimate["bytes_per_device"] <= estimate["usable_memory_bytes"]
    assert kn.plan(hardware="v5e-8")["usable_memory_bytes"] == pytest.approx(0.9 * 17.2e9)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "1")
    larger = kn.plan(depth=20, hardware="a100-1")
    assert (larger["device_batch_size"] > estimate["device_batch_size"]) == (BACKEND == "jax")
