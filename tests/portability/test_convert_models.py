"""The models of docs/convert.md. They need checkouts, or weights in the Hugging Face cache."""

import contextlib
import copy
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import LossRecorder

import keras_nanochat as kn

pytestmark = [pytest.mark.verify, pytest.mark.one_backend]
ROOT = Path(__file__).parents[2]
SIZES = {"sequence_len": 256, "vocab_size": 128, "n_layer": 2, "n_head": 2, "n_kv_head": 2}
FORKS = {
    "upstream": ("92d63d4", {}),
    "pull_request_594": ("0c4d91d", {"use_diff_attn": True}),
    "pull_request_648": ("9f15189", {"attn_res": True, "attn_res_block_size": 2}),
    "pull_request_723": ("837f90a", {"num_experts": 4}),
}
PRETRAINED = {
    "openai-community/gpt2": "AutoModelForCausalLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "microsoft/resnet-50": "AutoModelForImageClassification",
}


@pytest.fixture(autouse=True)
def torch():
    module = importlib.import_module("torch")
    module.manual_seed(0)
    return module


@contextlib.contextmanager
def import_from_checkout(variable, commit, name, directory):
    """Imports `name` from a commit of the repository that the environment variable names."""
    command = ["git", "-C", os.environ.get(variable, directory), "archive", commit]
    if (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip(f"{variable} names no repository with commit {commit}")
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        try:
            yield importlib.import_module(name)
        finally:
            for key in [key for key in sys.modules if key.split(".")[0] == name.split(".")[0]]:
                del sys.modules[key]


@contextlib.contextmanager
def build_fork(name, directory):
    commit, options = FORKS[name]
    with import_from_checkout("NANOCHAT_CHECKOUT", commit, "nanochat.gpt", directory) as gpt:
        module = gpt.GPT(gpt.GPTConfig(**SIZES, n_embd=64, **options))
        module.init_weights()
        yield module


def convert_and_lower(name, module, inputs):
    """Returns the number of Splash kernels in the training step, after checking the errors."""
    from keras_nanochat.portability.conversion.model import lower_for_tpu

    model = kn.portability.convert(module, inputs, dtype="bfloat16")
    errors = [max(row["error"] for row in model.report[kind]) for kind in ("outputs", "gradients")]
    splash_count = lower_for_tpu(model).count("tpu_custom_call")
    print(f"RESULT {name}: {errors[0]:.0e}, {errors[1]:.0e}, {splash_count} Splash kernels")
    assert errors[0] <= 1e-4 and errors[1] <= 1e-3
    return splash_count


@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_model_converts(torch, name):
    import transformers

    try:
        module = getattr(transformers, PRETRAINED[name]).from_pretrained(name, dtype="float32")
    except OSError:
        pytest.skip(f"{name} is not in the Hugging Face cache")
    ids = torch.randint(1000, 5000, (2, 16))
    inputs = {"input_ids": ids, "labels": ids}
    if "Image" in PRETRAINED[name]:
        inputs = {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.arange(2)}
    assert bool(convert_and_lower(name, module, inputs)) == ("SmolLM2" in name)


def test_pretrained_model_converts_with_bfloat16_weights(torch):
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")
    except OSError:
        pytest.skip(f"{name} is not in the Hugging Face cache")
    ids = torch.randint(1000, 5000, (2, 16))
    report = kn.portability.convert(module, {"input_ids": ids, "labels": ids}).report
    assert max(row["error"] for row in report["gradients"]) < 0.2


@pytest.mark.parametrize("name", FORKS)
def test_fork_converts_and_lowers_to_splash(torch, name, tmp_path):
    with build_fork(name, tmp_path) as module:
        ids = torch.randint(128, (2, 256))
        assert convert_and_lower(name, module, (ids, ids.roll(-1, 1))) >= 4


def test_nanogpt_converts_and_lowers_to_splash(torch, tmp_path):
    with import_from_checkout("NANOGPT_CHECKOUT", "3adf61e1", "model", tmp_path) as nanogpt:
        module, ids = nanogpt.GPT(nanogpt.GPTConfig(32, 128, 2, 2, 32)), torch.randint(128, (2, 32))
        assert convert_and_lower("nanoGPT", module, (ids, ids.roll(-1, 1))) >= 2


@pytest.mark.parametrize("device_count", [1, 8])
def test_upstream_follows_eager_torch_for_20_steps(torch, device_count, tmp_path):
    kn.distribute(num_devices=device_count)
    batches = [(ids, ids.roll(-1, 1)) for ids in torch.randint(16, (20, 8, 160))]
    with build_fork("upstream", tmp_path) as module:
        reference, expected, recorder = copy.deepcopy(module), [], LossRecorder()
        optimizer = torch.optim.SGD(reference.parameters(), 0.3, momentum=0.9)
        for batch in batches:
            optimizer.zero_grad()
            (loss := reference(*batch)).backward()
            optimizer.step()
            expected.append(loss.item())
        model = kn.portability.convert(module, batches[0])
        model.compile(keras.optimizers.SGD(0.3, momentum=0.9))
        model.fit(batches, callbacks=[recorder], verbose=0)
    error = np.abs(np.subtract(recorder.values, expected)).max()
    print(f"RESULT {device_count} devices: {expected[0]:.2f} to {expected[-1]:.2f}, {error:.0e}")
    assert error < 1e-3 and expected[-1] < expected[0] - 1


def test_notebook_trains_a_fork_without_tensorflow(torch, corpus, tmp_path):
    import nbclient
    import nbformat

    with build_fork("upstream", tmp_path) as module:
        names = list(module.state_dict())
    notebook = nbformat.read(ROOT / "training" / "convert_fork.ipynb", as_version=4)
    nbformat.validate(notebook)
    notebook.cells = [cell for cell in notebook.cells if cell.metadata.get("tags") != ["install"]]
    notebook.cells[1].source += f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
FORK, DATA, OUTPUT = {tuple(map(str, (tmp_path, corpus, tmp_path)))}
CONFIG = {{"sequence_len": 32, "n_layer": 2, "n_head": 2, "n_kv_head": 2, "n_embd": 32}}
VOCAB_SIZE, BATCH_SIZE, STEPS = 300, 8, 20"""
    notebook.cells[-1].source += "\nassert not sys.modules.get('tensorflow')"
    nbclient.NotebookClient(notebook, timeout=900).execute()
    text = "".join(x.get("text", "") for cell in notebook.cells for x in cell.get("outputs", []))
    assert float(re.search(r"Validation loss: (\S+)", text)[1]) < np.log(300) - 1
    assert list(torch.load(tmp_path / "model.pt")) == names
