import concurrent.futures
import io
import json
import sys

import keras_hub
import numpy as np
import pytest
from helpers import build_inputs, build_tiny_lm, generate_token_ids, to_numpy

import keras_nanochat as kn
from keras_nanochat.cli import chat as command
from keras_nanochat.cli.main import main
from keras_nanochat.generation import chat
from keras_nanochat.generation.detokenizer import detokenize_reply, evaluate_expression
from keras_nanochat.generation.model_runner import get_model_runner


@pytest.fixture(scope="module")
def lm():
    lm = build_tiny_lm(num_layers=1, sequence_length=64)
    lm.is_chat_model = True
    return lm


@pytest.fixture
def mock_sampled_tokens(lm, monkeypatch):
    """Has the model sample the items of a list in turn. An exception among them is raised."""

    def start(*fragments):
        def ids():
            for fragment in fragments:
                if not isinstance(fragment, str):
                    raise fragment
                special = fragment in lm.tokenizer.special_tokens
                yield from [lm.tokenizer.token_to_id(fragment)] if special else fragment.encode()

        tokens = ids()

        def decode_one_token(weights, cache, state, inputs, strategy):
            sampled_id, forced_id = next(tokens), inputs.forced_ids[0, 0]
            output_ids = np.array([[sampled_id if forced_id < 0 else forced_id]])
            return (output_ids, None), cache

        monkeypatch.setattr(get_model_runner(lm), "decode", decode_one_token)

    return start


@pytest.mark.one_backend
def test_calculator_agrees_with_python_on_random_expressions():
    rng = np.random.default_rng(0)

    def generate_expression(depth):
        if not depth or rng.random() < 0.2:
            return rng.choice(["0", "7", "12", "999", "2.5", ".5", "-3"])
        text = f"{generate_expression(depth - 1)} {rng.choice(['+', '-', '*', '/', '//'])} "
        text += generate_expression(depth - 1)
        return f"({text})" if rng.random() < 0.5 else text

    for text in (generate_expression(4) for _ in range(2000)):
        try:
            expected = str(eval(text))
        except ZeroDivisionError:
            expected = None
        assert evaluate_expression(text) == expected, text


@pytest.mark.one_backend
def test_calculator_counts_rejects_and_works_in_threads():
    """Upstream's 670."""
    answers = {"'strawberry'.count('r')": "3", '"a,b".count(",")': "1", "1,000 * 3": "3000"}
    rejected = ["9**9**9", "__import__('os')", "'a' * 9", "", "1 +", "(" * 400, "9" * 10**6, "1e9"]
    rejected += ["...", "1, 2", "1.5,3", "(1)(2)", "()", "-" * 999 + "(", "1 # 2", "1_0"]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(evaluate_expression, answers)) == list(answers.values())
        assert set(pool.map(evaluate_expression, rejected)) == {None}


def test_a_tools_output_is_forced_and_marked(lm, mock_sampled_tokens):
    forced = len(lm.tokenizer.encode("4164")) + 2
    fragments = (
        "<|python_start|>",
        "347*12",
        "<|python_end|>",
        "?" * forced,
        "!",
        "<|assistant_end|>",
    )
    mock_sampled_tokens(*fragments)
    (row,) = kn.Engine(lm).complete([[1]])
    output = lm.tokenizer.decode([token.id for token in row if not token.sampled])
    assert output == "<|output_start|>4164<|output_end|>" and row[-1].stops
    mock_sampled_tokens(*fragments)
    reply = lm.chat("What is 347*12?")
    assert reply == "<<347*12=4164>>!"
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": reply}]
    assert output in lm.tokenizer.decode(lm.tokenizer.render_conversation(turns)[0])


def test_streaming_never_splits_a_character(lm, mock_sampled_tokens):
    mock_sampled_tokens("é日🙂", "<|assistant_end|>")
    assert list(lm.stream("Hi")) == ["é", "日", "🙂"]


def test_chat_is_the_engine_on_the_rendered_conversation(lm):
    turns = [{"role": "user", "content": "Hi <|bos|>"}]
    prompt = lm.tokenizer.render_for_completion(turns)
    (new,) = kn.Engine(lm).generate([prompt], 12, temperature=0.6, top_k=50, seed=3)
    settings = {"max_new_tokens": 12, "seed": 3}
    assert lm.chat(turns, **settings) == "".join(lm.stream("Hi <|bos|>", **settings))
    assert lm.chat(turns, **settings) == detokenize_reply(lm.tokenizer, new)


