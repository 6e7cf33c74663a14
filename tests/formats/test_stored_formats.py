"""Files that release 0.2.0 wrote must load and resume with the recorded results."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import stored_formats as formats

import keras_nanochat as kn

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "reference" / "release_0.2.0"
TOLERANCE = 1e-4


def load_expected(name):
    with np.load(FIXTURE_DIRECTORY / "expected" / f"{name}.npz") as arrays:
        return dict(arrays)


def assert_recorded_outputs(lm, expected):
    actual = formats.compute_outputs(lm)
    for key in ("logits", "token_losses"):
        np.testing.assert_allclose(actual[key], expected[key], rtol=0, atol=TOLERANCE, err_msg=key)
    assert actual["greedy_tokens"].tolist() == expected["greedy_tokens"].tolist()


def test_keras_file_restores_model_and_optimizer():
    lm = keras.saving.load_model(FIXTURE_DIRECTORY / "model.keras")
    expected = load_expected("keras")
    assert isinstance(lm, kn.NanochatCausalLM) and isinstance(lm.optimizer, kn.MuonAdamW)
    assert_recorded_outputs(lm, expected)
    losses = formats.fit_token_ids(lm, 3)
    np.testing.assert_allclose(losses, expected["losses"], rtol=0, atol=TOLERANCE)


def test_lora_adapter_loads_into_base_model():
    lm, expected = kn.from_preset(FIXTURE_DIRECTORY / "base"), load_expected("lora")
    assert np.abs(formats.compute_outputs(lm)["logits"] - expected["logits"]).max() > 0.01
    lm.backbone.load_lora_weights(FIXTURE_DIRECTORY / "adapters.lora.h5")
    assert_recorded_outputs(lm, expected)


def test_int8_preset_loads():
    lm = kn.from_preset(FIXTURE_DIRECTORY / "int8")
    assert "int8" in {weight.dtype for weight in lm.weights}
    assert_recorded_outputs(lm, load_expected("int8"))


@pytest.mark.parametrize("name", formats.RUN_NAMES)
def test_interrupted_run_resumes_to_uninterrupted_result(name, tmp_path):
    run_directory = shutil.copytree(FIXTURE_DIRECTORY / name, tmp_path / name)
    stored_speeds = formats.read_metric(run_directory, "tokens_per_second")
    assert len(stored_speeds) == formats.INTERRUPTED_STEP
    assert formats.train_run(name, FIXTURE_DIRECTORY, run_directory)["finished"]
    # A run that restarted from step 0 would have measured other speeds.
    speeds = formats.read_metric(run_directory, "tokens_per_second")
    assert speeds[: formats.INTERRUPTED_STEP] == stored_speeds
    expected, metric = load_expected(name), "reward" if name == "rl" else "val_bpb"
    for key, expected_values in (("loss", expected["losses"]), (metric, expected[metric])):
        actual_values = formats.read_metric(run_directory, key)
        np.testing.assert_allclose(actual_values, expected_values, rtol=0, atol=TOLERANCE)
    assert_recorded_outputs(kn.from_preset(run_directory), expected)
