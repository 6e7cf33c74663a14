import json

import pytest
from helpers import REFERENCE_DIRECTORY, read_jsonl, write_jsonl
from scipy import stats

from keras_nanochat.cli.main import main
from keras_nanochat.commands.ablation import page as compare_page
from keras_nanochat.commands.ablation.compare import compare, estimate_difference
from keras_nanochat.run_store import fingerprint

pytestmark = pytest.mark.one_backend
BASELINE = [1.846, 1.861, 1.877]


@pytest.fixture
def write_runs(tmp_path, monkeypatch):
    """Returns a function that writes a generated run for each final value, with seeds from 0."""
    monkeypatch.chdir(tmp_path)

    def write(name, values, flops=1e9, hashes=None, finished=True, stage="pretraining", **flags):
        stored = {fingerprint.VERSION_KEY: fingerprint.VERSION, "updates": 4}
        stored |= {"data": "a", "validation data": "b"} | (hashes or {})
        directories = [tmp_path / f"{name}_{seed}" for seed in range(len(values))]
        for seed, (directory, value) in enumerate(zip(directories, values, strict=True)):
            settings = {"data": "corpus", "out": str(directory), "seed": seed, "depth": 4}
            settings |= {"batch_tokens": 1000, **flags}
            contents = {"stage": stage, "settings": settings, "versions": {}}
            directory.mkdir()
            (directory / "settings.json").write_text(json.dumps(contents))
            records = [
                {"step": i, "loss": 6 / i, "flops": flops * i / 4, "tokens_per_second": speed}
                for i, speed in enumerate([200, 500, 5, 500], 1)
            ]
            records[-1]["val_bpb"] = value
            lines = "".join(json.dumps(record) + "\n" for record in records)
            (directory / "metrics.jsonl").write_text(lines + '{"step": 5, "lo')
            if finished:
                (directory / "model").mkdir()
                (directory / "model/training.json").write_text(json.dumps(stored | {"seed": seed}))
        return directories

    return write


@pytest.fixture
def without_charts(monkeypatch):
    monkeypatch.setattr(compare_page, "_render_curves", lambda *args: None)


def test_differences_match_scipys_tests():
    values = [1.840, 1.857, 1.869]
    for first_seed, expected in (
        (0, stats.ttest_rel(values, BASELINE)),
        (5, stats.ttest_ind(values, BASELINE)),
    ):
        actual = estimate_difference(dict(enumerate(values, first_seed)), dict(enumerate(BASELINE)))
        interval = tuple(actual["difference"] + sign * actual["margin"] for sign in (-1, 1))
        assert interval == pytest.approx(tuple(expected.confidence_interval()))
        assert actual["paired_seeds"] == (0 if first_seed else 3)


def test_pairing_detects_an_effect_smaller_than_the_spread_of_seeds(write_runs, without_charts):
    runs = write_runs("base", BASELINE)
    runs += write_runs("gelu", [1.840, 1.856, 1.870], mlp_activation="gelu", save_every=3)
    runs += write_runs("tied", [1.850, 1.850, 1.880], tie_embeddings=True)
    runs += write_runs("small", [1.9, 1.92, 1.93], mlp_ratio=2.0, flops=7e8)
    groups = compare(runs)["groups"]
    assert {name: x.get("comparison", {}).get("verdict") for name, x in groups.items()} == {
        "baseline": None,
        "mlp_activation=gelu": "better",
        "tie_embeddings=True": "within noise",
        "mlp_ratio=2.0": "worse",
    }
    assert groups["mlp_ratio=2.0"]["comparison"]["notes"] == ["it used 0.7x the FLOPs"]
    baseline = groups["baseline"]
    expected = {"mlp_activation": "relu_squared", "tie_embeddings": False, "mlp_ratio": 4.0}
    assert baseline["settings"] == expected and baseline["seeds"] == [0, 1, 2]
    assert baseline["metrics"]["val_bpb"]["standard_error"] == pytest.approx(stats.sem(BASELINE))
    assert baseline["metrics"]["seconds"]["mean"] == 8  # without the two compilations


@pytest.mark.parametrize(
    ("changes", "verdict", "notes"),
    [
        ({"hashes": {"data": "c"}}, "not comparable", ["data differs"]),
        ({"hashes": {"validation data": "c"}}, "not comparable", ["validation data differs"]),
        ({"eval_tokens": 64}, "not comparable", ["eval_tokens differs"]),
        ({"finished": False}, "not comparable", ["a run is unfinished"]),
        ({"matrix_lr": 0.1, "data": "a/copy"}, "noise unknown: run more seeds", []),
    ],
)
def test_verdict_explains_what_cannot_be_concluded(
    write_runs, without_charts, changes, verdict, notes
):
    result = compare(write_runs("base", [1.9]) + write_runs("other", [1.0], **changes))
    comparison = list(result["groups"].values())[1]["comparison"]
    assert (comparison["verdict"], comparison["notes"]) == (verdict, notes)


