"""The `speedrun` command: from nothing to a chat model, within a time budget."""

import contextlib
import dataclasses
import gc
import itertools
import math
import os
import time
from pathlib import Path
from typing import Any

import keras

from keras_nanochat import backends
from keras_nanochat.callbacks.deadline import MAX_WARMUP_FRACTION, get_reserved_seconds
from keras_nanochat.commands.demo import score_replies
from keras_nanochat.commands.evaluate import evaluate
from keras_nanochat.commands.pretrain import pretrain
from keras_nanochat.commands.sft import sft
from keras_nanochat.commands.speedrun import hardware
from keras_nanochat.commands.speedrun.plan import MIN_BATCH_TOKENS, estimate_output_bytes
from keras_nanochat.commands.speedrun.state import (
    SPEEDRUN_ENTRIES,
    TOKENIZER_DIRECTORY,
    SpeedrunInputs,
    SpeedrunState,
    check_task_data,
    list_tasks,
    open_state,
    read_inputs,
)
from keras_nanochat.commands.tokenizer import train_on_corpus
from keras_nanochat.config.commands.run import parse_duration
from keras_nanochat.config.commands.speedrun import SpeedrunSettings
from keras_nanochat.config.recipe import Recipe
from keras_nanochat.data.discovery.climbmix import plan_shards
from keras_nanochat.data.discovery.corpus import find_corpus_splits, load_split
from keras_nanochat.data.discovery.resolve import DataSource, get_source_name
from keras_nanochat.data.readers.chunks import CorpusChunk
from keras_nanochat.data.tasks import toy
from keras_nanochat.data.tasks.tasks import stream_task
from keras_nanochat.evaluation.results import EvaluationResult
from keras_nanochat.generation.chat import stream_continuation
from keras_nanochat.run_store import layout, mirror, model_loading, report, storage
from keras_nanochat.utils.files import check_disk_space, delete_path
from keras_nanochat.utils.logging import logger

STAGES = ("tokenizer", "pretraining", "fine-tuning", "evaluation")
PROMPTS = ("Once upon a time", "The capital of France is")
QUESTIONS = ("Hello!", "What is the capital of France?", "Tell me a short story.")
GENERATED_QUESTIONS = ("Hello!", "What is 347 + 12?", "Tell me a story about a dog.")
SAMPLE_TOKENS, REPLY_TOKENS, ARITHMETIC_QUESTION_COUNT = 48, 192, 32
# For generated conversations. They teach new skills, which takes many steps at high rates.
GENERATED_LR_FRAC, SOURCE_DOCUMENT_COUNT, REPLY_CHARACTERS_PER_POSITION = 4.0, 5000, 1.5
MIN_FINETUNING_FRACTION = 0.75  # of its planned time, even if earlier stages used up the budget


