"""The notebooks: their install cells against a mock of pip, and the rest in a real kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from helpers import generate_conversations, write_jsonl
from packaging.requirements import Requirement

import keras_nanochat as kn
from keras_nanochat.data.discovery.climbmix import CORPORA

TRAINING_DIRECTORY = Path(__file__).parents[1] / "training"
NOTEBOOK_NAMES = ("kaggle_v5e8", "colab_one_chip", "free_gpu")
pytestmark = pytest.mark.one_backend


def read_notebook(name):
    return nbformat.read(TRAINING_DIRECTORY / f"{name}.ipynb", as_version=4)


def get_tag(cell):
    return "".join(cell.metadata.get("tags", []))


def run_install_cell(name, source, monkeypatch, exit_status=0):
    """Returns the requirements that the cell passes to pip."""
    commands = []

    def record_command(command, **options):
        commands.append(command)
        return subprocess.CompletedProcess(command, exit_status, "", "No matching distribution")

    monkeypatch.setattr(subprocess, "run", record_command)
    (cell,) = (cell for cell in read_notebook(name).cells if get_tag(cell) == "install")
    exec(cell.source, {"SOURCE": source})
    assert commands[0][:5] == [sys.executable, "-m", "pip", "install", "--quiet"]
    return [Requirement(argument) for argument in commands[0][5:]]


def run_notebook(name, directory, setup_source):
    """Runs the cells in a kernel, and returns their outputs. `setup_source` mocks the platform."""
    import nbclient

    notebook = read_notebook(name)
    notebook.cells = [cell for cell in notebook.cells if get_tag(cell) != "install"]
    (platform_cell,) = (cell for cell in notebook.cells if get_tag(cell) == "platform")
    # The mock is removed afterwards, because libraries detect Colab by that module.
    platform_cell.source = f"""import sys, unittest.mock
sys.modules["google.colab"] = unittest.mock.Mock()
{platform_cell.source}
del sys.modules["google.colab"]
{setup_source}"""
    resources = {"metadata": {"path": directory}}
    nbclient.NotebookClient(notebook, timeout=900, resources=resources).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def check_finished_outputs(outputs, output_directory):
    text = "".join(output.get("text", "") for output in outputs)
    assert "Plan: depth 1" in text and " loss " in text and "\nAssistant:" in outputs[-1]["text"]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert kn.from_preset(output_directory).is_chat_model


@pytest.fixture
def flags(hub, tmp_path, monkeypatch):
    """Prepares the kernel's environment, and returns the flags of the smallest speedrun."""
    environment = hub.environment | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(TRAINING_DIRECTORY.parent),
        "IPYTHONDIR": str(tmp_path / "ipython"),
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    chat_data = write_jsonl(tmp_path / "chats.jsonl", generate_conversations(60))
    return {"depth": 1, "chat_data": str(chat_data), "tasks": "none"}


def test_notebooks_are_valid_and_share_their_last_cells():
    assert {path.stem for path in TRAINING_DIRECTORY.glob("*.ipynb")} >= {*NOTEBOOK_NAMES}
    notebooks = list(map(read_notebook, NOTEBOOK_NAMES))
    for notebook in notebooks:
        nbformat.validate(notebook)
        assert notebook.cells[-6:] == notebooks[0].cells[-6:]


@pytest.mark.parametrize("name", NOTEBOOK_NAMES)
def test_install_cell_accepts_a_git_url_or_a_wheel(name, tmp_path, monkeypatch):
    (wheel := tmp_path / "my files.whl").touch()
    urls = {
        "https://example.com/me/repo": "git+https://example.com/me/repo",
        "git+https://example.com/me/repo@v1": "git+https://example.com/me/repo@v1",
        "https://example.com/a.whl": "https://example.com/a.whl",
        str(wheel): wheel.as_uri(),
    }
    for source, url in urls.items():
        package = run_install_cell(name, source, monkeypatch)[0]
        assert (package.name, package.url) == ("keras-nanochat", url)
        assert package.extras == (set() if name == "free_gpu" else {"tpu"})
    with pytest.raises(ValueError, match="Set SOURCE"):
        run_install_cell(name, "", monkeypatch)
    with pytest.raises(RuntimeError, match="No matching distribution"):
        run_install_cell(name, str(wheel), monkeypatch, exit_status=1)


def test_gpu_install_cell_upgrades_the_jax_plugin_with_jax(tmp_path, monkeypatch):
    (directory := tmp_path / "jax_cuda12_plugin-0.7.2.dist-info").mkdir()
    (directory / "METADATA").write_text("Name: jax-cuda12-plugin\nVersion: 0.7.2\n")
    monkeypatch.syspath_prepend(tmp_path)
    requirements = run_install_cell("free_gpu", "https://example.com/a.whl", monkeypatch)
    assert list(map(str, requirements[1:])) == ["jax[cuda12]"]


@pytest.mark.verify
@pytest.mark.parametrize("name", ["colab_one_chip", "free_gpu"])
def test_notebook_ends_in_a_chat(name, flags, corpus, tmp_path):
    flags["data"] = str(corpus / "shard_00000.parquet")  # so small that the run ends early
    outputs = run_notebook(name, tmp_path, f"OUTPUT, FLAGS = Path({str(tmp_path)!r}), {flags!r}")
    check_finished_outputs(outputs, tmp_path / "nanochat-ten-minute")


@pytest.mark.verify
def test_kaggle_notebook_downloads_shards_and_continues_from_its_output(
    flags, hub, corpus, tmp_path
):
    stories, shard = CORPORA["tinystories"], min(corpus.iterdir()).read_bytes()
    hub.repositories[f"datasets/{stories.repository}"] = dict.fromkeys(stories.file_names, shard)

    def run_session(session_name, **session_flags):
        session = tmp_path / session_name
        paths = {name: str(session / name) for name in ("scratch", "download_directory")}
        # With a low reported speed, the plan has few steps.
        setup_source = f"""
from keras_nanochat.commands.speedrun import hardware, plan
hardware.measure_throughput = lambda **_: plan.Throughput(6e8, 1.0, 1)
INPUT, OUTPUT = Path({str(tmp_path / "input")!r}), Path({str(session / "working")!r})
FLAGS = {flags | paths | session_flags!r}"""
        return run_notebook("kaggle_v5e8", tmp_path, setup_source)

    assert "The run stopped in pretraining" in run_session("first", time_limit="0s")[-1]["text"]
    shutil.move(tmp_path / "first" / "working", tmp_path / "input" / "version-1")
    outputs = run_session("second")
    assert not any("Stage 1 of" in output.get("text", "") for output in outputs)
    check_finished_outputs(outputs, tmp_path / "second" / "working" / "nanochat-ten-minute")
