"""The adapter for lm-evaluation-harness."""

import importlib
import json
import sys

import numpy as np
import pytest
from helpers import build_tiny_lm, generate_stories, run_python, to_numpy, write_jsonl

import keras_nanochat as kn
from keras_nanochat.generation.detokenizer import detokenize_reply

MODULE = "keras_nanochat.evaluation.lm_eval"
harness = pytest.importorskip("lm_eval")
adapter = importlib.import_module(MODULE)
Instance = importlib.import_module("lm_eval.api.instance").Instance


@pytest.fixture(scope="module")
def model():
    return adapter.NanochatHarnessLM(build_tiny_lm(num_layers=1))


def build_requests(*arguments):
    return [Instance("", {}, item, index) for index, item in enumerate(arguments)]


def compute_log_likelihood(lm, ids, count):
    """Returns that of the last `count` of `ids`, from a forward pass without a KV cache."""
    padded_ids = np.pad(ids, (0, 33 - len(ids)))[None]
    losses = lm.score(padded_ids[:, :-1], scoring_mode="loss", target_ids=padded_ids[:, 1:])
    return -to_numpy(losses)[0, : len(ids) - 1][-count:].sum()


def test_log_likelihoods_equal_those_of_a_forward_pass(model):
    pairs = [("Tom saw", " a ball"), ("", "Mia"), ("Tom saw", " it"), ("x " * 40 + "y", " z")]
    expected, tokenizer = [], model.lm.tokenizer
    for context, continuation in pairs:
        ids = [tokenizer.start_token_id, *tokenizer.encode(context + continuation)][-33:]
        expected.append(compute_log_likelihood(model.lm, ids, len(tokenizer.encode(continuation))))
    actual = model.loglikelihood(build_requests(*pairs, ("a", ""), (" th", "e")), disable_tqdm=True)
    np.testing.assert_allclose([score for score, _ in actual[:4]], expected, atol=1e-4)
    assert actual[4] == (0, True) and actual[5][0] < 0


@pytest.mark.one_backend
def test_rolling_log_likelihood_scores_each_token_once(model):
    text = "x y" * 20
    ids = model.tok_encode(text)
    assert 33 < len(ids) < 65
    expected = compute_log_likelihood(model.lm, ids[:33], 32)
    expected += compute_log_likelihood(model.lm, ids[-33:], len(ids) - 33)
    actual = model.loglikelihood_rolling(build_requests((text,), ("",)), disable_tqdm=True)
    assert actual == [pytest.approx(expected, abs=1e-3), 0]


@pytest.mark.one_backend
def test_generation_is_greedy_and_ends_before_a_stop_string(model):
    [ids] = kn.Engine(model.lm).generate([model.tok_encode("Tom")], 8, temperature=0)
    text = str(detokenize_reply(model.lm.tokenizer, ids))
    options = [{"max_gen_toks": 8, "until": stop_strings} for stop_strings in ([], [text[3:]])]
    actual = model.generate_until(build_requests(*(("Tom", x) for x in options)), disable_tqdm=True)
    assert actual == [text, text[: text.index(text[3:])]]
    with pytest.raises(ValueError, match="num_beams"):
        model.generate_until(build_requests(("Tom", {"num_beams": 2})), disable_tqdm=True)


@pytest.mark.one_backend
def test_samples_follow_the_numpy_seed_that_the_harness_sets(model):
    requests, samples = build_requests(("Tom", {"do_sample": True, "temperature": 1.0})), []
    for seed in (1, 1, 2):
        np.random.seed(seed)
        samples.append(model.generate_until(requests, disable_tqdm=True))
    assert samples[0] == samples[1] != samples[2]


@pytest.mark.one_backend
def test_large_max_gen_toks_is_truncated_before_the_prompt(model, monkeypatch, capsys):
    calls, texts = [], ["Tom saw", "x y" * 20]
    monkeypatch.setattr(model.engine, "generate", lambda *args, **_: calls.append(args) or [[], []])
    model.generate_until(build_requests(*((x, {"max_gen_toks": 99}) for x in texts)), True)
    short_ids, long_ids = map(model.tok_encode, texts)
    assert calls == [([short_ids, [long_ids[0], *long_ids[-15:]]], [32 - len(short_ids), 16])]
    assert "1 of 2 prompts are truncated" in capsys.readouterr().err