def speedrun(
    out: str | os.PathLike,
    budget: str | float = "8h",
    data: DataSource | None = None,
    chat_data: DataSource | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Trains the best chat model that fits a time budget, as the `speedrun` command does.

    It measures the hardware, trains a tokenizer, pretrains, fine-tunes and evaluates. A second call
    continues an unfinished speedrun at any stage.

    Args:
        out: The output directory. `from_preset(out)` loads its latest model.
        budget: The total time of all stages and calls, such as "8h" or "10m".
        data: A corpus, as for `pretrain`. Defaults to ClimbMix, or TinyStories for a small model.
        chat_data: A source of conversations, in the same forms. Defaults to upstream's, or to
            generated ones for a small model.
        **flags: The command's flags as keywords, such as `time_limit="8h30m"`.

    Returns:
        A dictionary with `finished`, the next `stage`, the paths `model` and `report` once they
        exist, `pretraining_val_bpb`, `val_bpb`, `scores`, the sample chat in `replies`,
        `base_samples`, `plan`, this call's `seconds`, and the `total_seconds` that count toward
        the budget.

    Example:
    ```python
    def train_chat_model():  # Calling this downloads data, and takes ten minutes.
        result = kn.speedrun("runs/speedrun", budget="10m")
        return kn.from_preset(result["model"]).chat("Hello!")
    ```
    """
    start_time = time.monotonic()
    sources = {"data": data, "chat_data": chat_data}
    flags |= {name: get_source_name(x) for name, x in sources.items() if x is not None}
    settings = SpeedrunSettings(out=Path(out).expanduser(), budget=str(budget), **flags)
    _check_processes(settings)
    with contextlib.ExitStack() as stack:
        inputs = read_inputs(settings, data, chat_data)
        paths = filter(None, (settings.out, settings.resume_from))
        location, *source = (
            stack.enter_context(mirror.open_location(path, SPEEDRUN_ENTRIES)) for path in paths
        )
        stack.enter_context(storage.lock_directory(location.path, ".speedrun.lock"))
        state = open_state(inputs, location, *source)
        return Speedrun(settings, inputs, location, state, start_time).run_stages()


def _check_processes(settings: SpeedrunSettings) -> None:
    backends.distributed.join_launched_processes()
    if backends.distributed.get_process_count() > 1:
        raise ValueError(
            "speedrun runs in one process, on one host. Use num_devices instead of torchrun. On "
            "several hosts, run `pretrain` and `sft`, with finish_in for a time budget."
        )
    starts_processes = keras.backend.backend() == "torch" and (settings.num_devices or 1) > 1
    if starts_processes and (url := mirror.get_remote_url(settings.out)):
        raise ValueError(f"Several processes cannot use {url}. Mount the bucket with gcsfuse.")


class Speedrun:
    """One invocation of a speedrun, which plans it if `state` is None.

    Each training stage gets the time that remains once the later stages' planned time is set aside,
    and fits its schedule to that. The next stage therefore absorbs any error in one's duration.
    """

    def __init__(
        self,
        settings: SpeedrunSettings,
        inputs: SpeedrunInputs,
        location: mirror.Location,
        state: SpeedrunState | None,
        start_time: float,
    ) -> None:
        self.settings, self.inputs, self.start_time = settings, inputs, start_time
        self.location, self.directory = location, location.path
        self.base_directory = location.path / layout.SPEEDRUN_BASE_DIRECTORY
        if backends.devices.get_device_info().platform == "cpu":
            logger.warning("Warning: there is no GPU or TPU, so the model will be very small.")
        if is_new := state is None:
            plan = hardware.measure_and_plan(settings, inputs.sizes, start_time)
            state = SpeedrunState(inputs.identity, plan, {})
        self.state, self.plan = state, state.plan
        logger.info(self.plan.format_summary())
        if is_new:
            hint = "Free disk space, set `scratch`, or lower max_output_gb."
            output_bytes = estimate_output_bytes(settings, self.plan)
            check_disk_space(self.directory, output_bytes, "The speedrun's output", hint)
            check_task_data(settings, self.plan.tasks)
            state.seconds["planning"] = round(time.monotonic() - start_time, 1)
            state.save_json(location)

    def _find_next_stage(self) -> str:
        tasks = list_tasks(self.settings, self.plan)
        is_evaluated = self.state.replies and set(tasks) <= self.state.scores.keys()
        pending_stages = (stage for stage in STAGES[:3] if stage not in self.state.seconds)
        return next(pending_stages, "finished" if is_evaluated else "evaluation")

    def _get_remaining_limit(self) -> float:
        if self.settings.time_limit is None:
            return math.inf
        return self.start_time + parse_duration(self.settings.time_limit) - time.monotonic()

    def _get_run_directories(self, stage: str) -> tuple[mirror.Location, Path | None]:
        """Returns a training stage's `out` and `scratch`."""
        name = f"{stage}_{self.state.run_id}"  # Speedruns may share `scratch`.
        scratch = self.settings.scratch and Path(self.settings.scratch).expanduser() / name
        base_location = self.location / layout.SPEEDRUN_BASE_DIRECTORY
        return base_location if stage == "pretraining" else self.location, scratch

    def _list_checkpoint_directories(self, stage: str) -> list[Path]:
        if stage not in STAGES[1:3]:
            return []
        output_directory, scratch = self._get_run_directories(stage)
        return [output_directory.path / layout.CHECKPOINTS_DIRECTORY, *filter(None, [scratch])]

    def _read_saved_seconds(self, stage: str) -> float:
        """Returns the time of the work that `stage` has stored. Lost work does not count."""
        checkpoint = layout.find_latest_checkpoint(self._list_checkpoint_directories(stage))
        default_seconds = layout.read_marker(checkpoint)["seconds"] if checkpoint else 0.0
        return self.state.seconds.get(stage, default_seconds)

    def run_stages(self) -> dict[str, Any]:
        """Runs stages until the last or the time limit, and returns the summary."""
        functions = (
            self._train_tokenizer,
            self._run_pretraining,
            self._run_finetuning,
            self._run_evaluation,
        )
        has_progressed = False  # Every invocation makes progress, however short its time limit.
        while (stage := self._find_next_stage()) != "finished":
            self._delete_completed_checkpoints()
            min_seconds = self.plan.startup_seconds
            if stage == "evaluation":  # which has no checkpoint to stop at
                min_seconds = self.plan.stage_seconds[stage]
            if has_progressed and self._get_remaining_limit() <= min_seconds:
                break
            logger.info(f"Stage {STAGES.index(stage) + 1} of {len(STAGES)}: {stage}.")
            self._stage_start_time = time.monotonic() - self._read_saved_seconds(stage)
            if not functions[STAGES.index(stage)]():
                break
            self.state.seconds[stage] = round(time.monotonic() - self._stage_start_time, 1)
            self.state.save_json(self.location)
            has_progressed = True
            gc.collect()  # frees the stage's device memory
        self._delete_completed_checkpoints()  # On Drive, only a later call may be able to.
        if stage != "finished":
            logger.info(f"Stopped at time_limit, in {stage}. Repeat the call to continue.")
        if has_progressed or stage != "finished":
            report.write_report(self.directory)
            self.location.upload_changes()
        return self._build_summary(stage)

    def _delete_completed_checkpoints(self) -> None:
        """A completed stage has its preset, so its optimizer state would only fill the disk."""
        for stage in self.state.seconds:
            for checkpoint_directory in self._list_checkpoint_directories(stage):
                storage.prune_checkpoints(checkpoint_directory, keep=None)

    def _get_corpus(self) -> DataSource:
        if self.inputs.data is not None:
            return self.inputs.data
        plan = self.plan
        return plan_shards(self.settings.download_directory, plan.shards, plan.corpus_source)

    def _load_training_chunks(self) -> list[CorpusChunk]:
        splits = find_corpus_splits(self._get_corpus(), self.settings.text_column)
        return load_split(splits, "train")

    def _train_tokenizer(self) -> bool:
        directory = self.directory / TOKENIZER_DIRECTORY
        chunks, plan = self._load_training_chunks(), self.plan
        tokenizer = train_on_corpus(chunks, plan.vocab_size, plan.tokenizer_characters)
        delete_path(directory)  # A killed invocation may have left part of one.
        tokenizer.save_to_preset(str(directory))
        return True

    def _build_run_flags(self, stage: str, min_seconds: float = 0.0) -> dict[str, Any]:
        """Returns the flags of a training stage that gets at least `min_seconds` in total."""
        later_stages = STAGES[STAGES.index(stage) + 1 :]
        reserved_seconds = sum(self.plan.stage_seconds[name] for name in later_stages)
        seconds = self.settings.budget_seconds - sum(self.state.seconds.values()) - reserved_seconds
        finish_in = max(seconds, min_seconds) - (time.monotonic() - self._stage_start_time)
        # A run sets time aside for saving, which the plan has estimated from the model's size.
        finish_in += get_reserved_seconds(finish_in) - self.plan.estimate_save_seconds()
        time_limit = self._get_remaining_limit()
        output_directory, scratch = self._get_run_directories(stage)
        return hardware.get_step_flags(self.settings, self.plan) | {
            "out": output_directory,
            "scratch": scratch,
            "finish_in": round(max(finish_in, 0), 1),
            "time_limit": round(max(time_limit, 0), 1) if math.isfinite(time_limit) else None,
            "save_interval": self.settings.save_interval,
            "seed": self.settings.seed,
            "eval_every": self.plan.eval_every,
            "eval_tokens": self.plan.eval_tokens,
            "sample_every": -1,
        }

    def _run_pretraining(self) -> bool:
        model_flags = self.plan.get_model_flags()
        del model_flags["vocab_size"]  # A small corpus may have given the tokenizer fewer tokens.
        return pretrain(
            self._get_corpus(),
            text_column=self.settings.text_column,
            tokenizer=str(self.directory / TOKENIZER_DIRECTORY),
            num_iterations=self.plan.max_steps,
            warmup_steps=min(Recipe.warmup_steps, math.ceil(MAX_WARMUP_FRACTION * self.plan.steps)),
            **model_flags,
            **self._build_run_flags("pretraining"),
        )["finished"]

    def _generate_conversations(self) -> list[dict[str, Any]]:
        documents = (
            text for chunk in self._load_training_chunks() for text in chunk.read_documents()
        )
        texts = list(itertools.islice(filter(str.strip, documents), SOURCE_DOCUMENT_COUNT))
        max_characters = round(REPLY_CHARACTERS_PER_POSITION * self.plan.max_seq_len)
        generator = toy.CorpusQuestionGenerator(texts, max_characters)
        return list(generator.generate_conversations(self.plan.conversations))

    def _run_finetuning(self) -> bool:
        flags: dict[str, Any] = {"data": self.inputs.chat_data}
        if self.plan.chat_source == "smoltalk":
            problems = stream_task("smoltalk", "train")
            flags["data"] = list(itertools.islice(problems, self.plan.conversations))
        elif self.plan.chat_source == "generated":
            flags = {"data": self._generate_conversations(), "init_lr_frac": GENERATED_LR_FRAC}
            flags["total_batch_size"] = MIN_BATCH_TOKENS
        min_seconds = MIN_FINETUNING_FRACTION * self.plan.stage_seconds["fine-tuning"]
        return sft(
            self.base_directory,
            skip_invalid=self.settings.skip_invalid,
            num_epochs=self.plan.chat_epochs,
            load_optimizer=0,
            chatcore_every=-1,
            **flags,
            **self._build_run_flags("fine-tuning", min_seconds),
        )["finished"]

    def _run_evaluation(self) -> bool:
        """Scores one task, so that each is stored at once, or else generates the samples."""
        tasks = [t for t in list_tasks(self.settings, self.plan) if t not in self.state.scores]
        if tasks:
            self.state.scores[tasks[0]] = dict(self._score_task(tasks[0]))
        else:
            self._generate_samples()
        return True

    def _score_task(self, task: str) -> EvaluationResult:
        if task == "arithmetic":
            lm = model_loading.load_for_inference(self.directory)
            questions = toy.QuestionGenerator([], is_validation=True)
            result = score_replies(lm, questions.generate_arithmetic, ARITHMETIC_QUESTION_COUNT)
            report.add_scores(self.directory, {task: result})
            return result
        is_core = task == "core"  # which scores the base model
        model = self.base_directory if is_core else self.directory
        data = self.settings.core_data if is_core else self.settings.task_data
        return evaluate(model, task, data=data, max_per_task=self.plan.max_per_task)[task]

    def _generate_samples(self) -> None:
        seed = self.settings.seed
        lm = model_loading.load_for_inference(self.base_directory)
        for text in PROMPTS:
            stream = stream_continuation(lm, text, max_new_tokens=SAMPLE_TOKENS, seed=seed)
            self.state.base_samples[text] = "".join(stream)
        lm = model_loading.load_for_inference(self.directory)
        questions = GENERATED_QUESTIONS if self.plan.chat_source == "generated" else QUESTIONS
        self.state.replies = {
            text: str(lm.chat(text, max_new_tokens=REPLY_TOKENS, seed=seed)) for text in questions
        }

    def _build_summary(self, stage: str) -> dict[str, Any]:
        summary: dict[str, Any] = {"finished": stage == "finished", "stage": stage}
        runs = {"pretraining_val_bpb": self.base_directory, "val_bpb": self.directory}
        if any((directory / layout.METRICS_FILE).exists() for directory in runs.values()):
            summary["model"] = str(self.location)
        summary["report"] = str(self.location / layout.REPORT_FILE)
        for name, directory in runs.items():
            if scores := [r["val_bpb"] for r in report.read_records(directory) if "val_bpb" in r]:
                summary[name] = scores[-1]
        total_seconds = sum(map(self._read_saved_seconds, ("planning", *STAGES)))
        return summary | {
            "scores": self.state.scores,
            "replies": self.state.replies,
            "base_samples": self.state.base_samples,
            "plan": dataclasses.asdict(self.plan),
            "seconds": round(time.monotonic() - self.start_time, 1),
            "total_seconds": round(total_seconds, 1),
        }
