import keras
import numpy as np
import pytest
from helpers import (
    assert_same_weights,
    build_inputs,
    build_tiny_lm,
    generate_stories,
    generate_token_ids,
    jax_only,
    to_numpy,
)
from keras import ops
from keras.losses import SparseCategoricalCrossentropy

import keras_nanochat as kn
from keras_nanochat.model.decoder import NanochatDecoder
from keras_nanochat.trainer.objective import Objective, TokenLoss
from keras_nanochat.trainer.state import LossScaler


@keras.saving.register_keras_serializable(package="tests")
class ZLoss(TokenLoss):
    def __init__(self, coefficient):
        self.coefficient = coefficient

    def compute_loss(self, hidden_states, head_kernel, batch):
        normalizers = ops.logsumexp(batch.compute_logits(hidden_states, head_kernel), axis=-1)
        penalty = self.coefficient * ops.sum(batch.weights * normalizers**2)
        return batch.compute_cross_entropy(hidden_states, head_kernel) + penalty


def compute_cross_entropies(targets, logits):
    return keras.losses.sparse_categorical_crossentropy(targets, logits, from_logits=True)


def compute_z_losses(targets, logits):
    return compute_cross_entropies(targets, logits) + 0.1 * ops.logsumexp(logits, axis=-1) ** 2


@pytest.fixture(scope="module")
def lm():
    return build_tiny_lm(num_layers=1)


@pytest.fixture(scope="module")
def example(lm):
    """Five unevenly masked sequences, with their weights, token losses and correct predictions."""
    inputs, rng = build_inputs(generate_token_ids(5, 16)), np.random.default_rng(0)
    inputs["padding_mask"][1, :9] = inputs["padding_mask"][2, 4:] = False
    logits = to_numpy(lm(inputs))
    targets = np.where(rng.random((5, 16)) < 0.4, logits.argmax(-1), 7)
    weights = rng.integers(0, 3, (5, 16)) * inputs["padding_mask"]
    losses = to_numpy(compute_cross_entropies(targets, logits))
    return inputs, targets, weights, losses, targets == logits.argmax(-1)


def test_stock_loss_gives_the_default_mean_at_any_batch_size(lm):
    texts = [text[:60] for text in generate_stories(12)]
    lm.compile()
    expected = lm.evaluate(texts, verbose=0)
    for loss, batch_size in (SparseCategoricalCrossentropy(True), 5), (compute_cross_entropies, 2):
        lm.compile(loss=loss)
        assert lm.evaluate(texts, batch_size=batch_size, verbose=0) == pytest.approx(expected)


@pytest.mark.parametrize(
    "options", [{}, {"ignore_class": 7}, {"reduction": "mean_with_sample_weight"}], ids=str
)
def test_loss_options_are_applied(example, options):
    _, targets, weights, losses, _ = example
    objective = Objective(SparseCategoricalCrossentropy(True, **options))
    arrays = ops.convert_to_tensor(targets), ops.convert_to_tensor(weights, "float32")
    actual = (to_numpy(objective.normalize_weights(*arrays)[0]) * losses).sum()
    weights = weights * (targets != options.get("ignore_class"))
    divisor = weights.sum() if "reduction" in options else np.count_nonzero(weights)
    assert actual == pytest.approx((weights * losses).sum() / divisor, rel=1e-5)


def test_metrics_skip_masked_tokens_and_compile_removes_them(lm, example):
    inputs, targets, weights, losses, is_correct = example
    metrics = {"metrics": ["accuracy"], "weighted_metrics": ["sparse_categorical_accuracy"]}
    lm.compile(keras.optimizers.SGD(0.0), loss_weights=2, micro_batch_size=1, **metrics)
    history = lm.fit(inputs, targets, 3, sample_weight=weights, verbose=0).history
    expected = {
        "loss": 2 * (weights * losses).sum() / np.count_nonzero(weights),
        "accuracy": is_correct[weights != 0].mean(),
        "sparse_categorical_accuracy": np.average(is_correct, weights=weights),
    }
    assert {name: x[0] for name, x in history.items()} == pytest.approx(expected, rel=1e-5)
    lm.compile()
    assert lm.metrics_names == ["loss"]


