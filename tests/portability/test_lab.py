import ast
import contextlib
import io
import json
import os
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import run_cli

import keras_nanochat as kn
from keras_nanochat.cli.main import main
from keras_nanochat.portability.experiments import registry, runner

pytestmark = pytest.mark.one_backend
GUIDE_PATH = Path(__file__).parents[2] / "docs" / "lab.md"
TORCH_XLA_PYTHON = os.environ.get("TORCH_XLA_PYTHON")
ZERO_COUNTS = {"compilations": 0, "host_reads": 0}


def parse_verdicts(page, runtime_count):
    """Returns the verdicts of the first `runtime_count` runtimes, by experiment name."""
    table = page.partition(runner.BEGIN_MARKER)[2].partition(runner.END_MARKER)[0]
    rows = (line.split(" | ") for line in table.splitlines() if line.startswith("| `"))
    return {
        row[0].strip("|` "): [cell.strip("| ") for cell in row[1 : 1 + runtime_count]]
        for row in rows
    }


@pytest.fixture(scope="module")
def lab_run(tmp_path_factory):
    """The JSON results and the Markdown page of a complete CPU-only run."""
    page = tmp_path_factory.mktemp("lab") / "page.md"
    page.write_text(f"Before\n{runner.BEGIN_MARKER}\nstale\n{runner.END_MARKER}\nAfter\n")
    environment = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    with mock.patch.dict(os.environ, environment), contextlib.redirect_stdout(io.StringIO()) as out:
        main(["lab", "--json", "--write", str(page)])
    return json.loads(out.getvalue()), page.read_text()


def test_guide_matches_torch_and_jax_verdicts(lab_run):
    results, page = lab_run
    assert list(parse_verdicts(page, 2)) == list(registry.load_experiments())
    assert parse_verdicts(GUIDE_PATH.read_text(), 2) == parse_verdicts(page, 2)
    assert "PyTorch/XLA on the CPU: torch" in GUIDE_PATH.read_text()
    assert page.startswith("Before\n") and page.endswith("After\n") and "stale" not in page

    by_name = {entry["name"]: entry for entry in results["experiments"]}
    counts = {name: by_name[name]["runtimes"]["jax"] for name in ("growing_cache", "item_in_loop")}
    assert [(c["compilations"], c["host_reads"]) for c in counts.values()] == [(4, 0), (0, 4)]
    # A bug in an experiment would also produce the verdict "breaks".
    assert not re.search("AttributeError|NameError|ImportError|process ended", json.dumps(results))
    overview = runner.format_overview(results)
    assert "dynamic_shapes: slows down; the claim is wrong on JAX" in overview
    assert "tpu_precision: differs silently (emulated)" in overview
    detail = runner.format_detail(results | {"experiments": [by_name["growing_cache"]]})
    expected_parts = ("def growing_cache(", "4 compilations", "Cause:", "Portable:")
    for part in (*expected_parts, "model/kv_cache.py"):
        assert part in detail


@pytest.mark.verify
@pytest.mark.skipif(not TORCH_XLA_PYTHON, reason="TORCH_XLA_PYTHON names no interpreter")
def test_guide_matches_torch_xla_verdicts(tmp_path):
    page = tmp_path / "page.md"
    run_cli("lab", "--torch-xla", TORCH_XLA_PYTHON, "--write", page)
    assert parse_verdicts(GUIDE_PATH.read_text(), 3) == parse_verdicts(page.read_text(), 3)


def test_here_notes_reference_existing_symbols():
    for experiment in registry.load_experiments().values():
        file, _, text = experiment.notes["here"].partition(": ")
        nodes = ast.walk(ast.parse((Path(kn.__file__).parent / file).read_text()))
        names = {getattr(node, "name", None) or getattr(node, "id", None) for node in nodes}
        assert text.split("`")[1] in names, experiment.name


@pytest.mark.parametrize(
    ("name", "jax_record", "verdict", "claim_holds"),
    [
        ("matmul", {"value": [1.0, 2.0 + 1e-7], **ZERO_COUNTS}, "carries over", {"jax": True}),
        ("matmul", {"value": [1.0, 2.1], **ZERO_COUNTS}, "differs silently", {"jax": False}),
        ("matmul", {"value": [1.0, float("nan")]}, "differs silently", {"jax": False}),
        ("matmul", {"value": [1.0]}, "differs silently", {"jax": False}),
        ("matmul", {"value": [1, 2], **ZERO_COUNTS, "host_reads": 1}, "slows down", {"jax": False}),
        (
            "pad_sequence",
            {"value": [1, 2], **ZERO_COUNTS, "compilations": 1},
            "slows down",
            {"jax": True},
        ),
        ("data_branch", {"error": "TypeError"}, "breaks", {"jax": True}),
        ("data_branch", {"not_run": "needs a GPU"}, "not run", {}),
        ("index_past_end", {"error": "IndexError"}, "refuses", {}),
        ("index_past_end", {"error": "the process ended", "crashed": True}, "breaks", {}),
    ],
)
def test_compute_verdicts_classifies_observations(name, jax_record, verdict, claim_holds):
    actual = runner.compute_verdicts(
        registry.find_experiment(name), {"torch": {"value": [1.0, 2.0]}, "jax": jax_record}
    )
    assert actual["runtimes"]["jax"]["verdict"] == verdict
    assert actual["claim_holds"] == claim_holds


def test_worker_crash_does_not_affect_other_experiments(monkeypatch):
    script = """
import json, sys
with open(sys.argv[2], "w") as file:
    print(json.dumps({"versions": {}, "platform": "cpu"}), file=file)
    for name in sys.argv[3:]:
        if (sys.argv[1], name) == ("jax", "matmul"):
            sys.exit("Aborted")
        print(json.dumps({"value": name}), file=file)
"""
    monkeypatch.setattr(runner, "WORKER_SCRIPT", script)
    experiments = kn.portability.lab()["experiments"]
    first, second, *_ = (entry["runtimes"]["jax"] for entry in experiments)
    assert (first["verdict"], first["observed"]) == ("breaks", "the process ended: Aborted")
    assert (second["verdict"], second["observed"]) == ("carries over", "linear_relu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["growing-cash"], "Unknown experiment 'growing-cash'. Valid names: matmul,"),
        (["--torch-xla", "no/python"], "torch_xla='no/python' is not an executable"),
        (["matmul", "--write", "page.md"], "--write needs every experiment's result"),
        (["--write", __file__ + ".d/page.md"], ".d does not exist"),
        (["--write", kn.__file__], "has no table markers"),
    ],
)
def test_invalid_arguments_exit_with_error_message(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["lab", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.verify
def test_interpreter_without_torch_xla_reports_import_error():
    run = run_cli("lab", "matmul", "--torch-xla", sys.executable, check=False)
    assert run.returncode == 2 and "No module named 'torch_xla'" in run.stderr
    assert "Traceback" not in run.stderr


def test_chinese_readme_verdicts_match_the_guide():
    translations = dict(zip(runner.SEVERITY, ("可迁移", "变慢", "静默偏差", "报错"), strict=True))
    page = (GUIDE_PATH.parents[1] / "README.zh.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)` \|.*\| (.*) \| (.*) \|$", page, re.MULTILINE)
    expected = parse_verdicts(GUIDE_PATH.read_text(), 3)
    assert len(rows) > 5
    for name, *actual in rows:
        assert actual == [translations[verdict] for verdict in expected[name][1:]], name
