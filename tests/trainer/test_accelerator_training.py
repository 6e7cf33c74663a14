"""Training options and defaults for accelerators, on emulated hardware."""

import gzip
import json

import numpy as np
import pytest
from helpers import BACKEND, TOY_FLAGS, build_tiny_lm, generate_stories, generate_token_ids

import keras_nanochat as kn
from keras_nanochat import backends

BENCH_FLAGS = {k: v for k, v in TOY_FLAGS.items() if k not in ("eval_tokens", "sample_every")}


def emulate_device(monkeypatch, **fields):
    device = backends.devices.get_device_info()._replace(**fields)
    monkeypatch.setattr(backends.devices, "get_device_info", lambda: device)


@pytest.mark.verify
def test_8bit_training_converges_like_bfloat16(monkeypatch):
    emulate_device(monkeypatch, matmul_dtypes=("float8", "int8"))

    def train_model(matmul_dtype):
        lm = build_tiny_lm(
            trained=False, dtype=None, num_layers=1, hidden_dim=128, num_query_heads=1
        )
        schedule = kn.Schedule(steps=100, warmup_steps=10, warmdown_steps=70, final_lr_frac=0)
        schedule = schedule._replace(smear_lr=0.01)  # At 0.2, backout makes the result chaotic.
        lm.compile(kn.MuonAdamW(schedule=schedule), precision="bfloat16", matmul_dtype=matmul_dtype)
        lm.fit(generate_stories(2000), batch_size=8, steps_per_epoch=100, verbose=0)
        return lm.evaluate(generate_stories(200, seed=1), verbose=0)

    expected = train_model(None)
    assert expected < 0.1 * np.log(500)
    for matmul_dtype in ("float8", "int8"):
        loss = train_model(matmul_dtype)
        print(f"Validation loss: {loss:.4f} with {matmul_dtype}, {expected:.4f} with bfloat16")
        assert loss != expected and loss == pytest.approx(expected, rel=0.005)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"fp8": True}, "'float8' needs hardware support"),
        ({"int8_training": True}, "'int8' needs hardware support"),
        ({"fp8": True, "int8_training": True}, "mutually exclusive"),
        ({"attention_block_size": 100}, "multiple of 128"),
    ],
)
def test_unsupported_options_are_rejected(flags, message):
    with pytest.raises(ValueError, match=message):
        kn.bench(**BENCH_FLAGS, **flags)


def test_gpu_compiles_only_long_runs(monkeypatch):
    lm = build_tiny_lm(trained=False)
    emulate_device(monkeypatch, platform="gpu", name="NVIDIA H100", memory_bytes=80 * 10**9)

    def is_compiled(token_count, **options):
        lm.compile(**options)
        lm.planner.plan_run(token_count, is_masked=False)
        return lm.get_execution_plan((4, 32)).compile_regions

    assert is_compiled(1e12) and not is_compiled(1e6)
    assert is_compiled(1e6, jit_compile=True) and not is_compiled(1e12, jit_compile=False)
    assert not is_compiled(1e12, eager=True)
    emulate_device(monkeypatch, can_compile=False)
    assert not is_compiled(1e12)


@pytest.mark.skipif(BACKEND != "torch", reason="XLA knows a step's memory before it runs")
def test_torch_halves_the_micro_batch_after_running_out_of_memory(monkeypatch):
    import torch

    def train_model(micro_batch_size):
        lm = build_tiny_lm(num_layers=1)
        lm.compile(micro_batch_size=micro_batch_size)
        lm.fit(generate_token_ids(8, 33), batch_size=8, epochs=2, verbose=0)
        return lm.get_weights()

    expected, attend = train_model(2), backends.attention.compute_attention

    def attend_within_memory(query, *args, **options):
        if len(query) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return attend(query, *args, **options)

    monkeypatch.setattr(backends.attention, "compute_attention", attend_within_memory)
    assert all(map(np.array_equal, train_model(8), expected))


@pytest.mark.verify
def test_bench_reports_the_fastest_flags_and_writes_a_profile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    emulate_device(monkeypatch, device_count=1)
    flags = BENCH_FLAGS | {"total_batch_size": 64}
    report = kn.bench(**flags, num_iterations=1, tune=True, profile=True)
    assert set(report["trials"]) == {"defaults", "--device-batch-size 1"}
    assert report["tokens_per_second"] == max(report["trials"].values())
    assert (
        report["trials"][report["best_flags"].removeprefix("the ")] == report["tokens_per_second"]
    )
    trace = next(tmp_path.glob("profile/**/*trace.json.gz"))
    assert json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
