"""The `demo` command: the complete training pipeline on a toy model, offline."""

import json
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from keras_nanochat.causal_lm import NanochatCausalLM, from_preset
from keras_nanochat.commands.pretrain import pretrain
from keras_nanochat.commands.sft import sft
from keras_nanochat.data.tasks import toy
from keras_nanochat.evaluation.chat_tasks import generate_replies
from keras_nanochat.evaluation.results import EvaluationResult, compute_accuracy
from keras_nanochat.run_store import report
from keras_nanochat.utils.logging import logger

# 1.1M parameters, so that the preset stays under 5 MB.
PRETRAINING_FLAGS: dict[str, Any] = {
    "depth": 3,
    "aspect_ratio": 42,
    "head_dim": 32,
    "max_seq_len": 128,
    "vocab_size": 1024,
    "total_batch_size": 2048,
    "num_iterations": 300,
    "eval_every": 100,
    "eval_tokens": 16_384,
    "sample_every": -1,
}
FINETUNING_FLAGS = {
    "num_iterations": 900,
    "init_lr_frac": 2.0,
    "eval_every": 150,
    "eval_tokens": 16_384,
    "sample_every": 900,
}
CONVERSATION_COUNT = 40_000
TEST_QUESTION_COUNT = 200


def demo(out: str | os.PathLike = "runs/demo") -> dict[str, Any]:
    """Trains a tokenizer and a 1.1M-parameter chat model, and scores it on validation questions.

    This takes several minutes on a CPU. A second call resumes or reuses the run in `out`.

    Args:
        out: The run directory. The preset is saved in `out/model`.

    Returns:
        A dictionary with the paths `model` and `report`, `pretraining_val_bpb`, the scores
        `arithmetic` and `counting`, and `seconds`.

    Example:
    ```python
    # `kn.demo("runs/demo")` trains the same model as the preset "nanochat_demo".
    lm = kn.from_preset("nanochat_demo")
    print(lm.chat("What is 347 * 12?", temperature=0))
    ```
    """
    start_time, directory = time.perf_counter(), Path(out).expanduser()
    texts = toy.load_python_docs()
    corpus, chats = directory / "data" / "prose.jsonl", directory / "data" / "chats.jsonl"
    _write_jsonl_once(corpus, lambda: ({"text": text} for text in texts))
    logger.info("1 of 3: pretraining on the documentation that comes with Python.")
    # torch.compile would take longer than these runs.
    pretrain_summary = pretrain(corpus, directory / "base", **PRETRAINING_FLAGS, eager=True)
    logger.info("2 of 3: fine-tuning on generated conversations.")
    questions = toy.QuestionGenerator(texts, is_validation=False)
    _write_jsonl_once(chats, lambda: questions.generate_conversations(CONVERSATION_COUNT))
    sft_summary = sft(directory / "base", directory, chats, **FINETUNING_FLAGS, eager=True)
    logger.info("3 of 3: evaluating on validation questions.")
    lm, questions = from_preset(directory), toy.QuestionGenerator(texts, is_validation=True)
    skills = {"arithmetic": questions.generate_arithmetic, "counting": questions.generate_counting}
    scores = {name: score_replies(lm, pairs, TEST_QUESTION_COUNT) for name, pairs in skills.items()}
    report.add_scores(directory, scores)
    return {
        "model": sft_summary["model"],
        "report": sft_summary["report"],
        "pretraining_val_bpb": pretrain_summary["val_bpb"],
        **scores,
        "seconds": round(time.perf_counter() - start_time, 1),
    }


def score_replies(
    lm: NanochatCausalLM, generate_pair: Callable[[], tuple[str, str]], question_count: int
) -> EvaluationResult:
    """Returns the exact-match accuracy of greedy replies, including their calculator calls."""
    pairs = [generate_pair() for _ in range(question_count)]
    problems = [[{"role": "user", "content": question}] for question, _ in pairs]
    replies = generate_replies(lm, problems, max_new_tokens=48, temperature=0)
    return compute_accuracy([a == b for a, (_, b) in zip(replies, pairs, strict=True)])


def _write_jsonl_once(path: Path, generate_records: Callable[[], Iterable]) -> None:
    """Writes `path` unless it exists, so that a run can resume under another Python version."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        report.write_text(path, "".join(json.dumps(record) + "\n" for record in generate_records()))
