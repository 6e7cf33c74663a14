import ast
import json
from pathlib import Path
from unittest import mock

import h5py
import keras
import numpy as np
import pytest
from helpers import BACKEND, to_numpy

from keras_nanochat.backends import keras_compat

INPUTS, TARGETS = np.ones((2, 3), "float32"), np.zeros((2, 2), "float32")


@pytest.fixture
def model():
    block = keras.Sequential([keras.layers.Dense(2, name="dense")], name="block")
    inputs = keras.Input((3,), name="inputs")
    outputs = keras.layers.Dropout(0.5, name="dropout")(block(inputs))
    return keras.Model(inputs, outputs, name="model")


def test_flatten_layers_includes_nested_layers(model):
    root, *sublayers = keras_compat.flatten_layers(model)
    assert root is model
    assert {"block", "dense", "dropout"} <= {layer.name for layer in sublayers}
    assert keras_compat.flatten_layers(model, include_self=False) == sublayers


def test_has_seed_generator_excludes_sublayers(model):
    assert keras_compat.has_seed_generator(model.get_layer("dropout"))
    assert not keras_compat.has_seed_generator(model)


def test_reseed_generators_determines_the_dropout_mask(model):
    generators, dropout = keras_compat.get_seed_generators(model), model.get_layer("dropout")

    def draw_mask(seed):
        keras_compat.reseed_generators(generators, keras.ops.array(seed, "int32"))
        return to_numpy(dropout(np.ones(64), training=True)).tolist()

    assert draw_mask(1) == draw_mask(1) != draw_mask(2)


@pytest.mark.skipif(BACKEND != "torch", reason="these wrap Keras's torch backend")
def test_use_cpu_generators_ignores_the_default_device(monkeypatch):
    from keras.src.backend.torch import random

    assert keras_compat.get_default_torch_device() == keras.ops.ones(()).device.type
    monkeypatch.setattr(random, "torch_seed_generator", lambda seed: random.get_device())
    keras_compat.use_cpu_generators()
    with keras.device("xla"):
        assert random.torch_seed_generator(0) == "cpu"


def test_get_state_weights_omits_frozen_and_int8_weights():
    dense, norm = keras.layers.Dense(2), keras.layers.BatchNormalization()
    model = keras.Sequential([keras.Input((3,)), dense, norm])
    dense.quantize("int8")
    model.trainable = False
    names = [weight.name for weight in keras_compat.get_state_weights(model)]
    assert names == ["moving_mean", "moving_variance"]


def test_get_loss_weights_returns_compile_argument(model):
    assert keras_compat.get_loss_weights(model) is None
    model.compile("sgd", "mse", loss_weights=[0.25])
    assert keras_compat.get_loss_weights(model) == [0.25]


def test_get_variable_index_follows_build_order(model):
    kernel, bias = model.trainable_weights
    optimizer = keras.optimizers.SGD()
    optimizer.build([bias, kernel])
    assert keras_compat.get_variable_index(optimizer, bias) == 0
    assert keras_compat.get_variable_index(optimizer, kernel) == 1


def test_get_trainable_variables_returns_build_argument(model):
    kernel = model.trainable_weights[0]
    optimizer = keras.optimizers.Adam()
    optimizer.build([kernel])
    (variable,) = keras_compat.get_trainable_variables(optimizer)
    assert variable is kernel


def test_patch_trainer_keeps_values_in_the_variables_and_adds_no_collectives(model, monkeypatch):
    patched = keras_compat.patch_trainer(type("Patched", (keras.Model,), {}))
    model = patched(model.input, model.output)
    model.compile("sgd", "mse")
    if BACKEND == "torch":
        monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
        model.make_train_function()
        assert model.ddp_model is None and list(model.get_metrics_result()) == ["loss"]
        return
    expected = model.get_weights()
    model.train_function = mock.Mock(side_effect=InterruptedError)
    with pytest.raises(InterruptedError):
        model.fit(INPUTS, TARGETS, verbose=0)
    np.testing.assert_equal(model.get_weights(), expected)


def test_get_next_batch_and_pack_batch_result_follow_the_training_loop(model):
    def run_train_batch(*arguments):
        np.testing.assert_array_equal(to_numpy(keras_compat.get_next_batch(arguments)[1]), TARGETS)
        return keras_compat.pack_batch_result({"count": 7.0}, arguments)

    model = keras_compat.patch_trainer(type("Patched", (keras.Model,), {}))(
        model.input, model.output
    )
    model.compile("sgd", "mse")
    model.train_function = run_train_batch
    assert model.fit(INPUTS, TARGETS, verbose=0).history == {"count": [7.0]}


