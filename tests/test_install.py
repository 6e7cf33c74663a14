"""The package as users install it: by uv, in a new environment, used outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SHARED_DATA_DIRECTORY, TOY_FLAGS, format_flags, needs_shared, read_jsonl
from test_demo import check_demo_run

pytestmark = [pytest.mark.verify, pytest.mark.one_backend]
ROOT = Path(__file__).parents[1]
SOURCES = ("wheel", "git")
API_SCRIPT = """
import importlib.util, keras_nanochat as kn
assert "site-packages" in kn.__file__ and not importlib.util.find_spec("torch")
assert "4164" in kn.from_preset().chat("What is 347 * 12?")
lm = kn.from_preset("nanochat_d4", max_sequence_length=32)
first, last = lm.fit(["some text", "more text"], epochs=2).history["loss"]
assert last < first
lm.save_to_preset("model")
assert not kn.from_preset("model").backbone.is_untrained()
"""
D4_FLAGS = format_flags(
    data=SHARED_DATA_DIRECTORY / "pretrain",
    depth=4,
    vocab_size=1024,
    max_seq_len=64,
    total_batch_size=512,
    num_iterations=6,
    warmup_steps=2,
    packing="crop",
    eval_every=3,
    eval_tokens=2048,
    sample_every=-1,
)


class Environment:
    """A virtual environment in `directory`, which is also its commands' working directory."""

    def __init__(self, directory):
        self.directory, self.bin_directory = directory, directory / "env" / "bin"
        search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.uv = shutil.which("uv", path=search_path)
        assert self.uv, "uv is not installed. Install this package's `dev` extra."
        self.run_program(self.uv, "venv", "--quiet", "--python", sys.executable, "env")
        self.run_program(self.uv, "build", "--quiet", "--wheel", "--out-dir", directory, ROOT)
        (wheel,) = directory.glob("*.whl")
        self.urls = {"wheel": wheel.as_uri(), "git": f"git+{ROOT.as_uri()}"}

    def install_package(self, source, extras=""):
        """Installs the package from `source`, and removes all that it does not depend on."""
        options = "--quiet", "--exact", "--reinstall-package=keras-nanochat", "--python=env/"
        requirement = f"keras-nanochat{extras} @ {self.urls[source]}"
        self.run_program(self.uv, "pip", "install", *options, requirement)

    def run_program(self, program, *arguments, backend="jax"):
        """Returns the standard output. Bytecode is cached, so each module is compiled once."""
        excluded = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
        variables = {name: value for name, value in os.environ.items() if name not in excluded}
        return subprocess.check_output(
            [self.bin_directory / program, *arguments],
            cwd=self.directory,
            env=variables | {"KERAS_BACKEND": backend},
            text=True,
        )

    def run_cli(self, *arguments, backend="jax"):
        """Returns the parsed `--json` output of the installed command."""
        return json.loads(self.run_program("keras-nanochat", *arguments, "--json", backend=backend))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("install"))


@pytest.mark.xla_optimized
def test_the_wheel_and_a_git_url_have_all_that_they_need(environment):
    """Without torch. This is also the demo's run on JAX."""
    directory, prompt = environment.directory, ("-p", "What is 347 * 12?")
    environment.install_package("wheel")
    environment.run_program("python", "-c", API_SCRIPT)
    assert environment.run_cli("doctor")["ok"]
    (directory / "notes.txt").write_text("Some notes. " * 99)
    settings = format_flags(**TOY_FLAGS, num_iterations=2, data="notes.txt", out="notes_run")
    environment.run_cli("pretrain", *settings)
    assert (directory / "notes_run" / "report.html").exists()

    check_demo_run(environment.run_cli("demo"), directory / "runs" / "demo")
    assert "4164" in environment.run_cli("chat", "runs/demo", "-t", "0", "-p", "347 * 12")["reply"]

    environment.install_package("git")
    environment.run_program("python", "-c", API_SCRIPT)
    assert environment.run_cli("demo")["counting"]["examples"]  # resumes
    assert "4164" in environment.run_cli("chat", *prompt)["reply"]


@needs_shared
@pytest.mark.xla_optimized
@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.parametrize("source", SOURCES)
def test_installed_command_pretrains_d4_and_generates_text(environment, source, backend, tmp_path):
    environment.install_package(source, "[torch]")
    summary = environment.run_cli("pretrain", *D4_FLAGS, "--out", tmp_path, backend=backend)
    records = read_jsonl(tmp_path / "metrics.jsonl")
    midpoint_bpb, final_bpb = (record["val_bpb"] for record in records if "val_bpb" in record)
    assert summary["finished"] and len(records) == 6
    assert records[-1]["loss"] < records[0]["loss"] and final_bpb < midpoint_bpb
    sampling = format_flags(prompt="The", max_new_tokens=16, seed=0)
    reply = environment.run_cli("chat", tmp_path, *sampling, backend=backend)["reply"]
    print(f"{source}, {backend}: bpb {midpoint_bpb:.3f} to {final_bpb:.3f}, reply {reply!r}")
    assert any(character.isalpha() for character in reply)
