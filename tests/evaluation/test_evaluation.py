import http.server
import json
import shutil
import threading

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    SHARED_DATA_DIRECTORY,
    UPSTREAM_CHECKPOINT,
    build_inputs,
    build_tiny_lm,
    generate_token_ids,
    jax_only,
    needs_shared,
    read_jsonl,
    run_cli,
    run_script,
    to_numpy,
    write_bundle,
    write_tasks,
)

import keras_nanochat as kn
from keras_nanochat.cli.main import main
from keras_nanochat.data.tasks.tasks import load_task
from keras_nanochat.evaluation import chat_tasks, core, likelihood
from keras_nanochat.evaluation.likelihood import ScoringRequest
from keras_nanochat.trainer.rollouts import grade_completions


@pytest.fixture(scope="module")
def lm():
    return build_tiny_lm(num_layers=1, sequence_length=64)


def assert_matches_full_logits(lm, examples, results):
    for request, result in zip(sum(examples, []), sum(results, []), strict=True):  # noqa: RUF017
        ids = np.pad(request.ids, (0, 500 - len(request.ids)))
        logits = to_numpy(lm(build_inputs([ids])))[0, request.start - 1 : len(request.ids) - 1]
        targets = request.ids[request.start :]
        losses = np.log(np.exp(logits).sum(1)) - logits[range(len(targets)), targets]
        assert result.loss == pytest.approx(losses.mean(), abs=1e-4)
        assert result.greedy == (logits.argmax(1).tolist() == targets)


def build_shared_prefix_requests(prefix_length, *lengths):
    prefix = generate_token_ids(1, prefix_length)[0].tolist()
    return [
        ScoringRequest(prefix + generate_token_ids(1, n, n)[0].tolist(), prefix_length)
        for n in lengths
    ]


def test_shared_prefix_scores_match_full_logits(lm):
    """Covers prompts longer than the context length, and options longer than a prefill chunk."""
    examples = [
        build_shared_prefix_requests(300, 1, 40, 112),
        build_shared_prefix_requests(1, 3, 2),
        build_shared_prefix_requests(270, 150, 5),
    ]
    (greedy,) = kn.Engine(lm).generate([[5, 6]], 3, temperature=0, stop_token_ids=None)
    examples.append([ScoringRequest([5, 6, *greedy], 2)])
    results = likelihood.score_continuations(lm, examples)
    assert_matches_full_logits(lm, examples, results)
    assert results[-1][0].greedy


@jax_only
@pytest.mark.verify
def test_likelihoods_on_a_mesh():
    kn.distribute(model_parallel=2)
    lm = build_tiny_lm(num_layers=1)
    examples = [build_shared_prefix_requests(100, 1, 20), build_shared_prefix_requests(3, 2, 5)]
    results = likelihood.score_continuations(lm, examples)

    keras.distribution.set_distribution(None)
    assert_matches_full_logits(build_tiny_lm(num_layers=1), examples, results)


@needs_shared
@pytest.mark.verify
@pytest.mark.xla_optimized
def test_core_matches_upstream_and_scores_tasks_that_crash_upstream():
    lm = kn.from_preset(UPSTREAM_CHECKPOINT)
    expected = {
        task["task"]: task["examples"] for task in read_jsonl(UPSTREAM_CHECKPOINT / "core.jsonl")
    }
    tasks = core.read_bundle(SHARED_DATA_DIRECTORY / "core")
    assert len(tasks) == len(expected) + 2
    for task in tasks:
        actual = list(core.score_task_examples(lm, task, 16))
        assert len(actual) == 16
        for (requests, results, is_correct), reference in zip(actual, expected.get(task.label, [])):  # noqa: B905
            assert [len(request.ids) for request in requests] == reference["tokens"], task.label
            assert [v.loss for v in results] == pytest.approx(reference["mean_losses"], abs=1e-3)
            assert is_correct == reference["correct"], task.label


