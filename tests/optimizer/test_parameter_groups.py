import keras
import numpy as np
import pytest
from helpers import to_numpy

import keras_nanochat as kn
from keras_nanochat.optimizer.parameter_groups import (
    FALLBACK_GROUP,
    ParameterGroup,
    find_parameter_group,
)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("path", "shape", "algorithm", "learning_rate"),
    [
        ("transformer_layer_3/feedforward_gate/kernel", (4, 8), "muon", 0.02),
        ("transformer_layer_3/mlp_norm_scale", (4,), "adamw", 0.005),
        ("exit/norm_scale", (4,), "adamw", 0.005),
        ("transformer_layer_3/convolution/kernel", (3, 4, 4), "adamw", 0.008),
        ("transformer_layer_3/experts/kernel", (3, 4, 4), "muon", 0.02),
        ("transformer_layer_3/expert_inputs", (3, 4, 4), "muon", 0.02),
        ("transformer_layer_3/experts/bias", (3, 1, 4), "adamw", 0.008),
    ],
)
def test_new_weights_get_a_default_group(path, shape, algorithm, learning_rate):
    group = find_parameter_group(path, shape)
    assert group.algorithm == algorithm
    actual = group.get_learning_rate(kn.Schedule()) * group.learning_rate_scale
    assert actual == pytest.approx(learning_rate)
    assert (group is FALLBACK_GROUP) == (len(shape) == 3 and algorithm == "adamw")


def test_muon_updates_a_stack_like_its_separate_kernels():
    values, gradients = np.random.default_rng(0).normal(size=(2, 3, 4, 6)).astype("float32")
    stack = keras.Variable(values, name="stack")
    kernels = [keras.Variable(x, name=f"kernel_{index}") for index, x in enumerate(values)]
    optimizer = kn.MuonAdamW(parameter_groups=[ParameterGroup(".+", algorithm="muon")])
    optimizer.apply(list(map(keras.ops.array, [gradients, *gradients])), [stack, *kernels])
    assert np.abs(to_numpy(stack) - values).max() > 1e-4
    np.testing.assert_allclose(to_numpy(stack), list(map(to_numpy, kernels)), atol=1e-6)


def test_custom_and_fallback_groups_set_the_update(capsys):
    names = "unmatched", "decayed", "matrix"
    weights = [keras.Variable(np.ones((2, 2), "float32"), name=name) for name in names]
    groups = [
        ParameterGroup("decayed", "scalar_lr", 0.2, weight_decay=0.5),
        ParameterGroup("matrix", learning_rate_scale=2, algorithm="muon"),
    ]
    optimizer = kn.MuonAdamW(parameter_groups=groups)
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    optimizer.apply([keras.ops.eye(2)] * 3, weights)
    assert "matches 1 weights, such as 'unmatched'" in capsys.readouterr().err
    expected = [1 - 0.008 * np.eye(2), 0.95 - 0.1 * np.eye(2), 1 - 0.04 * np.eye(2)]
    np.testing.assert_allclose([to_numpy(weight) for weight in weights], expected, atol=1e-6)
    assert "parameter_groups" not in kn.MuonAdamW().get_config()


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pattern": "("}, "not a regular expression"),
        ({"pattern": "bais"}, "gets no trainable weight"),
        ({"algorithm": "sgd"}, "algorithm='sgd'"),
        ({"algorithm": "muon"}, "only 2-D and 3-D kernels"),
        ({"algorithm": "muon", "weight_decay": 0.1}, "only to AdamW"),
        ({"learning_rate_field": "steps"}, "learning_rate_field='steps'"),
        ({"beta_2": 1}, "beta_2=1"),
    ],
)
def test_invalid_group_is_rejected(fields, message):
    with pytest.raises(ValueError, match=message):
        optimizer = kn.MuonAdamW(parameter_groups=[{"pattern": "bias"} | fields])
        optimizer.build([keras.Variable(np.ones(2, "float32"), name="bias")])