@pytest.mark.parametrize(
    ("hashes", "verdict", "notes"),
    [
        ({"model": "other"}, "noise unknown: run more seeds", ["model differs"]),
        ({"reward code": "other"}, "not comparable", ["reward code differs"]),
    ],
)
def test_runs_of_another_model_or_reward_are_not_seeds_of_one_group(
    write_runs, without_charts, hashes, verdict, notes
):
    common = {"model": "first", "reward code": "first"}
    runs = write_runs("base", [1.9], hashes=common, stage="reinforcement learning")
    runs += write_runs("other", [1.9, 1.0], hashes=common | hashes, stage="reinforcement learning")[
        1:
    ]
    for directory in runs:
        record = {"step": 4, "val_reward": 0.5, "step_seconds": 3.0, "tokens_per_second": 1.0}
        write_jsonl(directory / "metrics.jsonl", [record])
    baseline, group = compare(runs)["groups"].values()
    assert (group["comparison"]["verdict"], group["comparison"]["notes"]) == (verdict, notes)
    assert baseline["metrics"]["seconds"]["mean"] == 3


def test_schedule_that_finish_in_shortened_is_its_own_group(write_runs, without_charts):
    runs = write_runs("base", [1.9, 2.0, 2.1], finish_in="1m")
    write_jsonl(runs[2] / "metrics.jsonl", [{"step": 2, "val_bpb": 3, "tokens_per_second": 1}])
    groups = compare(runs)["groups"]
    assert {name: x["seeds"] for name, x in groups.items()} == {
        "baseline": [0, 1],
        "total steps=2": [2],
    }
    assert groups["total steps=2"]["comparison"]["notes"] == ["finish_in shortened a schedule"]


def test_named_configurations_never_merge_and_unlisted_seeds_are_found(
    write_runs, without_charts, tmp_path
):
    for name in ("weak", "strong"):
        (tmp_path / name).mkdir()
        write_runs(f"{name}/seed", BASELINE)
    manifest = {"format_version": 1, "runs": {"weak/seed_2": {}, "strong/seed_2": {}}}
    (tmp_path / "sweep.json").write_text(json.dumps(manifest))
    seeds = {name: group["seeds"] for name, group in compare(tmp_path)["groups"].items()}
    assert seeds == {"weak": [0, 1, 2], "strong": [0, 1, 2]}


def test_seconds_of_an_older_rl_run_count_generated_tokens(without_charts, tmp_path):
    directory = REFERENCE_DIRECTORY / "release_0.3.0" / "rl"
    records = read_jsonl(directory / "metrics.jsonl")
    seconds = [8 * x["reply_tokens"] / x["tokens_per_second"] for x in records]
    (group,) = compare(directory, tmp_path / "page.html")["groups"].values()
    assert group["metrics"]["seconds"]["mean"] == pytest.approx(
        sorted(seconds)[1] + sum(seconds[1:])
    )


def test_depths_give_a_scaling_law_and_their_own_baselines(write_runs, without_charts):
    runs = []
    for depth, flops in ((2, 1e9), (4, 1e10), (8, 1e11)):
        runs += write_runs(f"d{depth}", [20 * flops**-0.1], flops, depth=depth)
    runs += write_runs("gelu", [1.5], 1e11, depth=8, mlp_activation="gelu")
    result = compare(runs)
    (law,) = result["scaling_laws"]
    assert law["groups"] == ["baseline", "depth=4", "depth=8"]
    assert (law["coefficient"], law["exponent"]) == pytest.approx((20, -0.1))
    assert result["groups"]["depth=8, mlp_activation=gelu"]["comparison"]["baseline"] == "depth=8"


def test_command_prints_tables_and_writes_an_escaped_page(write_runs, tmp_path, capsys):
    runs = write_runs("base", BASELINE) + write_runs("other", BASELINE, backbone="<b>$x_$\x1b")
    main(["compare", *map(str, runs)])
    output, page = capsys.readouterr().out, (tmp_path / "comparison.html").read_text()
    assert "1.8613 ± 0.0090" in output and "within noise" in output and "\x1b" not in output
    assert "<b>" not in page and "&lt;b&gt;" in page
    for axis in ("Steps", "Training FLOPs", "Training seconds"):
        assert f"validation bits per byte against {axis}" in page


def test_invalid_input_is_rejected_and_no_other_file_is_replaced(
    write_runs, without_charts, tmp_path
):
    runs = write_runs("base", [1.9])
    assert compare(runs) == compare(runs[0])
    (tmp_path / "notes.html").write_text("mine")
    with pytest.raises(FileExistsError, match="is not a comparison"):
        compare(runs, out="notes.html")
    assert (tmp_path / "notes.html").read_text() == "mine"
    with pytest.raises(FileNotFoundError, match="is not a run or a sweep"):
        compare([*runs, tmp_path])
    with pytest.raises(ValueError, match="Use one of val_bpb, loss"):
        compare(runs, metric="accuracy")
