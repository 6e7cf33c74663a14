"""`plan`, `doctor` and `bench`."""

import importlib.metadata
import json

import pytest
from helpers import TOY_FLAGS, format_flags, jax_only, run_cli, run_script

import keras_nanochat as kn
from keras_nanochat import backends
from keras_nanochat.backends.common import DeviceInfo
from keras_nanochat.cli.formatting import format_table
from keras_nanochat.commands import doctor
from keras_nanochat.trainer import planner


@pytest.mark.one_backend
def test_documented_runs_fit_device_memory():
    arguments = format_flags(depth=24, target_param_data_ratio=8, hardware="v5e-8")
    d24 = json.loads(run_cli("plan", *arguments, "--json").stdout)
    assert d24["fits"] and not d24["recompute"] and d24["bytes_per_device"] < 16e9
    assert d24["hours"] == pytest.approx(20.5, abs=0.1) and "estimates" in d24["note"]
    assert d24["peak_disk_bytes"]["out_with_scratch"] < 20e9 < d24["peak_disk_bytes"]["out"]
    d12 = kn.plan(depth=12, hardware="v5e-1")
    assert d12["fits"] and d12["bytes_sent_per_device_per_update"] == 0
    assert not kn.plan(depth=24, hardware="v5e-1")["fits"]
    with pytest.raises(ValueError, match="Unknown hardware 'v9-8'"):
        kn.plan(hardware="v9-8")


@pytest.mark.one_backend
def test_plan_counts_the_lookahead_slots():
    baseline, extended = (kn.plan(depth=4, hardware="v5e-1", lookahead=x) for x in (0, 0.3))
    assert extended["bytes_per_device"] - baseline["bytes_per_device"] == 4 * baseline["parameters"]


@pytest.mark.one_backend
def test_plan_initializes_no_device():
    script = "import keras_nanochat as kn, jax; kn.plan(depth=32)\n"
    script += "print(jax._src.xla_bridge.backends_are_initialized())"
    assert run_script(script).stdout.strip() == "False"


def make_verify_param(*values):
    return pytest.param(*values, marks=pytest.mark.verify)


@jax_only
@pytest.mark.parametrize(
    ("depth", "length", "device_count", "options"),
    [
        (4, 512, 8, {"device_batch_size": 2}),
        make_verify_param(8, 1024, 8, {"device_batch_size": 2, "layout": "data"}),
        make_verify_param(8, 1024, 8, {"device_batch_size": 2, "model_parallel": 2}),
        make_verify_param(8, 2048, 8, {"device_batch_size": 4, "recompute": True}),
        make_verify_param(12, 2048, 1, {}),
        make_verify_param(24, 2048, 8, {}),
    ],
)
def test_plan_matches_xla_memory_analysis(depth, length, device_count, options, monkeypatch):
    from abstract import build_abstract_step

    plan = kn.plan(depth=depth, max_seq_len=length, hardware=f"v5e-{device_count}", **options)
    kn.distribute(options.get("layout"), options.get("model_parallel", 1), num_devices=device_count)
    monkeypatch.setattr(planner, "CPU_CHUNK_LOGITS", 2**26)  # as on an accelerator
    device = backends.devices.get_device_info()._replace(memory_bytes=plan["device_memory_bytes"])
    monkeypatch.setattr(backends.devices, "get_device_info", lambda: device)
    lm, *arguments = build_abstract_step(
        kn.Architecture.from_depth(depth, max_sequence_length=length),
        plan["total_batch_size"] // length,
        micro_batch_size=plan["device_batch_size"],
        recompute=plan["recompute"],
    )
    compiled_bytes = backends.train_step.get_compiled_memory_bytes(
        backends.train_step.compile_train_step(lm, *arguments)
    )
    print(f"d{depth} {options}: plan {plan['bytes_per_device']:,} bytes, XLA {compiled_bytes:,}")
    # An estimate that is too low is the unsafe error: `plan` leaves only 10% of the memory free.
    assert 0.9 * compiled_bytes <= plan["bytes_per_device"] <= 1.25 * compiled_bytes


def test_doctor_passes_and_detects_a_wrong_kernel(monkeypatch):
    report = kn.doctor()
    assert report["ok"] and report["attention_error"] > 0, report
    attend = backends.attention.compute_attention
    monkeypatch.setattr(
        backends.attention,
        "compute_attention",
        lambda q, k, v, _, **options: attend(q, k, v, 10**6),
    )
    monkeypatch.setattr(doctor, "_compute_training_losses", lambda dtype: [2.0, 1.0])
    assert "has relative error" in kn.doctor()["problems"][0]


