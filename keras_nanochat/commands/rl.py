"""The `rl` command: reinforcement learning on problems with a reward function."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_nanochat.callbacks import evaluation
from keras_nanochat.callbacks.evaluation import EvaluationCallback
from keras_nanochat.callbacks.metrics import MetricsCallback
from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.config.commands.finetuning import RLSettings
from keras_nanochat.config.recipe import Recipe
from keras_nanochat.data.conversations.skipped_records import SkippedRecords
from keras_nanochat.data.discovery.resolve import (
    DataSource,
    get_source_name,
    is_source,
    resolve_source,
)
from keras_nanochat.data.tasks.problems import (
    RL_TASK,
    ProblemSet,
    load_problems,
    load_prompts,
    load_validation_problems,
)
from keras_nanochat.data.tasks.tasks import load_task
from keras_nanochat.distribution.launcher import launch_per_device
from keras_nanochat.evaluation.chat_tasks import grade_gsm8k
from keras_nanochat.optimizer.muon_adamw import MuonAdamW
from keras_nanochat.run_store import model_loading
from keras_nanochat.run_store.directory import RunDirectory, set_up_run
from keras_nanochat.run_store.fingerprint import has_identity
from keras_nanochat.run_store.run_files import read_saved_settings
from keras_nanochat.tokenizer.chat_template import Reply
from keras_nanochat.trainer.rollouts import (
    RolloutDataset,
    build_prompts,
    compute_prompts_fingerprint,
    identify_reward,
)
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
    start_time, data = time.perf_counter(), flags.pop("data", None)
    if data is not None and problems is not None:
        raise ValueError("Both `problems` and `data` are given. Pass only one of them.")
    if reward is None and is_source(problems):
        data, problems = problems, None
    if problems is not None and reward is None:
        raise ValueError("`problems` needs a function `reward(problem, reply)`, not reward=None.")
    flags["data"] = None if data is None else get_source_name(data)
    model_name = model_loading.get_model_name(model)
    settings = RLSettings(model=model_name, out=Path(out).expanduser(), **flags)
    _ = settings.start_time  # `time_limit` includes the time to read the problems.
    skipped = SkippedRecords(settings.skip_invalid)
    needs_validation = validation_problems is None and settings.eval_every > 0
    path = None if data is None else resolve_source(data)
    if problems is None:
        problem_set = load_problems(path, needs_validation, skipped)
    else:
        problem_set = load_prompts(problems, needs_validation, skipped)
    if validation_problems is not None:
        is_gsm8k = reward is None
        validation_problems = load_validation_problems(validation_problems, is_gsm8k, skipped)
    with set_up_run(settings):
        lm = model_loading.load_for_training(model, settings.model_step)
        saved_settings = read_saved_settings(settings)
        if path and has_identity(saved_settings):
            problem_set = _restore_holdout(lm, problem_set, settings, saved_settings["data"])
        if validation_problems is not None:
            problem_set = problem_set._replace(validation=validation_problems)
        if problem_set.splits:
            logger.info(problem_set.splits.format_summary())
        skipped.log_summary()
        rollouts = RolloutDataset(lm, problem_set.train, reward or grade_gsm8k, settings)
        steps = _compute_total_steps(rollouts, saved_settings)

        def compute_legacy_fingerprint() -> str:
            return compute_prompts_fingerprint(lm, load_task(RL_TASK, "train", path)[0])

        identity = model_loading.identify_model(lm, saved_settings) | rollouts.get_resume_config()
        identity |= identify_reward(problem_set.train, reward)
        legacy_fingerprinter = compute_legacy_fingerprint if problems is None else None
        with RunDirectory(settings, identity, problem_set.splits, legacy_fingerprinter) as run:
            with model_loading.track_training(lm, identity):
                if not run.is_finished:
                    _run_rl(lm, rollouts, problem_set.validation, steps, run)
                elif lm is model:
                    model_loading.load_final_weights(lm, run.directory / "model")
            counts = {"problems": len(problem_set.train)}
            counts["validation_problems"] = len(problem_set.validation)
            summary = run.build_summary(start_time, **counts)
    if (unreached_count := counts["problems"] - summary["step"] * settings.examples_per_step) > 0:
        summary["problems_not_reached"] = unreached_count
    return summary | skipped.build_summary(problem_set.splits)


def _restore_holdout(
    lm: NanochatCausalLM, problem_set: ProblemSet, settings: RLSettings, saved_fingerprint: str
) -> ProblemSet:
    """Returns the split that a stored run trained on, whatever `eval_every` is now."""
    splits = problem_set.splits
    if not splits or compute_prompts_fingerprint(lm, problem_set.train) == saved_fingerprint:
        return problem_set
    with contextlib.suppress(ValueError):  # The problems are too few to hold one out.
        skipped = SkippedRecords(settings.skip_invalid)
        other_set = load_problems(splits.root, not splits.holdout, skipped)
        if compute_prompts_fingerprint(lm, other_set.train) == saved_fingerprint:
            logger.info("The run keeps the training problems that it started with.")
            return other_set
    return problem_set


def _compute_total_steps(rollouts: RolloutDataset, saved_settings: Mapping[str, Any]) -> int:
    settings, problem_count = rollouts.settings, len(rollouts.problems)
    steps = settings.compute_total_steps(rollouts.steps_per_epoch)
    if not saved_settings or has_identity(saved_settings):
        return steps
    saved_steps = settings.compute_total_steps(max(1, problem_count // settings.examples_per_step))
    if saved_steps != steps:
        logger.warning(
            f"Release 0.2.0 started this run without each epoch's last partial batch, so it keeps "
            f"its schedule of {saved_steps:,} steps. A new run has {steps:,}."
        )
    return saved_steps


def _run_rl(
    lm: NanochatCausalLM,
    rollouts: RolloutDataset,
    validation_problems: Sequence,
    steps: int,
    run: RunDirectory,
) -> None:
    settings = rollouts.settings
    recipe = Recipe(**settings.get_learning_rates(), weight_decay=settings.weight_decay)
    schedule = recipe.build_rl_schedule(lm.backbone.architecture, steps, settings.init_lr_frac)
    lm.compile(MuonAdamW(schedule=schedule), **settings.get_compile_arguments())
    callbacks: list[keras.callbacks.Callback] = [MetricsCallback(rollouts.compute_metrics)]
    if validation_problems and settings.eval_every > 0:
        problems = list(validation_problems)[: settings.eval_examples]
        prompts = build_prompts(lm, problems)

        def evaluate_pass_at_k() -> dict[str, Any]:
            k, seed = settings.eval_samples, [settings.seed]
            _, texts, rewards = rollouts.sample_completions(problems, prompts, k, seed)
            pass_rates = np.logical_or.accumulate(rewards >= 1, axis=1).mean(axis=0)
            samples = evaluation.format_samples(lm, prompts, texts[::k])
            scores = {f"pass@{i}": float(rate) for i, rate in enumerate(pass_rates, 1)}
            return scores | {"val_reward": float(rewards.mean()), "samples": samples}

        initial = None if run.is_resuming else "val_reward"
        callbacks.append(
            EvaluationCallback(evaluate_pass_at_k, settings.eval_every, steps, initial)
        )
    logger.info(
        f"Training on {settings.num_samples} replies to each of {settings.examples_per_step} "
        f"problems, for {steps:,} steps."
    )
    run.train_model(lm, rollouts, steps, callbacks)
