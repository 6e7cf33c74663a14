"""Data that cannot be graded is rejected, and a score replaces only one of the same conditions."""

import json
import shutil
from contextlib import nullcontext
from unittest import mock

import pytest
from helpers import REFERENCE_DIRECTORY, build_tiny_lm, generate_stories, write_bundle, write_jsonl

import keras_nanochat as kn
from keras_nanochat.commands import evaluate as evaluate_command
from keras_nanochat.commands.evaluate import DEFAULT_DATA, store_scores
from keras_nanochat.config.commands.inference import EvalSettings
from keras_nanochat.data.tasks.tasks import load_task
from keras_nanochat.evaluation.chat_tasks import ChatTasks, grade_gsm8k
from keras_nanochat.run_store import model_loading, report

pytestmark = pytest.mark.one_backend
RELEASE_DIRECTORY = REFERENCE_DIRECTORY / "release_0.2.0"


def load_problem(directory, task, **record):
    return load_task(task, "test", write_jsonl(directory / "test.jsonl", [record]))[0][0]


@pytest.fixture(scope="module")
def lm():
    return build_tiny_lm(num_layers=1)


@pytest.mark.parametrize("answer", [1200, 1200.0, "1,200", " 1200\n", "So\r\n#### 1200.00\r\n"])
def test_gsm8k_answer_matches_a_correct_reply(tmp_path, answer):
    problem = load_problem(tmp_path, "gsm8k", Question="?", Answer=answer)
    assert grade_gsm8k(problem, "#### 1200") and not grade_gsm8k(problem, "#### 120")


@pytest.mark.parametrize("answer", ["It is 7.", "####7", "#### $7", "#### 1/2", "#### 7.", "1,5"])
def test_gsm8k_answer_that_cannot_be_graded_is_rejected(tmp_path, answer):
    with pytest.raises(ValueError, match=r"test.jsonl, line 1: .* end in '#### ' and a number"):
        load_problem(tmp_path, "gsm8k", question="?", answer=answer)


def test_mmlu_answer_is_an_index_or_a_letter(tmp_path):
    fields = {"question": "?", "choices": list("abcd")}
    problems = [load_problem(tmp_path, "mmlu", **fields, answer=answer) for answer in (2, "C")]
    assert [problem["messages"][1]["content"] for problem in problems] == ["C", "C"]
    for answer in (-1, 4, "", None):
        with pytest.raises(ValueError, match="is not one of"):
            load_problem(tmp_path, "mmlu", **fields, answer=answer)


def test_baseline_follows_choice_count_and_one_file_is_one_task(lm, tmp_path):
    record = {"question": "?", "choices": {"text": ["a", "b"], "label": ["A", "B"]}}
    path = write_jsonl(tmp_path / "test.jsonl", [record | {"answerKey": "A"}])
    assert kn.evaluate(lm, "arc_easy", data=path)["arc_easy"]["baseline"] == 0.5
    with pytest.raises(ValueError, match="the same file"):
        ChatTasks({"arc_easy": -1, "arc_challenge": -1}, tmp_path, False)


@pytest.mark.parametrize("gold", ["1", 2, -1])
def test_core_gold_that_selects_no_choice_is_rejected(lm, tmp_path, gold):
    example = {"query": "a", "choices": ["b", "c"], "gold": gold}
    write_jsonl(write_bundle(tmp_path) / "eval_data" / "multiple_choice.jsonl", [example])
    with pytest.raises(ValueError, match="must be an integer from 0 to 1"):
        kn.evaluate(lm, "core", data=tmp_path)


def test_loading_flags_are_rejected_for_a_loaded_model(lm):
    with pytest.raises(ValueError, match="already loaded"):
        kn.evaluate(lm, "bpb", data="corpus.txt", dtype="int8")


