"""RL batches: the model's own samples, each weighted by its advantage."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from keras_nanochat import backends
from keras_nanochat.config.architecture import WINDOW_TILE
from keras_nanochat.config.commands.finetuning import RLSettings
from keras_nanochat.data.dataset import BatchDataset, TrainingBatch, build_batch
from keras_nanochat.data.tasks.problems import parse_prompt
from keras_nanochat.generation.detokenizer import detokenize_reply
from keras_nanochat.generation.engine import Engine
from keras_nanochat.tokenizer.messages import Reply, Turn, render_turns
from keras_nanochat.trainer.state import TrainableModel
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.integers import round_up, round_up_to_bucket

MIN_BATCH_FRACTION = 1 / 8  # of the smallest batch size bucket; each bucket compiles once


def grade_completions(
    grade: Callable[[Any, Reply], Any], problems: Sequence, texts: list, thread_count: int = 1
) -> np.ndarray:
    """Returns the grades of `texts`, with shape `[problem_count, samples_per_prompt]`."""
    samples_per_prompt = len(texts) // len(problems)
    repeated_problems = (problem for problem in problems for _ in range(samples_per_prompt))
    # `thread_count` defaults to 1 because a user's function may not be thread-safe.
    with ThreadPoolExecutor(thread_count) as pool:
        grades = list(pool.map(grade, repeated_problems, texts))
    return np.reshape(grades, (len(problems), samples_per_prompt))


def build_prompts(lm: TrainableModel, problems: Sequence) -> list[list[int]]:
    """Returns the ids that prompt a reply to each valid problem, without its own last reply."""
    tokenizer, prompts = lm.tokenizer, []
    for problem in problems:
        turns = [*parse_prompt(problem), Turn("assistant", [])]
        prompts.append(render_turns(turns, tokenizer.encode, tokenizer.token_to_id)[0][:-1])
    return prompts


def _compute_sequence_length(token_count: int) -> int:
    """Returns the length bucket for a prompt and its reply. Each bucket compiles once."""
    return min(round_up_to_bucket(token_count - 1, 16), round_up(token_count - 1, WINDOW_TILE))


class RolloutDataset(BatchDataset):
    """Upstream's policy gradient, expressed as sample weights of a cross-entropy loss.

    A sampled token's weight is its reply's reward minus the problem's mean reward. The loss is
    averaged over each problem's tokens, then over problems. Replies of advantage 0 are omitted.
    """

    on_policy = is_chat_data = is_replicated = True

    def __init__(
        self,
        lm: TrainableModel,
        problems: Sequence,
        reward: Callable[[Any, Reply], float],
        settings: RLSettings,
    ) -> None:
        self.lm, self.problems, self.reward, self.settings = lm, problems, reward, settings
        if not problems:
            raise ValueError("`problems` must be a non-empty list of texts or conversations.")
        self.prompts = build_prompts(lm, problems)
        self._batch_multiple = backends.sharding.get_replica_count() * (
            settings.device_batch_size or 1
        )
        self._sample_count = settings.examples_per_step * settings.num_samples
        length = _compute_sequence_length(max(map(len, self.prompts)) + settings.max_new_tokens)
        self.batch_shape = round_up(self._sample_count, self._batch_multiple), length
        self.steps_per_epoch = settings.compute_steps_per_epoch(len(problems))
        self._latest_metrics: dict[str, float] = {}

    @functools.cached_property
    def engine(self) -> Engine:
        """Created on first use, because its dtype follows the arguments of `compile`."""
        return Engine(self.lm, self.lm.planner.select_decoding_dtype(), max_prompt_length=math.inf)

    def iterate_batches(self, start_step: int = 0, state: object = None) -> Iterator[TrainingBatch]:
        return map(self.get_batch, itertools.count(start_step))

    def get_resume_config(self) -> dict[str, str]:
        return {"data": compute_fingerprint(np.array(x, "int32").tobytes() for x in self.prompts)}

    def compute_metrics(self, record: dict[str, float]) -> dict[str, float]:
        """Returns the last batch's metrics, with generated tokens per second of the entire step."""
        training_seconds = math.prod(self.batch_shape) / record["tokens_per_second"]
        token_count = self._latest_metrics["reply_tokens"] * self._sample_count
        speed = token_count / (training_seconds + self._latest_metrics["sampling_seconds"])
        return self._latest_metrics | {"tokens_per_second": round(speed, 1)}

    def sample_completions(
        self, problems: Sequence, prompts: list, samples: int, seed: list[int]
    ) -> tuple:
        """Returns each completion's tokens and text, and `[problem_count, samples]` rewards."""
        flags = self.settings
        completions = self.engine.complete(
            prompts, flags.max_new_tokens, flags.temperature, flags.top_k, None, samples, seed
        )
        self.engine.runner.release_weights()
        reply_ids = ([token.id for token in tokens if not token.stops] for tokens in completions)
        texts = [detokenize_reply(self.lm.tokenizer, ids) for ids in reply_ids]
        rewards = grade_completions(self.reward, problems, texts)
        if rewards.dtype.kind not in "biuf" or not np.isfinite(rewards).all():
            raise ValueError(f"A reward must be a finite number. Received: {rewards!s:.99}")
        return completions, texts, rewards.astype("float64")

    def get_batch(self, batch_index: int) -> TrainingBatch:
        start, settings = time.perf_counter(), self.settings
        problem_count, samples_per_prompt = settings.examples_per_step, settings.num_samples
        offset = batch_index * problem_count
        indices = [(offset + i) % len(self.problems) for i in range(problem_count)]
        problems, prompts = ([items[i] for i in indices] for items in (self.problems, self.prompts))
        seed = [settings.seed, batch_index]
        completions, _, rewards = self.sample_completions(
            problems, prompts, samples_per_prompt, seed
        )
        sampled_counts = [sum(token.sampled for token in tokens) for tokens in completions]
        token_counts = np.reshape(sampled_counts, rewards.shape).sum(axis=1, keepdims=True)
        # Equal rewards can differ from their mean by rounding error, which Muon would amplify.
        has_variance = np.ptp(rewards, axis=1, keepdims=True) > 0
        advantages = (rewards - rewards.mean(axis=1, keepdims=True)) * has_variance
        reply_weights = (advantages / (problem_count * token_counts)).ravel()
        nonzero_indices = np.flatnonzero(reply_weights)
        min_batch_size = math.ceil(MIN_BATCH_FRACTION * len(completions))
        batch_size = round_up_to_bucket(len(nonzero_indices), min_batch_size)
        length = _compute_sequence_length(max(map(len, prompts)) + settings.max_new_tokens)
        shape = min(round_up(batch_size, self._batch_multiple), self.batch_shape[0]), length + 1
        ids, weights = np.zeros(shape, "int32"), np.zeros(shape, "float32")
        for index, sample in enumerate(nonzero_indices):
            prompt, tokens = prompts[sample // samples_per_prompt], completions[sample]
            end = len(prompt) + len(tokens)
            ids[index, :end] = prompt + [token.id for token in tokens]
            weights[index, len(prompt) : end] = [reply_weights[sample] * t.sampled for t in tokens]
        self._latest_metrics = {
            "reward": float(rewards.mean()),
            "reply_tokens": sum(map(len, completions)) / len(completions),
            "sampling_seconds": round(time.perf_counter() - start, 3),
        }
        # The step divides by the number of tokens whose weight is not 0.
        return build_batch(ids, weights[:, 1:] * np.count_nonzero(weights))
