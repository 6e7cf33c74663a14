import keras
import numpy as np
import pytest
from helpers import BACKEND, build_tiny_lm, generate_token_ids, to_numpy

FORMAT, OTHER_FORMAT = ("tf_saved_model", "onnx")[:: 1 if BACKEND == "jax" else -1]


def load_runtime(path):
    """Returns the exported function, in TensorFlow's runtime or in ONNX Runtime."""
    if FORMAT == "onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        return lambda inputs: session.run(None, inputs)[0]
    artifact = pytest.importorskip("tensorflow").saved_model.load(str(path))
    return lambda inputs: artifact.serve(inputs).numpy()


def assert_same_outputs(model, path, shapes, atol=1e-4):
    run_exported = load_runtime(path)
    for shape in shapes:
        inputs = {"token_ids": generate_token_ids(*shape), "padding_mask": np.ones(shape, "int32")}
        inputs["padding_mask"][1:, :3] = 0
        inputs["token_ids"][0, 20:21] = 491  # <|bos|>
        is_real = inputs["padding_mask"] == 1
        expected = to_numpy(model(inputs))[is_real]
        np.testing.assert_allclose(run_exported(inputs)[is_real], expected, rtol=0, atol=atol)


@pytest.mark.verify
def test_exported_graph_computes_same_logits_at_any_shape(tmp_path):
    options = {"use_document_mask": True, "tie_embeddings": True}
    lm, path = build_tiny_lm(num_key_value_heads=1, **options), tmp_path / "exported"
    lm.backbone.enable_lora(2)
    for weight in lm.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(0, 0.1, weight.shape))
    lm.export(path, FORMAT)
    assert_same_outputs(lm, path, [(1, 1), (2, 45)])
    if FORMAT == "onnx":
        assert b"site-packages" not in path.read_bytes()


@pytest.mark.verify
def test_export_replaces_only_an_earlier_export(tmp_path):
    backbone, path = build_tiny_lm(num_layers=1).backbone, tmp_path / "exported"
    foreign_path = path if FORMAT == "onnx" else path / "saved_model.pb"
    foreign_path.parent.mkdir(exist_ok=True)
    foreign_path.write_text("another model")
    with pytest.raises(FileExistsError, match="did not write"):
        backbone.export(path, FORMAT)
    assert foreign_path.read_text() == "another model"
    foreign_path.unlink()
    backbone.export(path, FORMAT)
    if FORMAT != "onnx":
        backbone.quantize("int8")
    spec = keras.InputSpec("int32", (2, 12))
    backbone.export(path, FORMAT, input_signature=[dict.fromkeys(backbone.input, spec)])
    assert_same_outputs(backbone, path, [(2, 12)])


def test_unsupported_exports_are_rejected(tmp_path):
    lm = build_tiny_lm(trained=False, num_layers=1)
    for format in (OTHER_FORMAT, "litert"):
        with pytest.raises(ValueError, match=f"cannot be exported with KERAS_BACKEND={BACKEND}"):
            lm.export(tmp_path / "exported", format)
    with pytest.raises(ValueError, match="list of one dictionary"):
        lm.export(tmp_path / "exported", FORMAT, input_signature=[lm.input["token_ids"]])
    if FORMAT == "onnx":
        lm.quantize("int8")
        with pytest.raises(ValueError, match="int8 layers have no ONNX form"):
            lm.export(tmp_path / "exported", FORMAT)
    assert not list(tmp_path.iterdir())