@pytest.fixture(scope="module")
def gpt2_copa_correct_count(tmp_path_factory):
    """The number of correct answers, out of 100."""
    directory = tmp_path_factory.mktemp("core") / "bundle"
    shutil.copytree(
        SHARED_DATA_DIRECTORY / "core" / "eval_bundle", directory, copy_function=shutil.copy
    )
    entry = {"label": "copa", "dataset_uri": "commonsense_reasoning/copa.jsonl", "num_fewshot": [0]}
    config = {"icl_tasks": [entry | {"icl_task_type": "multiple_choice"}]}
    (directory / "copa.yaml").write_text(json.dumps(config))
    arguments = "--tasks=core", f"--data={directory}/copa.yaml", "--json"
    result = run_cli("eval", "hf://openai-community/gpt2", *arguments, HF_HUB_OFFLINE="0")
    return round(100 * json.loads(result.stdout)["core/copa"]["score"])


@needs_shared
@pytest.mark.verify
@pytest.mark.xla_optimized
def test_gpt2_copa_accuracy_matches_upstream_code(gpt2_copa_correct_count):
    """The expected value is from `core_eval.evaluate_task` on a float32 torch GPT-2."""
    assert gpt2_copa_correct_count == 63


@needs_shared
@pytest.mark.verify
@pytest.mark.xfail(strict=True, reason="upstream's code does not reproduce the bundle's value")
@pytest.mark.xla_optimized
def test_gpt2_copa_accuracy_matches_published_value(gpt2_copa_correct_count):
    assert abs(gpt2_copa_correct_count - 60) <= 1


def test_core_with_fewer_examples_than_shots_is_scored_and_labelled_partial(lm, tmp_path):
    results = kn.evaluate(lm, "core", data=write_bundle(tmp_path), max_per_task=2)
    mean = results.pop("core")
    assert [result["examples"] for result in results.values()] == [2, 2, 2]
    centered = [(r["score"] - 0.25) / 0.75 for r in results.values()]
    assert mean["score"] == pytest.approx(np.mean(centered)) and mean["examples"] == 6
    assert mean["partial"] and mean["tasks"] == "3 of 22"


@pytest.mark.one_backend
def test_bundle_is_downloaded_once(tmp_path, monkeypatch):
    shutil.make_archive(tmp_path / "b", "zip", write_bundle(tmp_path / "b" / "eval_bundle").parent)

    def create_handler(*arguments):
        return http.server.SimpleHTTPRequestHandler(*arguments, directory=tmp_path)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with http.server.HTTPServer(("127.0.0.1", 0), create_handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(core, "BUNDLE_URL", f"http://127.0.0.1:{server.server_port}/none.zip")
        with pytest.raises(OSError, match="Could not fetch"):
            core.read_bundle()
        monkeypatch.setattr(core, "BUNDLE_URL", f"http://127.0.0.1:{server.server_port}/b.zip")
        tasks = core.read_bundle()
        server.shutdown()
    assert len(tasks) == 3 and core.read_bundle() == tasks


@pytest.mark.one_backend
@pytest.mark.verify
def test_tasks_are_downloaded_from_hub(hub, tmp_path):
    records = read_jsonl(write_tasks(tmp_path) / "gsm8k" / "test.jsonl")
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "shard")
    names = [
        f"{directory}-00000-of-00001.parquet" for directory in ("main/test", "main/train", "x/test")
    ]
    hub.repositories["datasets/openai/gsm8k"] = dict.fromkeys(
        names, (tmp_path / "shard").read_bytes()
    )
    script = "from keras_nanochat.data.tasks.tasks import *; print(load_task('gsm8k', 'test'))"
    assert run_script(script, **hub.environment).stdout.strip() == str(
        load_task("gsm8k", "test", tmp_path)
    )
    assert [name for name in hub.fetched if name] == names[:1]


