import functools
import json
import os
import signal
import time

import keras
import pytest
from helpers import TOY_FLAGS, read_jsonl

import keras_nanochat as kn
from keras_nanochat.cli.main import parse_arguments
from keras_nanochat.commands.ablation import jobs as sweep_jobs
from keras_nanochat.commands.ablation.sweep import sweep
from keras_nanochat.config.commands.experiments import SweepSettings
from keras_nanochat.config.commands.pretrain import PretrainSettings

FLAGS = TOY_FLAGS | {"num_iterations": 3, "dtype": "float32", "jobs": 0}


def parse_sweep(*arguments):
    return SweepSettings(**parse_arguments("sweep", ["--data=a", "--out=b", *arguments])[0])


@pytest.mark.one_backend
def test_variants_run_beside_the_baseline_at_each_grid_point():
    variants = "tie-embeddings=true", "mlp_activation=swiglu mlp_ratio=2.5"
    settings = parse_sweep("--grid", "depth=2,4", "dtype=none", "--variants", *variants)
    configurations = settings.list_configurations()
    assert len(configurations) == 6
    assert list(configurations.items())[3:] == [
        ("depth=4,dtype=None", point := {"depth": 4, "dtype": None}),
        ("depth=4,dtype=None,tie_embeddings=True", point | {"tie_embeddings": True}),
        (
            "depth=4,dtype=None,mlp_activation=swiglu,mlp_ratio=2.5",
            point | {"mlp_activation": "swiglu", "mlp_ratio": 2.5},
        ),
    ]
    assert list(parse_sweep("--grid", "tokenizer=../t").list_configurations()) == ["tokenizer=.._t"]


@pytest.mark.one_backend
def test_named_recipe_in_a_grid_sets_its_own_defaults():
    settings = parse_sweep("--grid", "recipe=upstream,fast")
    for changes in settings.list_configurations().values():
        recipe = PretrainSettings(**settings.get_base_flags() | changes).build_recipe()
        assert recipe == kn.Recipe(**changes)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--grid depth", "must be NAME=VALUE"),
        ("--grid dept=4", "'dept' is not a flag"),
        ("--grid depth=4,x", "depth=x must be of type int"),
        ("--grid depth=4,4", "Two configurations are named depth=4"),
        ("--grid depth=4 depth=6", "repeats a flag"),
        ("--grid seed=0,1", "use `seeds`"),
        ("--grid use_smear=0", "must be one of true, false"),
        ("--grid mlp_activation=gelu,relu", "must be one of relu_squared, gelu, swiglu"),
        ("--grid depth=4,6 --num-key-value-heads 2", "depth=6: num_key_value_heads=2 must divide"),
        ("--grid depth=4 --variants depth=6", "in both grid and variants"),
        ("--seeds 1 1", "no duplicates"),
        ("--jobs -1", "jobs=-1"),
    ],
)
def test_invalid_sweep_is_rejected_before_training(arguments, message):
    with pytest.raises(ValueError, match=message):
        parse_sweep(*arguments.split())


@pytest.mark.one_backend
def test_parallel_jobs_divide_the_gpu_memory_pool(monkeypatch):
    for name in sweep_jobs.POOL_FRACTION_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert "XLA_CLIENT_MEM_FRACTION" not in sweep_jobs.build_worker_environment(1)
    assert float(sweep_jobs.build_worker_environment(3)["XLA_CLIENT_MEM_FRACTION"]) == 0.25


@pytest.mark.verify
def test_sweep_resumes_and_survives_a_failed_run(corpus, tmp_path):
    variants = {"adamw": {"optimizer": keras.optimizers.AdamW()}, "bad": {"backbone": "none.py:A"}}
    run_sweep = functools.partial(sweep, corpus, variants=variants, seeds=(0, 1), **FLAGS)
    stopped = run_sweep(tmp_path / "first", time_limit="0s")
    assert not stopped["finished"] and list(stopped["groups"]) == ["baseline (unfinished)"]
    result = run_sweep(out := tmp_path / "second", resume_from=tmp_path / "first")
    assert list(result["failed"]) == ["bad/seed_0", "bad/seed_1"] and not result["ok"]
    assert "none.py is not a Python file" in result["failed"]["bad/seed_0"]
    assert list(result["groups"]) == ["baseline", "adamw"]
    assert result["groups"]["adamw"]["comparison"]["paired_seeds"] == 2
    first_record = read_jsonl(tmp_path / "first/baseline/seed_0/metrics.jsonl")[0]
    assert read_jsonl(out / "baseline/seed_0/metrics.jsonl")[0] == first_record
    assert run_sweep(out) == result
    assert [path.name for path in (out / "tokenizers").iterdir()] == ["300"]
    with pytest.raises(ValueError, match=r"Every run failed.*matrix_lr was 0.02"):
        run_sweep(out, matrix_lr=0.1)
    assert len(json.loads((out / "sweep.json").read_text())["runs"]) == 6


@pytest.mark.verify
@pytest.mark.one_backend
def test_killed_worker_does_not_stop_the_others(tmp_path):
    functions = {
        "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "raises": lambda: int("x"),
        "returns": lambda: print("text", flush=True) or {"pid": os.getpid()},
    }
    jobs = [sweep_jobs.Job(name, x, tmp_path / name / "log.txt") for name, x in functions.items()]
    results = {result.name: result for result in sweep_jobs.run_jobs(jobs, 2)}
    assert "exit code -9" in results["killed"].error
    assert results["raises"].error.startswith("ValueError: invalid literal")
    assert results["returns"].summary["pid"] != os.getpid()
    assert "text" in (tmp_path / "returns/log.txt").read_text()


@pytest.mark.verify
@pytest.mark.one_backend
def test_sigterm_waits_for_running_jobs_and_starts_no_more(tmp_path):
    def terminate_parent():
        def save_and_exit(*_):
            time.sleep(0.5)
            (tmp_path / "saved").touch()
            raise SystemExit(143)

        signal.signal(signal.SIGTERM, save_and_exit)
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(60)

    functions = terminate_parent, (tmp_path / "started").touch
    with pytest.raises(SystemExit, match="143"):
        sweep_jobs.run_jobs([sweep_jobs.Job("job", x, tmp_path / "log.txt") for x in functions], 1)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