def test_old_turns_are_dropped_and_a_long_one_is_rejected(lm, capsys):
    turns = [{"role": ("user", "assistant")[i % 2], "content": f"turn {i}"} for i in range(41)]
    prompt, _ = chat.truncate_chat(
        [{"role": "system", "content": "Be"}, *turns], lm.tokenizer, 64, 8
    )
    text = lm.tokenizer.decode(prompt)
    assert len(prompt) <= 56 and "Be\n\nturn 3" in text and "turn 40" in text
    lm.stream(turns)
    assert "oldest turns were dropped" in capsys.readouterr().err
    with pytest.raises(ValueError, match="too long for a context of 64"):
        lm.chat("word " * 100)


def test_generate_follows_keras_hub(lm):
    lm.compile(sampler="greedy")
    text = lm.generate("The cat", max_length=16)
    assert text.startswith("The cat") and lm.generate(["The cat", "A"], max_length=16)[0] == text
    assert "The cat" + lm.generate("The cat", max_length=16, strip_prompt=True) == text
    with pytest.raises(ValueError, match="too long for max_length=2"):
        lm.generate("The cat sat", max_length=2)
    lm.compile(sampler=keras_hub.samplers.TopKSampler(1, temperature=5.0))
    assert lm.generate("The cat", max_length=16) == text


@pytest.mark.parametrize(
    "sampler",
    [
        keras_hub.samplers.BeamSampler(1),
        pytest.param(keras_hub.samplers.ContrastiveSampler(2, 0.0), marks=pytest.mark.verify),
    ],
)
def test_other_samplers_run_over_the_same_cache(lm, sampler):
    """With these settings they are greedy."""
    batch = {
        "token_ids": generate_token_ids(2, 14),
        "padding_mask": np.arange(14) < np.array([[3], [5]]),
    }
    lm.compile(sampler="greedy")
    expected = lm.generate(batch, stop_token_ids=None)["token_ids"]
    lm.compile(sampler=sampler)
    np.testing.assert_array_equal(lm.generate(batch, stop_token_ids=None)["token_ids"], expected)


def test_score_matches_the_forward_pass(lm):
    ids, seen = generate_token_ids(2, 9), []
    logits = to_numpy(lm(build_inputs(ids)))
    scored = lm.score(ids, layer_intercept_fn=lambda x, index: seen.append(index) or x)
    np.testing.assert_allclose(to_numpy(scored), logits, atol=1e-5)
    expected = (
        np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, ids[..., None], 2)[..., 0]
    )
    losses = lm.score(ids, scoring_mode="loss", target_ids=ids)
    np.testing.assert_allclose(to_numpy(losses), expected, atol=1e-5)
    assert seen == [-1, 0]


def test_the_command_keeps_history_and_continues_after_ctrl_c(
    lm, mock_sampled_tokens, monkeypatch, capsys
):
    seen, stream = [], lm.stream
    monkeypatch.setattr(lm, "stream", lambda turns: seen.append(turns) or stream(turns))
    typed = io.StringIO("a\n\n" + "long " * 99 + "\nb\nCLEAR\nc\nquit\nd\n")
    typed.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", typed)
    mock_sampled_tokens(
        "\x1b[2J", "<|assistant_end|>", "two", "<|bos|>", "thr", KeyboardInterrupt()
    )
    command.run_chat_loop(lm)
    out, err = capsys.readouterr()
    assert out.split() == [">", "\\x1b[2J", ">", ">", ">", "two", ">", ">", "thr", ">"]
    assert [[turn["content"] for turn in turns] for turns in seen[2:]] == [
        ["a", "\x1b[2J", "b"],
        ["c"],
    ]
    assert "too long" in err


def test_the_command_continues_text_with_a_base_model(tmp_path, capsys, monkeypatch):
    lm = build_tiny_lm(num_layers=1, sequence_length=64)
    lm.save_to_preset(tmp_path)
    expected = "".join(chat.stream_continuation(lm, "The cat", temperature=0, max_new_tokens=5))
    arguments = ["chat", str(tmp_path), "-t", "0", "--max-new-tokens=5", "--json"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("The cat\n"))
    main(arguments)
    out, err = capsys.readouterr()
    assert json.loads(out)["reply"] == expected and "base model" in err