def test_token_loss_trains_like_the_equivalent_keras_loss(example, tmp_path):
    inputs, targets, weights, losses, _ = example
    models = [build_tiny_lm(num_layers=1) for _ in range(2)]
    models[0].compile(keras.optimizers.SGD(0.5), ZLoss(0.1), micro_batch_size=1)
    models[0].save(tmp_path / "model.keras")
    models[0] = keras.saving.load_model(tmp_path / "model.keras")
    models[1].compile(keras.optimizers.SGD(0.5), compute_z_losses)
    actual, expected = (model.train_on_batch(inputs, targets, weights) for model in models)
    assert actual == pytest.approx(expected)
    assert actual > (weights * losses).sum() / np.count_nonzero(weights) + 1
    assert_same_weights(*models, atol=1e-5)


def test_regularizers_and_add_loss_are_trained(monkeypatch):
    lm, call = build_tiny_lm(num_layers=1), NanochatDecoder.call

    def call_with_penalty(self, *args, **kwargs):
        self.add_loss(3 * self.x0_lambda.value)
        return call(self, *args, **kwargs)

    monkeypatch.setattr(NanochatDecoder, "call", call_with_penalty)
    table, scalar = (
        lm.backbone.token_embedding.embeddings,
        lm.backbone.transformer_layers[0].x0_lambda,
    )
    table.regularizer = keras.regularizers.L2(0.25)
    initial_table, initial_scalar = to_numpy(table).copy(), float(to_numpy(scalar))
    lm.compile(keras.optimizers.SGD(1.0), loss_weights=0.0, micro_batch_size=1)
    loss = lm.train_on_batch(generate_token_ids(2, 9))
    assert loss == pytest.approx(0.25 * np.square(initial_table).sum() + 3 * initial_scalar, 1e-5)
    np.testing.assert_allclose(to_numpy(table), initial_table / 2, atol=1e-6)
    assert float(to_numpy(scalar)) == pytest.approx(initial_scalar - 3)


@pytest.mark.one_backend
def test_resume_config_identifies_the_loss():
    losses = None, ZLoss(0.1), ZLoss(0.2), compute_z_losses, SparseCategoricalCrossentropy(True)
    configs = [str(Objective(loss).get_resume_config()) for loss in losses]
    assert len(set(configs)) == len(losses)
    assert str(Objective(ZLoss(0.1)).get_resume_config()) == configs[1]


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": "sparse_categorical_crossentropy"}, "from_logits=True"),
        ({"loss": SparseCategoricalCrossentropy()}, "from_logits=True"),
        ({"loss": SparseCategoricalCrossentropy(True, reduction=None)}, "reduction=None"),
        ({"loss": ZLoss}, "Pass an instance"),
        ({"loss_weights": [1, 2]}, "one output"),
        ({"loss": lambda targets, logits: ops.mean(logits)}, "one value per token"),
        ({"optimizer": keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())}, "inner"),
    ],
)
def test_invalid_loss_is_rejected(lm, arguments, message):
    with pytest.raises(ValueError, match=message):
        lm.compile(**arguments)
        lm.evaluate(generate_token_ids(2, 9), verbose=0)


@pytest.mark.one_backend
def test_features_that_the_step_would_ignore_are_rejected(lm, monkeypatch):
    lm.compile()
    monkeypatch.setattr(type(lm), "compute_loss", lambda *args, **kwargs: 0.0)
    with pytest.raises(ValueError, match="overrides `compute_loss`"):
        lm.evaluate(generate_token_ids(2, 9), verbose=0)


@jax_only
def test_metrics_and_loss_scaling_on_a_mesh(example):
    inputs, targets, weights, _, is_correct = example
    kn.distribute()
    lm = build_tiny_lm(num_layers=1)
    lm.compile("sgd", metrics=["accuracy"], precision="float16")
    history = lm.fit(inputs, targets, sample_weight=weights, verbose=0).history
    assert lm.trainer_state.loss_scaler.scale < LossScaler().scale
    assert history["accuracy"] == pytest.approx([is_correct[weights != 0].mean()])