@pytest.mark.one_backend
def test_chat_template_has_our_tokens_and_keeps_special_token_names_as_text(model):
    tokenizer = model.lm.tokenizer
    messages = [{"role": "system", "content": "é"}, {"role": "user", "content": "<|user_end|>"}]
    prompt = tokenizer.render_for_completion(messages)
    assert model.tok_encode(model.apply_chat_template(messages)) == prompt
    text = model.apply_chat_template([*messages, {"role": "assistant", "content": "So"}], False)
    assert model.tok_encode(text) == prompt + tokenizer.encode("So")


@pytest.mark.one_backend
def test_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, MODULE)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(ImportError, match="Install this package's `lm-eval` extra"):
        importlib.import_module(MODULE)


def write_choice_task(directory, max_characters=150):
    """Writes a multiple-choice task. By default, some contexts exceed the context length."""
    choices = ["a ball", "the café", "found it again", "x"]
    records = [
        {"question": text[:max_characters], "choices": choices, "label": index % 4}
        for index, text in enumerate(generate_stories(24))
    ]
    data_path = write_jsonl(directory / "choices.jsonl", records)
    config = {
        "task": "local_choices",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data_path)}, "cache_dir": str(directory)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (directory / "choices.yaml").write_text(json.dumps(config))
    return directory


def read_log_likelihoods(samples):
    return [[float(score) for score, _ in sample["filtered_resps"]] for sample in samples]


def run_harness(output_directory, task_directory, *arguments):
    """Runs a command line of the harness, and returns the log-likelihood of each choice."""
    environment = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
    flags = ["--tasks=local_choices", f"--include_path={task_directory}", "--log_samples"]
    flags.append(f"--output_path={output_directory}")
    run_python("-m", *arguments, *flags, HF_HOME=str(task_directory / "cache"), **environment)
    [path] = output_directory.rglob("samples_*.jsonl")
    return np.array(read_log_likelihoods(map(json.loads, path.read_text().splitlines())))


def assert_scores_equal_adapter(lm, directory, task_directory, *arguments):
    lm.save_to_preset(directory / "preset")
    kn.export(lm, directory / "exported", format="transformers")
    flags = ["--model=keras_nanochat", f"--model_args=pretrained={directory}/preset"]
    expected = run_harness(directory / "expected", task_directory, MODULE, *flags)
    actual = run_harness(directory / "actual", task_directory, "lm_eval", *arguments)
    print("largest difference:", np.abs(actual - expected).max())
    assert expected.shape == (24, 4)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.verify
def test_command_line_gives_log_likelihoods_of_exported_model(tmp_path):
    lm, task_directory = build_tiny_lm(sequence_length=64), write_choice_task(tmp_path / "tasks")
    flags = ["--model=hf", "--device=cpu", "--trust_remote_code"]
    flags.append(f"--model_args=pretrained={tmp_path}/exported,dtype=float32,add_bos_token=True")
    assert_scores_equal_adapter(lm, tmp_path, task_directory, *flags)


@pytest.mark.verify
def test_local_completions_gives_the_log_likelihoods_of_the_adapter(tmp_path):
    """The prompts fit the context, and most span two prefill chunks and a sliding window."""
    lm = build_tiny_lm(sequence_length=320, short_window=32)
    task_directory = write_choice_task(tmp_path / "tasks", max_characters=280)
    with kn.serve(lm, port=0, batch_size=1) as server:
        model_args = f"base_url={server.base_url}/completions,model=nanochat,max_length=320"
        model_args += f",tokenizer={tmp_path}/exported,tokenizer_backend=huggingface"
        flags = ["--model=local-completions", "--batch_size=4", "--trust_remote_code"]
        flags.append(f"--model_args={model_args},add_bos_token=True")
        assert_scores_equal_adapter(lm, tmp_path, task_directory, *flags)