@pytest.mark.one_backend
def test_doctor_can_train_despite_a_failure_of_8_bit_matmuls(monkeypatch):
    def compute_losses(dtype, matmul_dtype=None):
        if matmul_dtype:
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        return [2.0, 1.0]

    device = DeviceInfo("cpu", "cpu", 1, None, False, ("int8",))
    monkeypatch.setattr(backends.devices, "get_device_info", lambda: device)
    monkeypatch.setattr(doctor, "_compute_training_losses", compute_losses)
    monkeypatch.setattr(doctor, "measure_attention_error", lambda dtype, length, window: 0.0)
    monkeypatch.setattr(doctor, "measure_decoding_error", lambda: 0.0)
    report = kn.doctor()
    assert report["can_train"] and not report["ok"] and "CUBLAS" in report["problems"][0]
    monkeypatch.setattr(doctor, "measure_decoding_error", lambda: 3.0)
    assert not kn.doctor()["can_train"]


@jax_only
@pytest.mark.verify
def test_doctor_checks_int8_decoding_on_an_accelerator(monkeypatch):
    device = DeviceInfo("gpu", "gpu", 1, None, True)
    monkeypatch.setattr(backends.devices, "get_device_info", lambda: device)
    monkeypatch.setattr(doctor, "_compute_training_losses", lambda dtype: [2.0, 1.0])
    monkeypatch.setattr(doctor, "measure_attention_error", lambda dtype, length, window: 0.0)
    with backends.devices.override_platform("gpu"):
        assert doctor.measure_decoding_error(use_int8=True) < doctor.MAX_DECODING_ERROR
    monkeypatch.setattr(doctor, "measure_decoding_error", lambda use_int8=False: 3.0 * use_int8)
    report = kn.doctor()
    assert report["can_train"] and report["problems"][0].startswith("int8 decoding differs")


def test_doctor_detects_kaggle_setup_problems(monkeypatch):
    installed = doctor.get_versions() | {"libtpu": "0.0.17"}
    monkeypatch.setattr(doctor, "get_versions", lambda: installed)
    get_distribution = importlib.metadata.distribution
    monkeypatch.setattr(
        importlib.metadata, "distribution", lambda n: get_distribution(n.replace("libtpu", "jax"))
    )
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setenv("TPU_LIBRARY_PATH", "/old/libtpu.so")
    old, path, cpu = doctor.find_setup_problems(DeviceInfo("cpu", "cpu", 1, None, True))
    assert "libtpu 0.0.17 is incompatible with" in old
    assert "TPU_LIBRARY_PATH" in path and "running on a CPU" in cpu


@pytest.mark.one_backend
def test_doctor_accepts_a_libtpu_newer_than_jaxs_pin(monkeypatch):
    """Colab has libtpu 0.0.50 beside JAX 0.11.2, which pins 0.0.48."""
    installed = doctor.get_versions()
    monkeypatch.setattr(importlib.metadata, "requires", lambda _: ["libtpu==0.0.48.*; extra"])
    device = DeviceInfo("tpu", "TPU v5 lite", 1, None, True)
    for version, problem_count in {"0.0.47": 1, "0.0.48": 0, "0.0.48.1": 0, "0.0.50": 0}.items():
        monkeypatch.setattr(doctor, "get_versions", lambda v=version: installed | {"libtpu": v})
        assert len(list(doctor.find_setup_problems(device))) == problem_count


def test_bench_reports_its_settings():
    flags = {k: v for k, v in TOY_FLAGS.items() if k not in ("eval_tokens", "sample_every")}
    report = kn.bench(**flags, num_iterations=2)
    assert report["tokens_per_second"] > 0 and report["total_batch_size"] == 256
    assert "over 2 steps" in format_table(report) and "versions: keras " in format_table(report)
    assert report["matmul_dtype"] == report["precision"]


@pytest.mark.parametrize(("flag", "dtype"), [("fp8", "float8"), ("int8_training", "int8")])
def test_bench_reports_the_8_bit_matmul_dtype(flag, dtype, monkeypatch):
    device = backends.devices.get_device_info()._replace(matmul_dtypes=(dtype,))
    monkeypatch.setattr(backends.devices, "get_device_info", lambda: device)
    flags = {k: v for k, v in TOY_FLAGS.items() if k not in ("eval_tokens", "sample_every")}
    assert kn.bench(**flags, num_iterations=1, **{flag: True})["matmul_dtype"] == dtype


@jax_only
@pytest.mark.verify
def test_compiled_step_size_is_linear_in_depth():
    from abstract import build_abstract_step

    def count_hlo_lines(depth):
        model = kn.Architecture(512, depth, 1, 128, max_sequence_length=128)
        lm, *arguments = build_abstract_step(model, 2)
        return backends.train_step.compile_train_step(lm, *arguments).as_text().count("\n")

    assert count_hlo_lines(16) <= 4 * count_hlo_lines(4)
