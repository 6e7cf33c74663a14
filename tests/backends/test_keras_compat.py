import keras
import pytest

from keras_nanochat.backends import keras_compat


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
