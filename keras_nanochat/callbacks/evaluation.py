"""Evaluation and sampling during training."""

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
    """Adds the metrics of each evaluator to the record at its interval, and at the last step.

    Args:
        lm: The model that is trained.
        total_steps: The last step.
        measures_initial: Whether to also measure the validation metric before training.
    """

    def __init__(self, lm: NanochatCausalLM, total_steps: int, measures_initial: bool) -> None:
        super().__init__()
        self.lm, self.total_steps, self.measures_initial = lm, total_steps, measures_initial
        self._evaluators: list[tuple[int, Evaluator]] = []
        self._initial_metrics: dict[str, float] = {}

    def _list_evaluators(self, step: int) -> list[Evaluator]:
        return [f for n, f in self._evaluators if step % n == 0 or step == self.total_steps]

    def pauses_at(self, step: int) -> bool:
        return bool(self._list_evaluators(step))

    def on_update(self, record: dict[str, Any], paused: bool) -> None:
        if record["step"] == 1:
            record.update(self._initial_metrics)
        for evaluator in self._list_evaluators(record["step"]) if paused else ():
            record.update(evaluator())

    def add_validation(self, interval: int, evaluator: Evaluator, metric: str) -> None:
        """Adds `evaluator`, whose result has the validation metric `metric`."""
        self._evaluators.append((interval, evaluator))
        if self.measures_initial:
            self._initial_metrics[f"initial_{metric}"] = evaluator()[metric]

    def add_bits_per_byte(self, interval: int, batches: Iterable) -> None:
        """Adds `val_bpb` on `batches`, which each evaluation iterates again."""
        measure = make_bpb_evaluator(self.lm, training=True)
        self.add_validation(interval, lambda: {"val_bpb": measure(batches)["score"]}, "val_bpb")

    def add_scores(self, interval: int, score_tasks: Callable[..., Iterable]) -> None:
        """Adds the results of `score_tasks(dtype=...)`, the last of which is the others' mean."""

        def compute_scores() -> dict[str, Any]:
            scores = dict(score_tasks(dtype=(dtype := self.lm.planner.select_decoding_dtype())))
            get_model_runner(self.lm, dtype).release_weights()
            name, mean = list(scores.items())[-1]
            return {f"{name}_partial" if mean["partial"] else name: mean["score"], "scores": scores}

        self._evaluators.append((interval, compute_scores))

    def add_text_samples(self, interval: int) -> None:
        """Adds greedy continuations of `TEXT_PROMPTS`."""
        tokenizer = self.lm.tokenizer
        prompts = [[tokenizer.start_token_id, *tokenizer.encode(text)] for text in TEXT_PROMPTS]
        self._evaluators.append((interval, lambda: self._generate(prompts, CONTINUATION_TOKENS)))

    def add_chat_samples(self, interval: int, chats: Sequence[TokenizedConversation]) -> None:
        """Adds greedy replies to the first turns of `chats` that fit the context length."""
        turns = (chat.ids[: chat.mask.argmax()].tolist() for chat in chats[: 100 * SAMPLE_COUNT])
        prompts = [ids for ids in turns if 0 < len(ids) < self.lm.backbone.max_sequence_length]
        self._evaluators.append((interval, lambda: self._generate(prompts, REPLY_TOKENS)))

    def _generate(self, prompts: list[list[int]], max_new_tokens: int) -> dict[str, Any]:
        lm = self.lm
        engine = Engine(lm, lm.planner.select_decoding_dtype(), max_prompt_length=math.inf)
        completions = engine.generate(prompts[:SAMPLE_COUNT], max_new_tokens, temperature=0)
        engine.runner.release_weights()
        replies = (detokenize_reply(lm.tokenizer, completion) for completion in completions)
        return {"samples": format_samples(lm, prompts, replies)}


def format_samples(
    lm: NanochatCausalLM, prompts: Sequence[list[int]], replies: Iterable[str]
) -> list[dict[str, str]]:
    """Returns the first `SAMPLE_COUNT` prompts and replies, as a record's `samples` field."""
    return [
        {"prompt": str(detokenize_reply(lm.tokenizer, prompt)), "reply": str(reply)}
        for prompt, reply in zip(prompts[:SAMPLE_COUNT], replies, strict=False)
    ]
