import json
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest

import keras_nanochat as kn
from keras_nanochat.cli.main import main
from keras_nanochat.portability import workers
from keras_nanochat.portability.tracing import runner

pytestmark = pytest.mark.one_backend
MODELS_PATH = Path(__file__).with_name("port_models.py")
TORCH_XLA_PYTHON = os.environ.get("TORCH_XLA_PYTHON")
SCRIPT = f"""
import json, sys
sys.modules["tensorflow"], sys.argv = None, ["keras-nanochat"]
sys.path.append({str(MODELS_PATH.parent)!r})
from port_models import collect_reports
print(json.dumps(collect_reports(True)))
"""


def run_script(python, script):
    environment = os.environ | {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
    result = subprocess.run([python, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.fixture(
    scope="module", params=["emulation", pytest.param("torch_xla", marks=pytest.mark.verify)]
)
def reports(request):
    if request.param == "torch_xla" and not TORCH_XLA_PYTHON:
        pytest.skip("TORCH_XLA_PYTHON names no interpreter")
    if request.param == "torch_xla":
        results = run_script(TORCH_XLA_PYTHON, SCRIPT)
    else:
        with workers.start_worker(os.environ | runner.WORKER_ENVIRONMENT, False) as call_function:
            results = call_function("port_models:collect_reports", False)
    assert results["clean"]["runtime"]["name"] == request.param
    return results


def test_clean_model_has_no_findings(reports):
    report = reports["clean"]
    assert report["findings"] == [] and report["ok"] and report["first_divergence"] is None
    assert report["steps"][2:] == [{"compilations": 0, "host_reads": 0}] * 2


def test_each_fault_is_reported_at_its_line(reports):
    lines = enumerate(MODELS_PATH.read_text().splitlines(), 1)
    expected = [(n, match[1]) for n, line in lines if (match := re.search(r"  # (\w+)$", line))]
    names = "faulty aliased layer_drop optional_block varying_lengths sparse decoder"
    findings = [finding for name in names.split() for finding in reports[name]["findings"]]
    assert [(f["line"], f["experiment"]) for f in findings] == expected
    assert all(Path(f["path"]).samefile(MODELS_PATH) and f["fix"] for f in findings)
    assert all(step["compilations"] and step["host_reads"] for step in reports["faulty"]["steps"])


def test_dropout_under_activation_checkpointing_is_no_fault(reports):
    # torch's own `checkpoint` fails on torch_xla 2.9, with or without dropout.
    expected = {"emulation": [], "torch_xla": ["unsupported"]}[reports["clean"]["runtime"]["name"]]
    assert [f["kind"] for f in reports["checkpointed"]["findings"]] == expected


def test_inference_mode_hides_no_finding(reports):
    assert [f["experiment"] for f in reports["inference"]["findings"]] == ["boolean_mask"]


def test_recurrent_layer_runs_only_on_padded_sequences(reports):
    assert reports["padded"]["findings"] == []
    assert "unsupported" in [f["kind"] for f in reports["packed"]["findings"]]


def test_first_differing_submodule_is_named(reports):
    # The emulation has a TPU's matmuls and torch's sums. XLA on a CPU has the opposite.
    module = {"emulation": "1", "torch_xla": "2"}[reports["clean"]["runtime"]["name"]]
    output, gradient = (reports[n]["first_divergence"] for n in ("imprecise", "wrong_gradient"))
    assert (output["kind"], output["module"]) == ("outputs", module)
    assert (gradient["kind"], gradient["module"]) == ("gradients", "1")
    assert gradient["error"] == pytest.approx(1, abs=0.02) and not reports["imprecise"]["ok"]


def test_errors_in_user_code_name_the_line(reports):
    assert re.search(r"port_models.py:\d+: RuntimeError: .*mat1", reports["failing"]["error"])
    assert "returned (Linear, Tensor)" in reports["without_batches"]["error"]


@pytest.mark.verify
def test_findings_in_a_library_name_its_lines():
    def build_generator():
        import torch
        import transformers

        class Generator(torch.nn.ModuleList):
            def forward(self, ids):
                options = {"min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0}
                return self[0].generate(ids, attention_mask=(ids > 3).long(), **options)

        sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 8}
        config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
        model = transformers.LlamaForCausalLM(config)
        return Generator([model]), [torch.arange(8)[None]]

    findings = kn.portability.port(build_generator)["findings"]
    found = {(Path(f["path"]).name, f["experiment"]) for f in findings}
    assert {("cache_utils.py", "growing_cache"), ("masking_utils.py", "data_branch")} <= found


def test_command_prints_findings_and_exits_with_status_1(reports, capsys):
    name = f"{MODELS_PATH}:build_varying_lengths"
    with mock.patch.object(workers, "start_worker") as start_worker:
        call_function = start_worker().__enter__()
        call_function.return_value = reports["varying_lengths"]
        with pytest.raises(SystemExit, match="1"):
            main(["port", name])
    call_function.assert_called_once_with(f"{runner.__package__}.worker:run_port", name, {})
    stdout = capsys.readouterr().out
    assert re.search(r"port_models.py:\d+: the batches have different shapes", stdout)
    assert "keras-nanochat lab dynamic_shapes" in stdout and "Ran eagerly, and on " in stdout


@pytest.mark.verify
def test_command_exit_statuses_for_clean_and_failing_models(capsys):
    main(["port", f"{MODELS_PATH}:build_clean", "--json"])
    assert json.loads(capsys.readouterr().out)["ok"]
    for name, message in (("build_failing", "RuntimeError"), ("absent", "no function 'absent'")):
        with pytest.raises(SystemExit, match="2"):
            main(["port", f"{MODELS_PATH}:{name}"])
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("model.py", {}, "must be a function or FILE.py:FUNCTION"),
        ("model.py:build", {"tolerance": -1}, "tolerance=-1 must be at least 0"),
    ],
)
def test_invalid_arguments_raise(function, options, message):
    with pytest.raises(ValueError, match=message):
        kn.portability.port(function, **options)


@pytest.mark.verify
@pytest.mark.skipif(not TORCH_XLA_PYTHON, reason="TORCH_XLA_PYTHON names no interpreter")
def test_listed_functions_fall_back_on_torch_xla():
    script = """
import json, sys
sys.modules["tensorflow"], sys.argv = None, ["keras-nanochat"]
import torch, torch_xla
from torch_xla.debug import metrics
from keras_nanochat.portability.operators import FALLBACK_FUNCTIONS

results = {}
for name in FALLBACK_FUNCTIONS:
    x = (torch.eye(4) / 2 + 0.1).to("xla").requires_grad_()
    ids = torch.tensor([1, 2, 1, 3]).to("xla")
    arguments = {
        "bucketize": (x, x[0]), "cdist": (x, x), "ctc_loss": (x[:, None], ids[None, :2], [4], [2]),
        "cummin": (x, 0), "embedding_bag": (ids[None], x), "fold": (x[None], 3, 2),
        "grid_sample": (x[None, None], x[None, None, :, :2]), "huber_loss": (x, x), "hypot": (x, x),
        "index_reduce": (x, 0, ids, x, "amax"), "isin": (ids, ids), "linalg_lstsq": (x, x),
        "linalg_solve": (x, x), "linalg_solve_triangular": (x, x), "logcumsumexp": (x, 0),
        "masked_scatter": (x, x > 0.5, x), "multi_margin_loss": (x, ids), "renorm": (x, 2, 0, 1),
        "searchsorted": (x, x), "stft": (x[0], 4), "unfold": (x[None, None], 2),
    }.get(name, (x,))
    options = {"linalg_solve_triangular": {"upper": True}, "stft": {"return_complex": True}}
    modules = torch.nn.functional, torch._C._linalg, torch._C._fft, torch
    function = next(getattr(module, name) for module in modules if hasattr(module, name))
    metrics.clear_all()
    y = function(*arguments, **options.get(name, {}))
    y = y[0] if isinstance(y, tuple) else y
    if y.requires_grad and not y.is_complex():
        y.sum().backward()
    results[name] = any(counter.startswith("aten::") for counter in metrics.counter_names())
print(json.dumps(results))
"""
    results = run_script(TORCH_XLA_PYTHON, script)
    assert results and [name for name, falls_back in results.items() if not falls_back] == []
