"""Evaluation and sampling during training: `EvaluationCallback`, and evaluators for it."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.data.conversations.dataset import TokenizedConversation
from keras_nanochat.evaluation.likelihood import make_bpb_evaluator
from keras_nanochat.generation.detokenizer import detokenize_reply
from keras_nanochat.generation.engine import Engine
from keras_nanochat.generation.model_runner import get_model_runner
from keras_nanochat.trainer.dispatcher import UpdateCallback

type Evaluator = Callable[[], dict[str, Any]]
SAMPLE_COUNT = 4
TEXT_PROMPTS = (
    "The capital of France is",
    "The opposite of hot is",
    "Once upon a time",
    "In Python,",
)
CONTINUATION_TOKENS, REPLY_TOKENS = 24, 96


class EvaluationCallback(UpdateCallback):
    """Adds the metrics from `evaluator` to the record every `interval` steps and at the last step.

    The metric named `initial` is also measured on construction, and added to the first record.
    """

    def __init__(
        self, evaluator: Evaluator, interval: int, total_steps: int, initial: str | None = None
    ) -> None:
        super().__init__()
        self.evaluator, self.interval, self.total_steps = evaluator, interval, total_steps
        self.initial_metrics = {f"initial_{initial}": evaluator()[initial]} if initial else {}

    def set_total_steps(self, total_steps: int) -> None:
        """Moves the last evaluation."""
        self.total_steps = total_steps

    def pauses_at(self, step: int) -> bool:
        return step % self.interval == 0 or step == self.total_steps

    def on_update(self, record: dict[str, Any], paused: bool) -> None:
        if record["step"] == 1:
            record.update(self.initial_metrics)
        if paused:
            record.update(self.evaluator())


def make_validation_evaluator(lm: NanochatCausalLM, batches: Iterable) -> Evaluator:
    """Returns an evaluator of bits per byte on `batches`, which it iterates on every call."""
    evaluate_bpb = make_bpb_evaluator(lm, training=True)
    return lambda: {"val_bpb": evaluate_bpb(batches)["score"]}


def make_score_evaluator(lm: NanochatCausalLM, score_tasks: Callable[..., Iterable]) -> Evaluator:
    """Returns an evaluator of `score_tasks(dtype=...)`, whose last result is the others' mean."""

    def compute_scores() -> dict[str, Any]:
        scores = dict(score_tasks(dtype=(dtype := lm.planner.select_decoding_dtype())))
        get_model_runner(lm, dtype).release_weights()
        name, mean = list(scores.items())[-1]
        return {f"{name}_partial" if mean["partial"] else name: mean["score"], "scores": scores}

    return compute_scores


def format_samples(
    lm: NanochatCausalLM, prompts: Sequence[list[int]], replies: Iterable[str]
) -> list[dict[str, str]]:
    """Returns the first `SAMPLE_COUNT` prompts and replies, as a record's `samples` field."""
    return [
        {"prompt": str(detokenize_reply(lm.tokenizer, prompt)), "reply": str(reply)}
        for prompt, reply in zip(prompts[:SAMPLE_COUNT], replies, strict=False)
    ]


def _make_sampler(lm: NanochatCausalLM, prompts: list[list[int]], max_new_tokens: int) -> Evaluator:
    def generate_samples() -> dict[str, Any]:
        engine = Engine(lm, lm.planner.select_decoding_dtype(), max_prompt_length=math.inf)
        completions = engine.generate(prompts, max_new_tokens, temperature=0)
        engine.runner.release_weights()
        replies = (detokenize_reply(lm.tokenizer, completion) for completion in completions)
        return {"samples": format_samples(lm, prompts, replies)}

    return generate_samples


def make_text_sampler(lm: NanochatCausalLM) -> Evaluator:
    """Returns an evaluator that generates greedy continuations of `TEXT_PROMPTS`."""
    prompts = [[lm.tokenizer.start_token_id, *lm.tokenizer.encode(text)] for text in TEXT_PROMPTS]
    return _make_sampler(lm, prompts, CONTINUATION_TOKENS)


def make_chat_sampler(lm: NanochatCausalLM, chats: Sequence[TokenizedConversation]) -> Evaluator:
    """Returns an evaluator that replies greedily to first turns that fit the context length."""
    prompts = (chat.ids[: chat.mask.argmax()].tolist() for chat in chats[: 100 * SAMPLE_COUNT])
    valid_prompts = [ids for ids in prompts if 0 < len(ids) < lm.backbone.max_sequence_length]
    return _make_sampler(lm, valid_prompts[:SAMPLE_COUNT], REPLY_TOKENS)