def test_bits_per_byte_is_partial_only_if_text_is_left(lm):
    pandas = pytest.importorskip("pandas")
    texts = generate_stories(8)
    flags = {"data": pandas.DataFrame({"body": texts, "title": "x"}), "text_column": "body"}

    def evaluate_bpb(**limits):
        return kn.evaluate(lm, "bpb", split="all", **flags, **limits)["bpb"]

    complete = evaluate_bpb()
    assert not complete["partial"]
    assert complete["examples"] == sum(len(lm.tokenizer.encode(text)) for text in texts)
    sequence_count = -(-(complete["examples"] + len(texts) - 1) // 32)
    assert evaluate_bpb(max_per_task=sequence_count) == complete
    partial = evaluate_bpb(max_per_task=sequence_count - 1)
    assert partial["partial"] and partial["examples"] < complete["examples"]


def test_scores_of_other_conditions_get_their_own_names(tmp_path):
    def build_result(score, examples, partial=False):
        return {"score": score, "standard_error": None, "examples": examples, "partial": partial}

    def store_score(task, result, data_hash=DEFAULT_DATA, **flags):
        settings = EvalSettings(model=str(tmp_path), tasks=task, **flags)
        store_scores({task: result | {"data_hash": data_hash}}, settings, tmp_path / "model")

    write_jsonl(tmp_path / "metrics.jsonl", [{"step": 1, "scores": {"core": build_result(0, 99)}}])
    report.write_run_settings(tmp_path, "pretraining", {"data": "corpus"}, {"keras-nanochat": "1"})
    store_score("core", build_result(1, 9, partial=True))
    store_score("bpb", build_result(2, 32, partial=True))
    store_score("bpb", build_result(3, 500), data="./corpus")
    store_score("bpb", build_result(8, 500), data="texts/other")
    store_score("bpb", build_result(4, 32, partial=True), split="train")
    store_score("bpb", build_result(5, 32, partial=True))
    store_score("bpb", build_result(6, 800))
    store_score("gsm8k", build_result(7, 8), num_samples=4, temperature=1.0)
    store_score("bpb", build_result(9, 500), "edited", data="more/other")
    store_score("mmlu", build_result(10, 8), "first", data="benchmark")
    store_score("mmlu", build_result(11, 8), "second", data="custom")
    store_score("mmlu", build_result(12, 8), "first", data="copy")
    store_score("mmlu", build_result(13, 8))
    stored_scores = json.loads((tmp_path / "scores.json").read_text())
    assert {name: result["score"] for name, result in stored_scores.items()} == {
        "core (n=9)": 1,
        "bpb": 3,
        "bpb (data=other)": 8,
        "bpb (split=train)": 4,
        "bpb (n=32)": 5,
        "bpb (n=800)": 6,
        "gsm8k (num_samples=4, temperature=1.0)": 7,
        "bpb (data=other, data_hash=edited)": 9,
        "mmlu": 12,
        "mmlu (data=custom)": 11,
        "mmlu (data=default)": 13,
    }


@pytest.mark.parametrize("is_speedrun", [False, True])
def test_score_of_unfinished_run_names_its_step(tmp_path, is_speedrun):
    directory = shutil.copytree(RELEASE_DIRECTORY / "pretrain_crop", tmp_path / "base")
    (tmp_path / "speedrun.json").write_text("{}")
    data = RELEASE_DIRECTORY / "corpus.jsonl"
    results = kn.evaluate(
        tmp_path if is_speedrun else directory, "bpb", data=data, split="train", max_per_task=1
    )
    assert results["bpb"]["partial"]
    stored_scores = json.loads((directory / "scores.json").read_text())
    expected = results["bpb"] | {"data_hash": mock.ANY}
    assert stored_scores == {"bpb (split=train, step=3, data=corpus.jsonl)": expected}


def test_task_on_edited_data_keeps_the_stored_score(lm, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda directory: None)
    monkeypatch.setattr(model_loading, "load_for_inference", lambda *arguments: lm)
    # `lm` was created without a mesh.
    monkeypatch.setattr(evaluate_command, "use_mesh", lambda *args, **kwargs: nullcontext())
    directory = shutil.copytree(RELEASE_DIRECTORY / "pretrain_crop", tmp_path / "run")
    record = {"question": "?", "choices": {"text": ["a", "b"], "label": ["A", "B"]}}
    for answer in "ABA":
        path = write_jsonl(tmp_path / "test.jsonl", [record | {"answerKey": answer}])
        kn.evaluate(directory, "arc_easy", data=path)
    stored_scores = report.read_scores(directory)
    assert list(stored_scores) == ["arc_easy (step=3)", "arc_easy (step=3, data=test.jsonl)"]
    assert {result["score"] for result in stored_scores.values()} == {0, 1}


def test_speedrun_report_leads_with_samples_and_explains_scores(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_render_charts", lambda records: {"loss": ""})
    stored = REFERENCE_DIRECTORY / "release_0.3.0" / "speedrun" / "speedrun.json"
    speedrun = json.loads(stored.read_text()) | {"replies": {"Hello!": "Hi <b>"}}
    stages = {tmp_path / "base": ("pretraining", 1.479), tmp_path: ("fine-tuning", 2.621)}
    for directory, (stage, value) in stages.items():
        write_jsonl(directory / "metrics.jsonl", [{"step": 1, "val_bpb": value}])
        report.write_run_settings(directory, stage, {"run": "dummy", "seed": 7}, {})
    for samples in ({}, {"base_samples": {"Once": " upon a time"}}):
        (tmp_path / "speedrun.json").write_text(json.dumps(speedrun | samples))
        report.write_report(tmp_path)
    body = (tmp_path / "report.html").read_text().partition("<body>")[2]
    texts = ("Hi &lt;b&gt;", " upon a time", "1.479", "2.621", "cannot be compared", "<dt>seed<")
    assert sorted(texts, key=body.index) == list(texts)
    assert not any(text in body for text in ("{", "dummy", "<dt>conversations<"))
