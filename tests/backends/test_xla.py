"""torch on XLA, in the environment that TORCH_XLA_PYTHON names, which has the `xla` extra."""

import importlib.util
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import TOY_FLAGS, format_flags, run_cli, run_python

pytestmark = [pytest.mark.verify, pytest.mark.one_backend]
TORCH_XLA_PYTHON = os.environ.get("TORCH_XLA_PYTHON")
WORKLOAD_PATH = Path(__file__).with_name("xla_workload.py")
ON_XLA = {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": "xla"}


def run_in_xla_environment(*arguments, statuses=(0,), **environment):
    """Returns the JSON that a Python process prints last."""
    if not TORCH_XLA_PYTHON:
        pytest.skip("TORCH_XLA_PYTHON names no interpreter")
    result = subprocess.run(
        [TORCH_XLA_PYTHON, *map(str, arguments)],
        env=os.environ | {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"} | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode in statuses, result.stdout[-2000:] + result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def xla_results():
    return run_in_xla_environment(WORKLOAD_PATH, **ON_XLA)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_losses_and_tokens_match_other_backends(xla_results, backend):
    expected = json.loads(run_python(WORKLOAD_PATH, KERAS_BACKEND=backend).stdout)
    assert len(expected["losses"]) == 10
    print("Largest error:", np.abs(np.subtract(xla_results["losses"], expected["losses"])).max())
    np.testing.assert_allclose(xla_results["losses"], expected["losses"], rtol=0, atol=1e-3)
    assert xla_results["tokens"] == expected["tokens"]


def test_steady_state_does_not_compile(xla_results):
    # The second step starts from computed optimizer state. The last count includes the epoch's end.
    # A step has four graphs: its inputs, two micro-batches and the update. A host read adds one.
    assert xla_results["train_counts"][1:-1] == [[0, 4]] * 7
    assert [compilations for compilations, _ in xla_results["decode_counts"]] == [0] * 3


def test_non_finite_step_leaves_weights_unchanged(xla_results):
    assert xla_results["skips_overflow"]


def test_pretrain_saves_a_model_that_chats(tmp_path, corpus):
    flags = format_flags(**TOY_FLAGS, data=corpus, out=tmp_path, num_iterations=3)
    command = "-m", "keras_nanochat"
    assert run_in_xla_environment(*command, "pretrain", *flags, "--json", **ON_XLA)["finished"]
    chat = *command, "chat", tmp_path, "-p", "Tom", "-t", "0", "--json"
    assert run_in_xla_environment(*chat, **ON_XLA)


def test_diff_compares_torch_with_torch_xla(tmp_path):
    (tmp_path / "net.py").write_text(
        "import keras\n"
        "def build():\n"
        "    layers = [keras.layers.Dense(4, 'gelu'), keras.layers.Dense(2)]\n"
        "    return keras.Sequential([keras.Input((8,)), *layers])\n"
    )
    arguments = "diff", f"{tmp_path}/net.py:build", "--backends", "torch_xla", "torch", "--json"
    report = run_in_xla_environment("-m", "keras_nanochat", *arguments)
    assert report["ok"] and len(report["gradients"]) == 4 and len(report["steps"]) == 6


@pytest.mark.skipif(bool(importlib.util.find_spec("torch_xla")), reason="torch_xla is installed")
def test_missing_torch_xla_names_the_extra():
    result = run_cli("doctor", check=False, **ON_XLA)
    assert result.returncode == 2 and "`xla` extra" in result.stderr


def test_torch_stays_on_the_cpu_unless_xla_is_selected():
    script = "import keras_nanochat, keras; print(int(keras.ops.zeros(1).is_cpu))"
    assert run_in_xla_environment("-c", script, KERAS_BACKEND="torch", CUDA_VISIBLE_DEVICES="")