def test_get_trainable_paths_omits_frozen_weights(model):
    kernel, bias = model.weights
    bias.trainable = False
    assert keras_compat.get_trainable_paths(model) == (kernel.path,)


def test_added_losses_are_collected_until_cleared(model):
    with keras.StatelessScope(collect_losses=True):
        model.get_layer("dropout").add_loss(loss := keras.ops.ones(()))
        assert list(map(id, keras_compat.get_added_losses())) == [id(loss)]
        keras_compat.clear_added_losses(model)
        assert keras_compat.get_added_losses() == []


def test_clear_compiled_state_removes_the_loss_and_the_metrics(model):
    model.compile("sgd", "mse", metrics=["mae"])
    assert keras_compat.has_compiled_metrics(model)
    keras_compat.clear_compiled_state(model)
    model.compile("sgd")
    assert not keras_compat.has_compiled_metrics(model) and model.loss is None
    assert model.metrics_names == ["loss"]


def test_update_compiled_metrics_masks_unweighted_metrics(model):
    model.compile("sgd", "mse", metrics=["mae"], weighted_metrics=["mse"])
    targets, predictions = keras.ops.zeros((3, 1)), keras.ops.array([[1.0], [3.0], [50.0]])
    model.compute_metrics(None, targets, predictions)
    model.reset_metrics()
    keras_compat.update_compiled_metrics(model, targets, predictions, keras.ops.array([3.0, 1, 0]))
    results = model.get_metrics_result()
    assert (results["mae"], results["mse"]) == (2, 3)


def test_pop_restored_epoch_returns_the_epoch_of_a_backup_once(model, tmp_path):
    model.compile("sgd", "mse")
    backup = keras.callbacks.BackupAndRestore(tmp_path)
    backup.set_model(model)
    backup.on_epoch_end(2)
    backup.on_train_begin()
    assert [keras_compat.pop_restored_epoch(model) for _ in range(2)] == [3, 0]


def test_defer_ema_overwrite_waits_for_the_end_of_the_context(model):
    model.compile(keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5), "mse")
    bias = model.weights[1]
    with keras_compat.defer_ema_overwrite(model):
        for _ in range(2):
            model.optimizer.apply([keras.ops.ones(x.shape) for x in model.weights], model.weights)
        model.optimizer.finalize_variable_values(model.weights)
        assert to_numpy(bias).tolist() == [-2, -2]
    assert to_numpy(bias).tolist() == [-1.5, -1.5]


@pytest.mark.parametrize(("name", "size"), [("a.weights.h5", None), ("a.weights.json", 1)])
def test_write_state_writes_weights_that_keras_loads(model, tmp_path, name, size):
    open_file = mock.Mock(wraps=h5py.File)
    keras_compat.write_state(model, tmp_path / name, open_file, size)
    clone = keras.models.clone_model(model, recursive=True)
    clone.load_weights(tmp_path / name)
    assert open_file.called
    np.testing.assert_equal(clone.get_weights(), model.get_weights())


def test_serialize_model_returns_the_config_and_the_metadata(model):
    config, metadata = map(json.loads, keras_compat.serialize_model(model))
    assert (config["config"]["name"], metadata["keras_version"]) == ("model", keras.version())


def test_is_memory_sufficient_follows_the_available_memory(model, monkeypatch):
    assert keras_compat.is_memory_sufficient(model)
    monkeypatch.setattr("psutil.virtual_memory", lambda: mock.Mock(available=1))
    assert not keras_compat.is_memory_sufficient(model)


@pytest.mark.parametrize("answer", ["y", "n"])
def test_confirm_overwrite_asks_on_the_terminal(answer, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: answer)
    assert keras_compat.confirm_overwrite(Path("model.keras")) == (answer == "y")


@pytest.mark.one_backend
def test_every_wrapper_has_a_test_and_no_other_module_imports_private_keras():
    path = Path(keras_compat.__file__)
    names = [x.name for x in ast.parse(path.read_text()).body if isinstance(x, ast.FunctionDef)]
    tests = Path(__file__).read_text()
    assert [name for name in names if f"keras_compat.{name}(" not in tests] == []
    sources = [x for x in path.parents[1].rglob("*.py") if "from keras.src" in x.read_text()]
    # `utils/imports.py` runs while Keras is imported, and may not depend on `backends`.
    assert {source.name for source in sources} == {path.name, "imports.py"}
