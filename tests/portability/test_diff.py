import json
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import REFERENCE_DIRECTORY, UPSTREAM_CHECKPOINT, run_cli

import keras_nanochat as kn
from keras_nanochat.cli.main import main
from keras_nanochat.portability import assert_same, diff
from keras_nanochat.portability.comparison import errors

pytestmark = pytest.mark.one_backend
PRESETS = sorted(path.parent for path in Path(__file__).parents[2].glob("presets/*/preset.json"))
MODELS = """
import keras
from keras import layers, ops

ON_JAX = keras.backend.backend() == "jax"

def build_network(middle):
    # Before batch normalization, some bias gradients are only rounding noise.
    first = [keras.Input((8,)), layers.Dense(16, "relu", name="first"), layers.Dropout(0.5)]
    last = [layers.BatchNormalization(), layers.Dense(3, name="last")]
    return keras.Sequential([*first, layers.Lambda(middle, name="middle"), *last], name="net")

def build_portable_model():
    return build_network(lambda x: 2 * x)

def build_gradient_mismatch():
    return build_network(lambda x: x + (ops.stop_gradient(x) if ON_JAX else x))

def build_learning_rate_mismatch():
    model = build_portable_model()
    model.compile(keras.optimizers.SGD(0.011 if ON_JAX else 0.01), "mae")
    return model

def return_integer():
    return 3

def build_output_mismatch():
    import keras_nanochat as kn

    lm = kn.NanochatCausalLM(kn.NanochatBackbone(500, 2, 1, 32))
    attention = lm.backbone.transformer_layers[1].attention
    call = attention.call
    attention.call = lambda *args, **kwargs: call(*args, **kwargs) * (1.01 if ON_JAX else 1)
    lm.trainable = False
    return lm
"""


@pytest.fixture
def models_path(tmp_path):
    (tmp_path / "diff_models.py").write_text(MODELS)
    return tmp_path / "diff_models.py"


def test_diff_reports_layer_with_output_mismatch(models_path, monkeypatch, capsys):
    monkeypatch.chdir(models_path.parent)
    with pytest.raises(SystemExit, match="1"):
        main(["diff", "diff_models:build_output_mismatch", "--length=8"])
    lines = capsys.readouterr().out.splitlines()
    assert "is at the output of transformer_layer_1/attention: an error of 1.0e-02" in lines[-1]
    too_large = {line.split()[0]: line.endswith("too large") for line in lines if "|" in line}
    assert too_large["transformer_layer_1/attention"] and not too_large["transformer_layer_0"]


@pytest.mark.verify
def test_diff_supports_dropout_and_batch_normalization(models_path):
    report = diff(f"{models_path}:build_portable_model")
    assert report["ok"], errors.format_report(report)
    assert [len(report[kind]) for kind in ("outputs", "gradients", "steps")] == [6, 6, 6]
    assert 0 < max(row["error"] for row in report["gradients"]) < 1e-4


def build_record(output=(1.0, 2.0), gradient=(3.0, 4.0), update=(0.1, 0.1)):
    output, gradient, update, loss = (
        errors.compute_sketch(np.array(x, "float32")) for x in (output, gradient, update, 1)
    )
    step = {"loss": loss, "weights": {"w": update}, "norms": {"w": 1.0}}
    return {"outputs": {"layer": output}, "gradients": {"w": gradient}, "steps": [step]}


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({}, "No divergence"),
        ({"output": (1, np.nan), "gradient": (0, 0)}, "the output of layer: a NaN"),
        ({"output": [(1, 2)]}, "the output of layer: a NaN or a shape mismatch"),
        ({"gradient": (3, 4.5)}, "the gradient of w: an error of 1.0e-01, above 0.001"),
        ({"update": (0.1, -0.1)}, "step 1: w: an error of 1.4e+00"),
    ],
)
def test_compare_records_reports_first_divergence(changes, expected_text):
    first, second = build_record(), build_record(**changes)
    report = errors.compare_records(first, second, errors.FLOAT32_TOLERANCES)
    sides = [{"backend": name, "dtype": "float32"} for name in ("torch", "jax")]
    assert report["ok"] == (not changes) and json.dumps(report, allow_nan=False)
    assert expected_text in errors.format_report(report | {"sides": sides, "notes": []})


