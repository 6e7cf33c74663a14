import json
import operator
import re

import numpy as np
import pytest
from helpers import BACKEND, run_cli

import keras_nanochat as kn
from keras_nanochat.cli.main import main
from keras_nanochat.data.tasks import toy
from keras_nanochat.evaluation.chat_tasks import generate_replies
from keras_nanochat.formats.keras_preset import BUILT_IN_DIRECTORY

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def measure_arithmetic_accuracy(lm):
    """Operands up to 999, in questions that are excluded from training."""
    rng = np.random.default_rng(7)
    candidates = zip(*rng.integers(0, 1000, (2, 2000)).tolist(), "+-*" * 999, strict=False)
    expressions = [
        (a, symbol, b) for a, b, symbol in candidates if toy.is_validation_key(a, symbol, b)
    ][:150]
    problems = [[{"role": "user", "content": f"What is {a} {s} {b}?"}] for a, s, b in expressions]
    replies = generate_replies(lm, problems, max_new_tokens=32, temperature=0)
    return np.mean(
        [
            reply.parts[0] == {"type": "python", "text": f"{a}{s}{b}"}
            and reply.endswith(f" {OPERATIONS[s](a, b)}.")
            for reply, (a, s, b) in zip(replies, expressions, strict=True)
        ]
    )


def test_the_shipped_preset_calls_the_calculator():
    lm, directory = kn.from_preset(), BUILT_IN_DIRECTORY / "nanochat_demo"
    assert measure_arithmetic_accuracy(lm) >= 0.9
    assert sum(path.stat().st_size for path in directory.rglob("*")) <= 5_000_000
    assert kn.NanochatCausalLM.presets["nanochat_demo"]["metadata"]["params"] == lm.count_params()


@pytest.mark.one_backend
def test_chat_loads_the_demo_preset_by_default(capsys):
    main(["chat", "-p", "What is 347 * 12?"])
    assert capsys.readouterr().out == "<<347*12=4164>> That is 4164.\n"


@pytest.mark.one_backend
def test_validation_questions_are_never_trained_on():
    def collect_calls(is_validation):
        questions = toy.QuestionGenerator(
            [f"{a}{b}c" for a in "abcdefghij" for b in "klmnop"], is_validation
        )
        replies = (
            generate()[1]
            for generate in (questions.generate_arithmetic, questions.generate_counting) * 3000
        )
        return {re.match("<<(.*)=", reply)[1] for reply in replies}

    assert len(collect_calls(True)) > 500 and not collect_calls(True) & collect_calls(False)


def check_demo_run(result, run_directory):
    """Checks the `demo` command's JSON `result` and the files that it wrote."""
    print(result)
    assert result["arithmetic"]["score"] >= 0.9 and "toy" in result["replies"]["Who are you?"]
    assert measure_arithmetic_accuracy(kn.from_preset(run_directory / "model")) >= 0.9
    assert "<td>arithmetic</td>" in (run_directory / "report.html").read_text()


@pytest.mark.verify
@pytest.mark.skipif(BACKEND == "jax", reason="test_install.py runs the demo on JAX, from the wheel")
def test_the_demo_trains_a_model_that_chats(tmp_path):
    check_demo_run(json.loads(run_cli("demo", "--out", tmp_path, "--json").stdout), tmp_path)
