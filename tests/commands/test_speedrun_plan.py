"""A speedrun's plan for simulated hardware, and its errors before training."""

from pathlib import Path

import pytest
from helpers import REFERENCE_DIRECTORY

from keras_nanochat.commands.speedrun.plan import (
    MAX_EPOCHS,
    DataSizes,
    Throughput,
    build_feasible_plan,
    estimate_output_bytes,
)
from keras_nanochat.commands.speedrun.state import (
    SpeedrunInputs,
    SpeedrunState,
    open_state,
    read_state,
)
from keras_nanochat.config.commands.pretrain import ModelSettings
from keras_nanochat.config.commands.speedrun import SpeedrunSettings
from keras_nanochat.run_store.mirror import Location

pytestmark = pytest.mark.one_backend
CPU, SMALL_GPU, TPU_SLICE = (
    Throughput(5e10, 10, 1),
    Throughput(1e13, 40, 1),
    Throughput(5e14, 60, 8),
)


def make_plan(budget, speed, sizes=DataSizes(), **flags):  # noqa: B008
    return build_feasible_plan(
        SpeedrunSettings(out=Path("out"), budget=budget, **flags), sizes, speed, 15
    )


@pytest.mark.parametrize("speed", [CPU, SMALL_GPU, TPU_SLICE])
def test_plans_fill_the_budget_with_a_model_near_the_recipes_ratio(speed):
    depths = []
    for seconds in (600, 3600, 8 * 3600):
        plan = make_plan(str(seconds), speed, max_output_gb=1000)
        assert 15 + sum(plan.stage_seconds.values()) == pytest.approx(seconds, abs=1)
        architecture = ModelSettings(**plan.get_model_flags()).build_architecture()
        assert plan.parameters == architecture.parameters
        ratio = plan.tokens / architecture.scaling_parameters
        assert 5 / 12 < ratio / min(12, 2 * plan.depth) < 30 / 12
        shard_characters = {"climbmix": 250e6, "tinystories": 470e6}[plan.corpus_source]
        assert plan.shards * shard_characters >= plan.tokens * 4.8
        assert plan.steps >= 500
        assert plan.total_batch_size % (plan.max_seq_len * speed.device_count) == 0
        depths.append(plan.depth)
    assert depths == sorted(set(depths))


def test_output_stays_within_kaggles_limit():
    plans = [make_plan("100h", TPU_SLICE, scratch=scratch) for scratch in (None, Path("scratch"))]
    assert plans[0].depth < plans[1].depth
    for checkpoint_count, plan in zip((2, 1), plans, strict=True):
        assert plan.limited_by == "max_output_gb"
        assert plan.model_bytes + checkpoint_count * plan.checkpoint_bytes <= 20e9


@pytest.mark.parametrize(
    ("flags", "checkpoint_count"),
    [({}, 4), ({"save_interval": "5m"}, 6), ({"scratch": Path("scratch")}, 2)],
)
def test_plan_counts_the_checkpoints_that_drive_keeps(flags, checkpoint_count):
    out = Path("/content/drive/MyDrive/run")
    settings = SpeedrunSettings(out=out, max_output_gb=10, **flags)
    plan = build_feasible_plan(settings, DataSizes(), TPU_SLICE, 15)
    peak_bytes = 2 * plan.model_bytes + checkpoint_count * plan.checkpoint_bytes
    assert estimate_output_bytes(settings, plan) == peak_bytes <= 10e9
    assert plan.depth < make_plan("8h", TPU_SLICE, max_output_gb=10, **flags).depth


def test_small_corpus_ends_early_and_needs_no_download():
    plan = make_plan("8h", SMALL_GPU, DataSizes(1e6, 1e5))
    assert plan.max_steps * plan.total_batch_size <= MAX_EPOCHS * 1e6
    assert "limited by corpus" in plan.format_summary()
    assert (plan.shards, plan.conversations, plan.tasks) == (0, 0, [])