def test_sketch_preserves_distances():
    rng = np.random.default_rng(0)
    values = rng.standard_normal(5 * errors.SKETCH_SIZE + 7, "float32")
    one_element = np.zeros_like(values)
    one_element[-1] = 1
    sketch = errors.compute_sketch(values)[1]
    for change in (one_element, np.full_like(values, 0.01)):
        distance = np.linalg.norm(errors.compute_sketch(values + change)[1] - sketch)
        assert distance == pytest.approx(np.linalg.norm(change), rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nanochat_d4 --backends jax jax", "Both sides are the same"),
        ("nanochat_d4 --batch-size 0", "batch_size=0 must be at least 1"),
        ("nanochat_d4 --tolerance nan", "tolerance=nan must be at least 0"),
        (
            "diff_models:build_portable_model --num-layers 2",
            "num_layers=2 requires model to be a preset",
        ),
    ],
)
def test_diff_rejects_invalid_flags(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["diff", *arguments.split()])
    assert message in capsys.readouterr().err


@pytest.mark.verify
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:build_portable_model", "Module absent was not found"),
        ("diff_models:absent", "has no function 'absent'"),
        ("diff_models:return_integer", "Return a Keras 3 model"),
        ("absent", "Unknown preset"),
    ],
)
def test_diff_rejects_invalid_model(models_path, name, message):
    result = run_cli("diff", name, cwd=models_path.parent, check=False)
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.verify
@pytest.mark.parametrize(
    ("name", "location"),
    [
        ("build_gradient_mismatch", "the gradient of net/first/"),
        ("build_learning_rate_mismatch", "step 1: net/"),
    ],
)
def test_assert_same_detects_gradient_and_update_mismatches(models_path, name, location):
    with pytest.raises(AssertionError, match=f"^The first divergence .* is at {location}"):
        assert_same(f"{models_path}:{name}")


@pytest.mark.verify
def test_diff_compares_model_instance_in_two_dtypes():
    layers = [keras.layers.Conv1D(4, 3), keras.layers.BatchNormalization(), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input((12, 3)), *layers, keras.layers.Dense(5, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    x = np.random.default_rng(0).standard_normal((4, 12, 3), "float32")
    report = diff(model, x, np.arange(4), dtypes=("float32", "bfloat16"))
    assert report["ok"], errors.format_report(report)
    assert 1e-4 < report["outputs"][0]["error"] < 1e-2


@pytest.mark.verify
def test_diff_accepts_closure_returning_keras_hub_task():
    def build_task():
        import keras_hub

        backbone = keras_hub.models.GPT2Backbone(100, 1, 2, 16, 32)
        return keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)

    report = diff(build_task, length=8)
    assert report["ok"] and report["gradients"], errors.format_report(report)


@pytest.mark.verify
@pytest.mark.parametrize(
    "model",
    [*(p.name for p in PRESETS), UPSTREAM_CHECKPOINT, REFERENCE_DIRECTORY / "preset_v1"],
    ids=lambda m: Path(m).name,
)
@pytest.mark.xla_optimized
def test_presets_match_across_backends(model):
    """Large presets keep their `hidden_dim` and are truncated to two layers."""
    depth = str(model).removeprefix("nanochat_d")
    num_layers = 2 if depth.isdigit() and int(depth) > 6 else None
    report = kn.portability.diff(model, num_layers=num_layers)
    assert report["ok"], errors.format_report(report)
    for kind in ("outputs", "gradients", "steps"):
        print(model, kind, f"{max(row['error'] for row in report[kind]):.1e}")
