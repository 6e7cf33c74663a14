"""The `rl` command: reinforcement learning on problems with a reward function."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_nanochat.callbacks.evaluation import EvaluationCallback, format_samples
from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.config.commands.finetuning import RLSettings
from keras_nanochat.config.recipe import Recipe
from keras_nanochat.data.conversations.records import SkippedRecords
from keras_nanochat.data.discovery import resolve
from keras_nanochat.data.discovery.resolve import DataSource
from keras_nanochat.data.tasks.problems import (
    ProblemSet,
    load_problems,
    load_prompts,
    load_validation_problems,
)
from keras_nanochat.distribution.launcher import launch_per_device
from keras_nanochat.evaluation.chat_tasks import grade_gsm8k
from keras_nanochat.optimizer.muon_adamw import MuonAdamW
from keras_nanochat.run_store import fingerprint, layout, model_loading
from keras_nanochat.run_store.directory import RunDirectory, open_run
from keras_nanochat.tokenizer.messages import Reply
from keras_nanochat.trainer.rollouts import RolloutDataset, build_prompts
from keras_nanochat.utils.hashing import compute_code_hash, compute_fingerprint
from keras_nanochat.utils.logging import logger


@launch_per_device
def rl(
    model: model_loading.ModelSource,
    out: str | os.PathLike,
    problems: Sequence | DataSource | None = None,
    reward: Callable[[Any, Reply], float] | None = None,
    validation_problems: Sequence | DataSource | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Trains a chat model by reinforcement learning, as the `rl` command does.

    If `out` holds an unfinished run, it is resumed. If it holds the same run finished, nothing is
    trained, and a model in memory receives that run's weights.

    Args:
        model: Anything that `from_preset` loads, or a `NanochatCausalLM` to train in place.
        out: The run directory.
        problems: Texts or conversations to reply to, used in order: a list, or any source that
            `sft` accepts. Defaults to GSM8K.
        reward: Maps a problem and a reply to a scalar. Defaults to 1 for the correct GSM8K answer.
        validation_problems: Problems for pass@k. A reply passes if its reward is at least 1.
        **flags: The command's flags as keywords, such as `num_samples=8`.

    Returns:
        The last step's metrics, counts of the problems, and `finished`, which is whether
        `out/model` holds the preset.

    Example:
    ```python
    def reward_brevity(problem, reply):
        return -len(reply)

    flags = {"examples_per_step": 2, "num_samples": 4, "max_new_tokens": 8, "eager": True}
    summary = kn.rl("nanochat_demo", "run", ["Hello!", "Who are you?"], reward_brevity, **flags)
    print(summary["reward"])
    ```
    """
    data = flags.pop("data", None)
    if data is not None and problems is not None:
        raise ValueError("Both `problems` and `data` are given. Pass only one of them.")
    if reward is None and resolve.is_source(problems):
        data, problems = problems, None
    if problems is not None and reward is None:
        raise ValueError("`problems` needs a function `reward(problem, reply)`, not reward=None.")
    flags["data"] = None if data is None else resolve.get_source_name(data)
    model_name = model_loading.get_model_name(model)
    settings = RLSettings(model=model_name, out=Path(out).expanduser(), **flags)
    skipped = SkippedRecords(settings.skip_invalid)
    with open_run(settings, out) as run:
        needs_validation = validation_problems is None and settings.eval_every > 0
        source = problems if resolve.is_source(problems) else data
        path = None if source is None else resolve.resolve_source(source)
        splits = run.restore_splits(path)
        if problems is not None:
            problem_set = load_prompts(path or problems, needs_validation, skipped, splits)
        else:
            # A stored run keeps its holdout, or its lack of one, whatever `eval_every` is now.
            if path and (stored := run.read_splits()) and not stored["validation"]:
                needs_validation = bool(stored["holdout"])
            problem_set = load_problems(path, needs_validation, skipped, splits)
        if validation_problems is not None:
            validation = load_validation_problems(validation_problems, reward is None, skipped)
            problem_set = problem_set._replace(validation=validation)
        if problem_set.splits:
            logger.info(problem_set.splits.format_summary())
        skipped.log_summary()
        lm = model_loading.load_for_training(model, settings.model_step)
        rollouts = RolloutDataset(lm, problem_set.train, reward or grade_gsm8k, settings)
        inputs = fingerprint.build_model_fingerprint(lm, run.saved) | rollouts.get_resume_config()
        inputs["problems identity"] = _hash_problems(problem_set.train)
        inputs["reward code"] = compute_code_hash(reward, ignored=[lm, lm.backbone])
        run.claim_run(inputs)
        if not run.is_finished:
            _run_rl(lm, rollouts, problem_set, run)
        elif lm is model:
            model_loading.load_final_weights(lm, run.directory / layout.MODEL_DIRECTORY)
        counts = {"problems": len(problem_set.train)}
        counts["validation_problems"] = len(problem_set.validation)
        summary = run.build_summary(**counts)
    if (unreached_count := counts["problems"] - summary["step"] * settings.examples_per_step) > 0:
        summary["problems_not_reached"] = unreached_count
    return summary | skipped.build_summary(problem_set.splits)


def _hash_problems(problems: Sequence) -> str:
    """Returns a hash that covers the problems' answers too, unlike that of their prompts."""

    def describe_value(value: object) -> object:
        is_array = isinstance(value, np.ndarray | np.generic)
        return np.asarray(value).tolist() if is_array else type(value).__name__

    texts = (json.dumps(problem, default=describe_value, skipkeys=True) for problem in problems)
    return compute_fingerprint(map(str.encode, texts))


def _run_rl(
    lm: NanochatCausalLM, rollouts: RolloutDataset, problem_set: ProblemSet, run: RunDirectory
) -> None:
    settings = rollouts.settings
    # A stored run keeps its step count, since release 0.2.0 dropped partial batches.
    steps = run.saved.get("updates", settings.compute_total_steps(rollouts.steps_per_epoch))
    recipe = Recipe(**settings.get_learning_rates(), weight_decay=settings.weight_decay)
    schedule = recipe.build_rl_schedule(lm.backbone.architecture, steps, settings.init_lr_frac)
    lm.compile(MuonAdamW(schedule=schedule), **settings.get_compile_arguments())

    def compute_metrics(record: dict[str, Any]) -> dict[str, Any]:
        metrics = rollouts.compute_metrics(record)
        return metrics | {"step_seconds": record["step_seconds"] + metrics["sampling_seconds"]}

    evaluation = EvaluationCallback(lm, steps, measures_initial=not run.saved)
    problems = problem_set.validation[: settings.eval_examples] if settings.eval_every > 0 else []
    if problems:
        prompts = build_prompts(lm, problems)

        def evaluate_pass_at_k() -> dict[str, Any]:
            k, seed = settings.eval_samples, [settings.seed]
            _, texts, rewards = rollouts.sample_completions(problems, prompts, k, seed)
            pass_rates = np.logical_or.accumulate(rewards >= 1, axis=1).mean(axis=0)
            samples = format_samples(lm, prompts, texts[::k])
            scores = {f"pass@{i}": float(rate) for i, rate in enumerate(pass_rates, 1)}
            return scores | {"val_reward": float(rewards.mean()), "samples": samples}

        evaluation.add_validation(settings.eval_every, evaluate_pass_at_k, "val_reward")
    logger.info(f"Training on {len(problem_set.train):,} problems for {steps:,} steps.")
    metadata = {"validation data": _hash_problems(problems) if problems else None}
    run.train_model(lm, rollouts, evaluation, problem_set.splits, metadata, compute_metrics)