def test_small_model_downloads_no_conversations_and_no_tasks():
    plan = make_plan("10m", CPU)
    assert (plan.corpus_source, plan.chat_source) == ("tinystories", "generated")
    assert (plan.recipe, plan.tasks, plan.shards) == ("fast", ["arithmetic"], 1)
    assert make_plan("10m", CPU, DataSizes(9e5), depth=3).vocab_size == 4096  # and not 8192


def test_recipe_sets_the_vocabulary_and_batch_of_deep_models():
    flags = {"depth": 22, "max_output_gb": 100}
    fast, upstream = (make_plan("8h", TPU_SLICE, recipe=r, **flags) for r in (None, "upstream"))
    assert (fast.vocab_size, fast.total_batch_size) == (49152, 2**19)
    assert (upstream.vocab_size, upstream.total_batch_size) == (32768, 2**20)


def test_slow_startup_selects_a_shallower_model_that_starts_sooner():
    settings, speed = SpeedrunSettings(out=Path("out"), budget="10m"), Throughput(4e13, 130, 1, 6)
    plan = build_feasible_plan(settings, DataSizes(), speed, spent_seconds=140)
    assert plan.depth < 6 and plan.startup_seconds < 130 and plan.steps >= 500
    assert 140 + sum(plan.stage_seconds.values()) == pytest.approx(600, abs=1)


def test_short_budget_downloads_only_some_conversations():
    assert 0 < make_plan("10m", SMALL_GPU, depth=6).conversations < 100_000
    assert make_plan("8h", TPU_SLICE).conversations == 0


def test_tokenizing_takes_at_most_a_third_of_finetuning():
    assert make_plan("10m", TPU_SLICE).conversations == 40_000  # 40 s of the stage's 120
    plan = make_plan("30m", TPU_SLICE, DataSizes(chat_tokens=450e6))
    assert plan.stage_seconds["fine-tuning"] == pytest.approx(
        60 + plan.estimate_save_seconds() + 500 + 360, abs=0.05
    )


@pytest.mark.parametrize("flags", [{}, {"depth": 12}])
def test_impossible_budget_is_rejected(flags):
    with pytest.raises(ValueError, match="45s is too short for this machine"):
        make_plan("45s", CPU, **flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"budget": "8"}, "budget of 8s is too short"),
        ({"budget": "all day"}, "not a duration"),
        ({"tasks": "core,trivia"}, "must be none, or some of"),
        ({"depth": 32}, "Raise max_output_gb"),
    ],
)
def test_invalid_flags_are_rejected(flags, message):
    with pytest.raises(ValueError, match=message):
        make_plan(**{"budget": "8h"} | flags, speed=TPU_SLICE)


@pytest.mark.parametrize("is_copying", [False, True])
def test_resume_from_rejects_an_out_that_holds_another_speedrun(tmp_path, is_copying):
    out, source = tmp_path / "out", tmp_path / "source"
    for directory, speed in ((out, CPU), (source, SMALL_GPU)):
        directory.mkdir()
        state = SpeedrunState({}, make_plan("1h", speed), {})
        state.is_copying = is_copying and directory == out
        state.save_json(Location(directory))
    inputs = SpeedrunInputs(None, None, DataSizes(), {})
    with pytest.raises(ValueError, match="holds another speedrun than resume_from"):
        open_state(inputs, Location(out), Location(source))


def test_format_1_resumes_on_data_that_is_now_split_differently():
    [path] = (REFERENCE_DIRECTORY / "release_0.3.0").glob("*/speedrun.json")
    state = read_state(path.parent)
    assert (state.plan.recipe, state.plan.corpus_source) == ("upstream", "user")
    identity = state.identity | {"corpus": "another hash", "chat_data": "another hash"}
    state.check_inputs(SpeedrunInputs("corpus", "chats", DataSizes(), identity), path)
    with pytest.raises(ValueError, match="corpus"):
        state.check_inputs(SpeedrunInputs(None, "chats", DataSizes(), identity), path)
