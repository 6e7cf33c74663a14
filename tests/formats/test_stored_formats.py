"""Files that releases 0.2.0 and 0.3.0 wrote must load and resume with the recorded results."""

import json
import shutil

import keras
import numpy as np
import pytest
import stored_formats as formats
from helpers import REFERENCE_DIRECTORY

import keras_nanochat as kn

RELEASES = {name: REFERENCE_DIRECTORY / f"release_{name}" for name in formats.RUN_NAMES}
TOLERANCE = 1e-4
FAST_RUNS = {"0.2.0": formats.RUN_NAMES["0.2.0"], "0.3.0": ("pretrain_fast", "pretrain_files")}
RUNS = [
    pytest.param(release, name, marks=() if name in FAST_RUNS[release] else pytest.mark.verify)
    for release, names in formats.RUN_NAMES.items()
    for name in names
]


@pytest.fixture(params=RELEASES)
def directory(request):
    return RELEASES[request.param]


def load_expected(directory, name):
    with np.load(directory / "expected" / f"{name}.npz") as arrays:
        return dict(arrays)


def assert_recorded_outputs(lm, expected):
    actual = formats.compute_outputs(lm)
    for key in ("logits", "token_losses"):
        np.testing.assert_allclose(actual[key], expected[key], rtol=0, atol=TOLERANCE, err_msg=key)
    assert actual["greedy_tokens"].tolist() == expected["greedy_tokens"].tolist()


def test_keras_file_restores_model_and_optimizer(directory):
    lm = keras.saving.load_model(directory / "model.keras")
    expected = load_expected(directory, "keras")
    assert isinstance(lm, kn.NanochatCausalLM) and isinstance(lm.optimizer, kn.MuonAdamW)
    assert_recorded_outputs(lm, expected)
    losses = formats.fit_token_ids(lm, 3)
    np.testing.assert_allclose(losses, expected["losses"], rtol=0, atol=TOLERANCE)


def test_lora_adapter_loads_into_base_model(directory):
    lm, expected = kn.from_preset(directory / "base"), load_expected(directory, "lora")
    assert np.abs(formats.compute_outputs(lm)["logits"] - expected["logits"]).max() > 0.01
    lm.backbone.load_lora_weights(directory / "adapters.lora.h5")
    assert_recorded_outputs(lm, expected)


def test_int8_preset_loads(directory):
    """0.3.0's also has LoRA adapters."""
    lm = kn.from_preset(directory / "int8")
    assert "int8" in {weight.dtype for weight in lm.weights}
    assert_recorded_outputs(lm, load_expected(directory, "int8"))


@pytest.mark.parametrize("name", ["base", "transformers"])
def test_preset_and_transformers_export_load_with_norm_scales(name):
    lm = kn.from_preset(RELEASES["0.3.0"] / name)
    assert lm.backbone.architecture.use_norm_scales
    assert_recorded_outputs(lm, load_expected(RELEASES["0.3.0"], "base"))


def assert_resumed_exactly(run_directory, stored_directory, expected):
    stored_speeds = formats.read_metric(stored_directory, "tokens_per_second")
    assert 0 < len(stored_speeds) < formats.TOTAL_STEPS
    # A run that restarted from step 0 would have measured other speeds.
    speeds = formats.read_metric(run_directory, "tokens_per_second")
    assert speeds[: len(stored_speeds)] == stored_speeds
    metric = "reward" if "reward" in expected else "val_bpb"
    for key, expected_values in (("loss", expected["losses"]), (metric, expected[metric])):
        actual_values = formats.read_metric(run_directory, key)
        np.testing.assert_allclose(actual_values, expected_values, rtol=0, atol=TOLERANCE)
    assert_recorded_outputs(kn.from_preset(run_directory), expected)


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_interrupted_run_resumes_to_uninterrupted_result(release, name, tmp_path):
    directory = RELEASES[release]
    assert len(formats.read_metric(directory / name, "loss")) == formats.INTERRUPTED_STEP
    run_directory = shutil.copytree(directory / name, tmp_path / name)
    assert formats.train_run(name, directory, run_directory)["finished"]
    assert_resumed_exactly(run_directory, directory / name, load_expected(directory, name))


@pytest.mark.verify
def test_interrupted_speedrun_resumes_with_its_plan(tmp_path):
    directory = RELEASES["0.3.0"]
    result = formats.run_speedrun(directory, tmp_path, resume_from=directory / "speedrun")
    stored_plan = json.loads((directory / "speedrun/speedrun.json").read_text())["plan"]
    assert result["finished"] and result["plan"].items() >= stored_plan.items()
    expected = load_expected(directory, "speedrun")
    assert_resumed_exactly(tmp_path / "base", directory / "speedrun/base", expected)
    assert kn.from_preset(tmp_path).is_chat_model


@pytest.mark.verify
def test_interrupted_sweep_resumes_and_keeps_its_finished_run(tmp_path):
    directory = RELEASES["0.3.0"]
    result = formats.run_sweep(directory, tmp_path, resume_from=directory / "sweep")
    assert result["finished"] and list(result["groups"]) == ["matrix_lr=0.1", "matrix_lr=0.2"]
    assert result["groups"]["matrix_lr=0.2"]["comparison"]["verdict"].startswith("noise unknown")
    resumed, finished = "matrix_lr=0.1/seed_0", "matrix_lr=0.2/seed_0/metrics.jsonl"
    expected = load_expected(directory, "sweep")
    assert_resumed_exactly(tmp_path / resumed, directory / "sweep" / resumed, expected)
    assert (tmp_path / finished).read_text() == (directory / "sweep" / finished).read_text()
