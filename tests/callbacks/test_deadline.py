"""`finish_in`, with a simulated clock."""

import types

import keras
import numpy as np
import pytest
from helpers import TOY_FLAGS, read_jsonl, to_numpy

import keras_nanochat as kn
from keras_nanochat.callbacks import deadline
from keras_nanochat.config.commands.run import format_duration, parse_duration
from keras_nanochat.optimizer.schedule import compute_hyperparameters
from keras_nanochat.run_store import fingerprint, layout

SCHEDULE = kn.Schedule(steps=1000, warmup_steps=40, warmdown_steps=650, final_lr_frac=0.05)


def compute_multipliers(schedule):
    steps = keras.ops.convert_to_tensor(np.arange(1001, dtype="float32"))
    return to_numpy(compute_hyperparameters(schedule, steps)[0])


@pytest.mark.one_backend
@pytest.mark.parametrize(("step", "total_steps"), [(50, 500), (300, 340), (700, 750)])
def test_resized_schedule_decays_from_the_current_rate_to_the_final_rate(step, total_steps):
    multipliers = compute_multipliers(
        deadline.resize_schedule(SCHEDULE, SCHEDULE, step, total_steps)
    )
    assert multipliers[step] == pytest.approx(compute_multipliers(SCHEDULE)[step], abs=0.005)
    assert multipliers[total_steps] == pytest.approx(SCHEDULE.final_lr_frac)
    assert (np.diff(multipliers[step:]) <= 0).all()


@pytest.mark.one_backend
@pytest.mark.parametrize("seed", range(5))
def test_rate_never_rises_after_the_warmdown_has_begun(seed):
    generator, active, rates = np.random.default_rng(seed), SCHEDULE, []
    for step in range(5, 1000, 5):
        if step >= active.steps:
            break
        rates.append(compute_multipliers(active)[step])
        total_steps = min(1000, step + int(generator.integers(10, 400)))
        active = deadline.resize_schedule(SCHEDULE, active, step, total_steps)
        rates.append(compute_multipliers(active)[step])
    assert max(rates) > 0.9 > rates[-1] and (np.diff(rates[np.argmax(rates) :]) <= 0).all()


@pytest.mark.one_backend
def test_early_resize_keeps_the_recipes_proportions():
    resized = deadline.resize_schedule(SCHEDULE, SCHEDULE, 5, 200)
    assert resized == SCHEDULE._replace(steps=200, warmup_steps=20, warmdown_steps=130)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "get_step_seconds",
    [
        lambda step: 1.0,
        lambda step: 3.0 if step < 20 else 0.5,
        lambda step: 0.5 if step < 400 else 1.5,
        lambda step: 0.5 + 20 * (step % 100 == 0),
    ],
    ids=["constant", "speeds_up", "slows_down", "evaluates"],
)
def test_run_ends_near_its_deadline_when_the_speed_changes(monkeypatch, get_step_seconds):
    clock, progress = [0.0], types.SimpleNamespace(total_steps=5000)
    monkeypatch.setattr(deadline, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    optimizer = types.SimpleNamespace(schedule=SCHEDULE._replace(steps=5000, warmdown_steps=3250))
    optimizer.start = lambda schedule, step: setattr(optimizer, "schedule", schedule)
    callback = deadline.DeadlineCallback(0.0, "10m", [progress])
    callback.on_fit_begin(types.SimpleNamespace(optimizer=optimizer), None, 5000)
    callback.on_train_begin()
    step = 0
    while step < progress.total_steps:
        step += 1
        clock[0] += get_step_seconds(step) + 30 * (step == 1)
        callback.on_update({"step": step}, callback.pauses_at(step))
    assert optimizer.schedule.steps == step
    assert 520 < clock[0] < 565  # A tenth of the 600 seconds is reserved for saving.


@pytest.mark.one_backend
def test_finish_in_gives_a_finished_model_and_survives_a_resume(corpus, tmp_path):
    flags = TOY_FLAGS | {"num_iterations": 1000, "warmup_steps": 0, "save_every": 8}
    stopped = tmp_path / "stopped"
    assert not kn.pretrain(corpus, stopped, **flags, time_limit="0s")["finished"]
    summary = kn.pretrain(corpus, stopped, **flags, finish_in="0s")
    last_step = 1 + deadline.UNTIMED_STEPS + deadline.MIN_TIMED_STEPS + deadline.MIN_REMAINING_STEPS
    assert summary["finished"] and summary["step"] == last_step and "val_bpb" in summary
    rates = [record["learning_rate"] for record in read_jsonl(stopped / "metrics.jsonl")]
    assert rates[0] == rates[5] > rates[-2] > rates[-1] and rates[-1] < 0.2 * rates[0]
    marker = layout.read_marker(layout.find_latest_checkpoint([stopped / "checkpoints"]))
    assert marker["step"] == marker["total_steps"]
    assert fingerprint.read_fingerprint(stopped)["total steps"] == last_step

    (stopped / "model").rename(tmp_path / "model")  # as if it was killed before saving the preset
    assert kn.pretrain(corpus, stopped, **flags)["step"] == last_step


@pytest.mark.one_backend
@pytest.mark.parametrize("text", ["8h30m", "8h", "4m", "1m5s", "0s"])
def test_format_duration_inverts_parse_duration(text):
    assert format_duration(parse_duration(text)) == text
