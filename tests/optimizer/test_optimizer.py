import keras
import numpy as np
import pytest

import keras_nanochat as kn
from keras_nanochat.optimizer.schedule import compute_hyperparameters

D12 = kn.Architecture.from_depth(12)


def evaluate_schedule(schedule, step):
    return [float(x) for x in compute_hyperparameters(schedule, step)]


@pytest.mark.parametrize(
    ("step", "multiplier", "momentum", "decay"),
    [
        (0, 1 / 40, 0.85, 0.28),
        (39, 1.0, 0.8617, 0.279737),
        (400, 1.0, 0.97, 0.253262),
        (700, 1.0, 0.97, 0.203559),
        (1350, 0.525, 0.935, 0.066850),
        (2000, 0.05, 0.90, 0.0),
        (9000, 0.05, 0.90, 0.0),
    ],
)
def test_pretraining_schedule(step, multiplier, momentum, decay):
    schedule = kn.Recipe().build_pretraining_schedule(D12, 2**19, 2000)
    assert evaluate_schedule(schedule, step) == pytest.approx(
        [multiplier, momentum, decay], abs=2e-6
    )


def test_finetuning_schedule():
    schedule = kn.Recipe().build_finetuning_schedule(D12, 2**20, 1000)
    assert (schedule.matrix_lr, schedule.smear_lr) == pytest.approx((0.016, 0.16))
    assert evaluate_schedule(schedule, 0) == pytest.approx([1, 0.85, 0])
    assert evaluate_schedule(schedule, 750) == pytest.approx([0.5, 0.95, 0])
    assert kn.Recipe().build_finetuning_schedule(D12, 2**13, 1000).matrix_lr == pytest.approx(0.002)


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_no_learning_rate_is_negative_in_short_runs(steps):
    for build_schedule in (
        kn.Recipe().build_pretraining_schedule,
        kn.Recipe().build_finetuning_schedule,
    ):
        values = np.array(
            [evaluate_schedule(build_schedule(D12, 4096, steps), step) for step in range(steps)]
        )
        assert (values[:, 0] > 0).all() and (values >= 0).all()


def test_total_steps_from_flops():
    assert kn.Recipe(target_flops=1e18).compute_total_steps(D12) == 2511


def test_config_round_trip():
    optimizer = kn.MuonAdamW(0.5, kn.Schedule(steps=9, matrix_lr=0.25))
    copy = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    assert copy.schedule == optimizer.schedule
    assert copy.get_config() == optimizer.get_config()
