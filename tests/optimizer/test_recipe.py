import dataclasses

import keras
import numpy as np
import pytest
from helpers import build_tiny_lm, to_numpy

import keras_nanochat as kn
from keras_nanochat.cli.main import parse_arguments
from keras_nanochat.config.commands.pretrain import PretrainSettings
from keras_nanochat.config.recipe import SMALL_FAST_RECIPE

D12 = kn.Architecture.from_depth(12)


def apply_constant_gradients(optimizer, step_count):
    """Returns a scalar's value after each step. AdamW moves it by the learning rate."""
    weight, values = keras.Variable(0.0, name="x0_lambda"), []
    for _ in range(step_count):
        optimizer.apply([keras.ops.convert_to_tensor(-1.0)], [weight])
        values.append(float(to_numpy(weight)))
    return values


@pytest.mark.one_backend
def test_named_recipe_sets_only_the_fields_that_are_not_given():
    changes = SMALL_FAST_RECIPE | {"recipe": "fast"}
    assert dataclasses.asdict(kn.Recipe(recipe="fast")) == dataclasses.asdict(kn.Recipe()) | changes
    for name in SMALL_FAST_RECIPE:
        default = getattr(kn.Recipe(), name)
        arguments = ["--data=a", "--out=b", "--depth=4", "--recipe=fast", f"--{name}={default}"]
        settings = PretrainSettings(**parse_arguments("pretrain", arguments)[0])
        assert settings.build_recipe() == kn.Recipe(**changes | {name: default})


@pytest.mark.one_backend
def test_presets_and_keras_files_store_the_recipe(tmp_path):
    build_tiny_lm(num_layers=1).save_to_preset(tmp_path / "default")
    lm = kn.from_preset(tmp_path / "default", recipe="fast")
    lm.save_to_preset(tmp_path / "fast")
    lm.save(tmp_path / "fast.keras")
    expected = kn.Recipe(recipe="fast")
    for copy in kn.from_preset(tmp_path / "fast"), keras.saving.load_model(tmp_path / "fast.keras"):
        assert copy.recipe == expected
        assert copy.optimizer.update_options == expected.get_update_options()


@pytest.mark.one_backend
def test_batch_scale_changes_the_steps_and_not_the_tokens():
    recipe = kn.Recipe(batch_scale=0.5)
    assert recipe.compute_batch_tokens(D12) == 2**18
    assert recipe.compute_total_steps(D12) // 2 == kn.Recipe().compute_total_steps(D12)


@pytest.mark.one_backend
@pytest.mark.parametrize(("batch_tokens", "factor"), [(2**11, 4), (2**19, 1), (2**21, 1)])
def test_small_batch_exponent_raises_two_rates_below_the_reference_batch(batch_tokens, factor):
    default, changed = (
        kn.Recipe(small_batch_exponent=x).build_pretraining_schedule(D12, batch_tokens, 100)
        for x in (0.5, 0.25)
    )
    rates = {name: factor * getattr(default, name) for name in ("matrix_lr", "unembedding_lr")}
    assert changed == default._replace(**rates)


@pytest.mark.one_backend
@pytest.mark.parametrize(("batch_tokens", "rate"), [(2**11, 0.0125), (2**19, 0.2), (2**21, 0.2)])
def test_smear_rate_scales_only_below_the_reference_batch(batch_tokens, rate):
    assert kn.Recipe().build_pretraining_schedule(D12, batch_tokens, 100).smear_lr == rate
    upstream_recipe = kn.Recipe(scale_smear_lr=False)
    assert upstream_recipe.build_pretraining_schedule(D12, batch_tokens, 100).smear_lr == 0.2


@pytest.mark.one_backend
def test_fast_recipe_at_depth_22_is_pull_request_830():
    """The expected values are those of that code's `speedrun.sh` and `base_train`."""
    architecture = kn.Architecture.from_depth(22, 49152, learnable_rmsnorm=True)
    assert (architecture.parameters, architecture.flops_per_token) == (1423082610, 3901498008)
    recipe = kn.Recipe.from_name("fast", 22)
    assert recipe.compute_batch_tokens(architecture) == 524288
    steps = recipe.compute_total_steps(architecture)
    assert steps == int(9.4 * (523371948 + 69206016)) // 524288
    expected = kn.Recipe(scale_smear_lr=False).build_pretraining_schedule(
        architecture, 2**19, steps
    )
    assert recipe.build_pretraining_schedule(architecture, 2**19, steps) == expected
    assert recipe.get_update_options() == kn.Recipe().get_update_options()


def test_head_beta_2_sets_only_the_heads_second_moment():
    with keras.name_scope("tied_embedding"):
        weights = [keras.Variable(0.0, name="embeddings")]
    weights.append(keras.Variable(0.0, name="other"))
    optimizer = kn.MuonAdamW(update_options={"head_beta_2": 0.999})
    optimizer.apply([keras.ops.convert_to_tensor(1.0)] * 2, weights)
    variances = [float(to_numpy(v)) for v in optimizer.variables if v.name.endswith("variance")]
    assert variances == pytest.approx([0.001, 0.05], rel=1e-4)


def test_adamw_has_its_own_warmdown_with_a_power():
    schedule = kn.Schedule(steps=8, unembedding_lr=1, warmdown_steps=8, final_lr_frac=0)
    options = {"warmdown_power": 2, "adamw_warmdown_scale": 0.5}
    optimizer = kn.MuonAdamW(schedule=schedule, update_options=options)
    updates = np.diff([0, *apply_constant_gradients(optimizer, 7)])
    np.testing.assert_allclose(updates, [1, 1, 1, 1, 1, 0.75**2, 0.5**2], rtol=1e-5)
    assert float(optimizer.compute_matrix_learning_rate()) == pytest.approx(0.02 / 8**2)


def test_lookahead_equals_ema_nesterov():
    schedule = kn.Schedule(steps=50, unembedding_lr=1)
    optimizer = kn.MuonAdamW(schedule=schedule, update_options={"lookahead": 0.5})
    position = average = 0.0
    for step in range(50):
        update = 0.5 * average * (8 <= step < 38.5) + 1
        position, average = position + update, average + (update - average) / 1.6
    assert apply_constant_gradients(optimizer, 50)[-1] == pytest.approx(position, rel=1e-5)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "fields", [{"recipe": "quick"}, {"lookahead": 1}, {"batch_scale": 0}, {"warmdown_power": -1}]
)
def test_invalid_recipe_is_rejected(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        kn.Recipe(**fields)