def test_multiple_choice_selects_argmax_letter(lm, tmp_path):
    problems, _ = load_task("mmlu", "test", write_tasks(tmp_path))
    letters, outcomes = [lm.tokenizer.token_to_id(letter) for letter in "ABCD"], []
    for problem in problems:
        logits = to_numpy(lm(build_inputs([lm.tokenizer.render_for_completion(problem)])))[0, -1]
        outcomes.append("ABCD"[logits[letters].argmax()] == problem["messages"][1]["content"])
    results = kn.evaluate(lm, "chatcore", data=tmp_path, max_new_tokens=2)
    fraction = np.mean(outcomes)
    assert 0 < fraction < 1 and results["mmlu"]["score"] == fraction
    assert results["mmlu"]["standard_error"] == pytest.approx(
        (fraction * (1 - fraction) / 8) ** 0.5
    )
    assert results["chatcore"]["partial"] and "humaneval" not in results


@pytest.mark.one_backend
def test_gsm8k_compares_the_marked_numbers():
    replies = ("So #### 1,200", "#### 1200", "1200", "#### 120")
    grades = [chat_tasks.grade_gsm8k({"answer": "x\n#### 1,200"}, reply) for reply in replies]
    assert grades == [True, True, False, False]


@pytest.mark.one_backend
def test_programs_run_isolated_and_within_limits(monkeypatch, tmp_path):
    monkeypatch.setenv("SECRET", "1")
    monkeypatch.chdir(tmp_path)
    isolation_check = (
        "import os; assert not os.environ and not os.listdir(); open('a', 'w').write('a')"
    )
    assert chat_tasks.run_program(isolation_check) and not list(tmp_path.iterdir())
    for program in ("assert 0", "raise SystemExit", "import os; os._exit(0)", "x = b'a' * 2**29"):
        assert not chat_tasks.run_program(program), program


@pytest.mark.one_backend
@pytest.mark.verify
@needs_shared
def test_canonical_solutions_pass_and_infinite_programs_fail():
    problems, _ = load_task("humaneval", "test", SHARED_DATA_DIRECTORY / "tasks")
    solutions = [problem["messages"][1]["content"] for problem in problems]
    assert grade_completions(chat_tasks.grade_humaneval, problems, solutions, 2).sum() == 164
    assert chat_tasks.grade_humaneval(problems[0], f"Here:\n```python\n{solutions[0]}\n```\nDone.")
    for infinite_program in ("while True: pass", "import time; time.sleep(1e6)"):
        assert not chat_tasks.grade_humaneval(problems[0], infinite_program)


@needs_shared
@pytest.mark.verify
@pytest.mark.xla_optimized
def test_every_chat_task_runs_on_real_data(capsys):
    flags = "--max-per-task=8", "-m", "16", "--allow-code-execution", "--json"
    main(
        [
            "eval",
            str(UPSTREAM_CHECKPOINT),
            "--tasks=chatcore",
            f"--data={SHARED_DATA_DIRECTORY / 'tasks'}",
            *flags,
        ]
    )
    results = json.loads(capsys.readouterr().out)
    assert [results[name]["examples"] for name in chat_tasks.CHAT_TASKS] == [8] * 5
    assert results["chatcore"]["tasks"] == "5 of 5"


def test_bits_per_byte_has_standard_error(lm, corpus):
    result = kn.evaluate(lm, "bpb", data=corpus, max_per_task=32)["bpb"]
    validation_data = kn.data.validation(corpus, lm, max_tokens=32 * 64, batch_size=8)
    assert result["score"] == pytest.approx(kn.bits_per_byte(lm, validation_data))
    assert 0 < result["standard_error"] < 0.1 * result["score"]


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ("hellaswag", "must be some of"),
        ("HumanEval", "--allow-code-execution"),
        ("core", "no core.yaml"),
        ("ARC-Easy", "no test split of arc_easy"),
    ],
)
def test_evaluate_rejects_invalid_arguments(tmp_path, tasks, message):
    with pytest.raises((ValueError, OSError), match=message):
        kn.evaluate("never loaded", tasks, data=tmp_path)
