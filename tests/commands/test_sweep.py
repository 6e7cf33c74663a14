import functools
import json
import os
import signal
import time
from pathlib import Path

import keras
import pytest
from helpers import TOY_FLAGS, generate_stories, read_jsonl, write_jsonl

import keras_nanochat as kn
from keras_nanochat.cli.main import parse_arguments
from keras_nanochat.commands.ablation import sweep as sweep_module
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
    settings = parse_sweep("--depth=4", "--grid", "recipe=upstream,fast")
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
        ("--grid use_smear=0", "use_smear=0 must be of type bool"),
        ("--grid mlp_activation=gelu,relu", "mlp_activation=relu must be of type"),
        ("--grid depth=4,6 --num-key-value-heads 2", "depth=6: num_key_value_heads=2 must divide"),
        ("--grid depth=4 --variants depth=6", "in both grid and variants"),
        ("--seeds 1 1", "no duplicates"),
        ("--jobs -1", "jobs=-1"),
        ("--save-interval soon", "not a duration"),
        ("--grid depth=4 --num-devices 0", "num_devices=0"),
    ],
)
def test_invalid_sweep_is_rejected_before_training(arguments, message):
    with pytest.raises(ValueError, match=message):
        parse_sweep(*arguments.split())


@pytest.mark.one_backend
def test_parallel_jobs_divide_the_gpu_memory_pool(monkeypatch):
    for name in sweep_module.POOL_FRACTION_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert "XLA_CLIENT_MEM_FRACTION" not in sweep_module.build_worker_environment(1)
    assert float(sweep_module.build_worker_environment(3)["XLA_CLIENT_MEM_FRACTION"]) == 0.25


@pytest.mark.one_backend
def test_later_calls_keep_earlier_runs_and_new_data_gets_its_own_tokenizer(tmp_path, monkeypatch):
    tokenizers = []

    def record_run(out, tokenizer, **flags):
        tokenizers.append(Path(tokenizer).name)
        write_jsonl(out / "metrics.jsonl", [])
        return {"finished": True}

    monkeypatch.setattr(sweep_module, "pretrain", record_run)
    monkeypatch.setattr(sweep_module, "build_comparison", lambda runs, out: {})
    data, first, second = tmp_path / "corpus.jsonl", tmp_path / "first", tmp_path / "second"
    for seeds in ([0, 1], [2]):
        write_jsonl(data, [{"text": text} for text in generate_stories(60, seed=seeds[0])])
        sweep(data, first, seeds=seeds, **FLAGS)
    sweep(data, second, seeds=[3], resume_from=first, **FLAGS)
    assert tokenizers[0] == tokenizers[1] != tokenizers[2] == tokenizers[3]
    paths = [f"baseline/seed_{seed}" for seed in (3, 2, 0, 1)]
    assert list(json.loads((second / "sweep.json").read_text())["runs"]) == paths
    assert all((second / path / "metrics.jsonl").exists() for path in paths)


BACKBONE_SOURCE = """
import keras_nanochat as kn

class ScaledBackbone(kn.NanochatBackbone):
    def __init__(self, *args, scale=1.0, label="a", unsaved=0, **kwargs):
        super().__init__(*args, **kwargs)
        self.scale, self.label = scale, label
        self.entry.smear_lambda.assign(scale)

    def get_config(self):
        return super().get_config() | {"scale": self.scale, "label": self.label}
"""


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    (path := tmp_path_factory.mktemp("code") / "scaled_backbone.py").write_text(BACKBONE_SOURCE)
    return f"{path}:ScaledBackbone"


@pytest.mark.one_backend
def test_names_that_are_not_flags_are_checked_against_the_constructor(backbone, corpus, tmp_path):
    arguments = "--grid", "scale=0.5,2", "--variants", "label=b depth=2"
    configurations = parse_sweep(f"--backbone={backbone}", *arguments).list_configurations()
    expected = {"depth": 2, "backbone_arguments": {"scale": 2, "label": "b"}}
    assert configurations["scale=2,label=b,depth=2"] == expected
    with pytest.raises(ValueError, match=r"\['scal'\] are neither flags nor parameters of Scaled"):
        sweep(corpus, tmp_path, ["scal=1,2"], backbone=backbone, **FLAGS)
    assert not list(tmp_path.iterdir())


@pytest.mark.verify
def test_constructor_arguments_reach_the_runs_and_their_fingerprints(backbone, corpus, tmp_path):
    flags = FLAGS | {"backbone": backbone, "backbone_arguments": {"label": "b"}}
    groups = sweep(corpus, tmp_path, {"scale": [1, 3]}, **flags)["groups"]
    assert groups["scale=3"]["comparison"]["difference"] != 0
    assert groups["scale=3"]["settings"]["backbone arguments"] == {"scale": 3, "label": "b"}
    assert kn.from_preset(tmp_path / "scale=3/seed_0").backbone.scale == 3
    with pytest.raises(ValueError, match=r"Every run failed.*backbone arguments code was"):
        sweep(corpus, tmp_path, {"scale": [1, 3]}, **FLAGS, backbone=backbone)
    with pytest.raises(ValueError, match=r"get_config must return \['unsaved'\]"):
        sweep(corpus, tmp_path, {"unsaved": [1]}, **flags)


@pytest.mark.verify
def test_sweep_separates_closures_and_applies_the_recipe_to_a_given_optimizer(corpus, tmp_path):
    def make_loss(scale):
        return lambda y, logits: scale * keras.ops.sparse_categorical_crossentropy(y, logits, True)

    variants = {"weak": {"loss": make_loss(1)}, "strong": {"loss": make_loss(5)}}
    variants["power"] = {"warmdown_power": 4.0}
    flags = FLAGS | {"optimizer": kn.MuonAdamW(), "warmup_steps": 0}
    groups = sweep(corpus, tmp_path / "sweep", variants=variants, **flags)["groups"]
    assert list(groups) == ["baseline", "weak", "strong", "power"]
    del flags["jobs"]
    expected = kn.pretrain(corpus, tmp_path / "run", warmdown_power=4.0, **flags)["val_bpb"]
    power, baseline = (groups[x]["metrics"]["val_bpb"]["mean"] for x in ("power", "baseline"))
    assert power == pytest.approx(expected, abs=1e-6) and power != baseline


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
    assert [path.name[:4] for path in (out / "tokenizers").iterdir()] == ["300_"]
    with pytest.raises(ValueError, match=r"Every run failed.*matrix_lr was 0.02"):
        run_sweep(out, matrix_lr=0.1)
    assert len(json.loads((out / "sweep.json").read_text())["runs"]) == 6


@pytest.mark.verify
@pytest.mark.one_backend
def test_killed_worker_does_not_stop_the_others(tmp_path):
    functions = {
        "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "raises": lambda: int("x"),
        "returns": lambda: print("text", os.getpid(), flush=True),
    }
    errors = sweep_module.run_jobs(functions.items(), 2, tmp_path)
    assert errors.keys() == {"killed", "raises"} and "exit code -9" in errors["killed"]
    assert errors["raises"].startswith("ValueError: invalid literal")
    assert str(os.getpid()) not in (tmp_path / "returns/log.txt").read_text().split()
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
        sweep_module.run_jobs([("", x) for x in functions], 1, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
