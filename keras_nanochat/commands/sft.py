"""The `sft` command: loading conversations, and fine-tuning a model on them."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import keras

from keras_nanochat import backends
from keras_nanochat.callbacks.evaluation import EvaluationCallback
from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.config.commands.finetuning import SFTSettings
from keras_nanochat.config.recipe import check_batch_divisibility
from keras_nanochat.data.conversations import dataset
from keras_nanochat.data.conversations.dataset import ChatDataset
from keras_nanochat.data.conversations.records import (
    SkippedRecords,
    enumerate_conversations,
    find_conversation_splits,
    is_conversation,
    read_conversations,
)
from keras_nanochat.data.dataset import pad_batch
from keras_nanochat.data.discovery import resolve
from keras_nanochat.data.discovery.resolve import DataSource
from keras_nanochat.data.discovery.splits import DataSplits, select_holdout_indices
from keras_nanochat.data.readers.records import LocatedRecord
from keras_nanochat.data.tasks.tasks import find_task_files, load_task_files, read_task
from keras_nanochat.distribution.launcher import launch_per_device
from keras_nanochat.evaluation.chat_tasks import CHOICE_TASKS, ChatTasks
from keras_nanochat.formats.run_checkpoint import RunCheckpoint
from keras_nanochat.optimizer.muon_adamw import MuonAdamW
from keras_nanochat.run_store import fingerprint, layout, model_loading, storage
from keras_nanochat.run_store.directory import RunDirectory, open_run
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils.integers import round_up
from keras_nanochat.utils.logging import logger

type Records = list[dataset.TokenizedRecord]
type ConversationSource = DataSource | Iterable
MIXTURE_VALIDATION = {"smoltalk": None, "mmlu": 5200, "gsm8k": 420}  # in training's proportions
MIN_STEPS_PER_EPOCH = 20  # An inherited batch size is halved until an epoch has this many steps.
CHATCORE_EVERY = 200
VALIDATION_BATCH_SIZE = 32


class SFTData(NamedTuple):
    """The conversations of a run, their files, and the local directory of any chat tasks."""

    training: Records
    validation: Records
    splits: DataSplits
    task_directory: Path | None = None


class SFTDataLoader:
    """Reads and tokenizes conversations, in the splits that `run` has stored if it resumes."""

    def __init__(
        self,
        tokenizer: NanochatTokenizer,
        settings: SFTSettings,
        sequence_length: int,
        run: RunDirectory | None = None,
    ) -> None:
        self.tokenizer, self.settings, self.sequence_length = tokenizer, settings, sequence_length
        self.run, self.skipped = run, SkippedRecords(settings.skip_invalid)

    def load_data(
        self,
        data: ConversationSource | None,
        val_data: ConversationSource | None = None,
        task_data: DataSource | None = None,
    ) -> SFTData:
        """Returns the conversations of `data`, or of upstream's mixture if that is None."""
        task_directory = None if task_data is None else resolve.resolve_source(task_data)
        path, validation_path = (
            resolve.resolve_source(x) if resolve.is_source(x) else None for x in (data, val_data)
        )
        stored = self.run and self.run.restore_splits(path)
        splits = find_conversation_splits(None if stored else path, validation_path)
        if stored:
            splits = dataclasses.replace(stored, validation=splits.validation or stored.validation)
        if val_data is not None and validation_path is None:
            excluded = sorted({*splits.excluded, *splits.validation} - {*splits.test})
            splits = dataclasses.replace(
                splits, validation=(), excluded=excluded, validation_is_fallback=False
            )
        validation = self._read_records(val_data, splits.validation)
        if data is None:
            sft_data = self._load_mixture(task_directory)
            if val_data is not None:
                splits = dataclasses.replace(sft_data.splits, validation=splits.validation)
                sft_data = SFTData(sft_data.training, validation, splits)
        else:
            sft_data = SFTData(self._read_records(data, splits.train), validation, splits)
            sft_data = self._apply_holdout(sft_data)
        if sft_data.splits.train or sft_data.splits.validation or sft_data.splits.holdout:
            logger.info(sft_data.splits.format_summary())
        self.skipped.log_summary()
        return sft_data._replace(task_directory=task_directory)

    def _read_records(self, source: ConversationSource | None, files: Sequence[Path]) -> Records:
        if source is None or resolve.is_source(source):
            records = read_conversations(files, self.skipped)
        elif is_conversation(source):
            raise ValueError("The data is a single conversation. Wrap it in a list.")
        else:
            records = enumerate_conversations(cast(Iterable, source))
        return self._tokenize_records(records, self.sequence_length)

    def _tokenize_records(self, records: Iterable[LocatedRecord], length: int | None) -> Records:
        return dataset.tokenize_conversations(records, self.tokenizer, length, self.skipped)

    def _apply_holdout(self, data: SFTData) -> SFTData:
        """Holds out conversations if validation needs them, or if the resumed run did."""
        has_validation = data.splits.validation or data.validation
        is_held_out = self.settings.eval_every > 0 and not has_validation
        if stored_splits := self.run and self.run.read_splits():
            is_held_out = bool(stored_splits["holdout"])
        records, indices = data.training, select_holdout_indices(len(data.training))
        # Both splits need a conversation that has a target.
        usable = [i for i, record in enumerate(records) if record.has_target(self.sequence_length)]
        if indices and usable and indices.isdisjoint(usable):
            indices = {usable[i] for i in select_holdout_indices(len(usable), min_count=1)}
        if not (is_held_out and indices) or indices.issuperset(usable):
            return data
        training = [record for index, record in enumerate(records) if index not in indices]
        holdout = [records[index] for index in sorted(indices)]
        description = f"{len(holdout):,} of {len(records):,} conversations"
        splits = dataclasses.replace(data.splits, holdout=description)
        return SFTData(training, data.validation or holdout, splits)

    def _load_mixture(self, root: Path | None) -> SFTData:
        """As in upstream, a conversation that is too long is truncated and not split."""
        if root and root.is_file():
            raise ValueError(
                f"task_data={root} is a file, which would be both the train and the test split. "
                "Name a directory of tasks, or pass a file of conversations as `data`."
            )
        task_epochs = {
            ("smoltalk", "train"): 1,
            ("mmlu", "auxiliary_train"): self.settings.mmlu_epochs,
            ("gsm8k", "train"): self.settings.gsm8k_epochs,
        }
        training: Records = []
        test_problems, train_files, test_files = [], [], []
        for (name, split), epochs in task_epochs.items():
            if epochs:
                logger.info(f"Reading {name}.")
                files = find_task_files(name, split, root)
                problems = read_task(name, files, self.skipped)
                records = ((location, problem["messages"]) for location, problem in problems)
                training += epochs * self._tokenize_records(records, None)
                train_files += files
                files = find_task_files(name, "test", root)
                task_problems = load_task_files(name, files, self.skipped)
                test_problems += task_problems[: MIXTURE_VALIDATION[name]]
                test_files += files
        test_records = enumerate_conversations(problem["messages"] for problem in test_problems)
        validation = self._tokenize_records(test_records, None)
        return SFTData(training, validation, DataSplits(root, train_files, test_files, test_files))


@launch_per_device
def sft(
    model: model_loading.ModelSource,
    out: str | os.PathLike,
    data: ConversationSource | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Fine-tunes a model on conversations, as the `sft` command does.

    If `out` holds an unfinished run, it is resumed. If it holds the same run finished, nothing is
    trained, and a model in memory receives that run's weights.

    Args:
        model: Anything that `from_preset` loads, or a `NanochatCausalLM` to train in place.
        out: The run directory.
        data: Conversations: a list, a file or directory, a `gs://` URL, a Hub dataset id, a
            DataFrame or a `datasets.Dataset`. Defaults to upstream's mixture.
        **flags: The command's flags as keywords, such as `num_epochs=2`.

    Returns:
        The last step's metrics, counts of the records and tokens that were not trained on, and
        `finished`, which is whether `out/model` holds the preset.

    Example:
    ```python
    chat = [{"role": "user", "content": "Ping"}, {"role": "assistant", "content": "Pong"}]
    summary = kn.sft("nanochat_demo", "run", [chat] * 40, num_iterations=3, eager=True)
    print(summary["val_bpb"])
    ```
    """
    sources = {"data": data} | {name: flags.pop(name, None) for name in ("val_data", "task_data")}
    flags |= {name: resolve.get_source_name(x) for name, x in sources.items() if x is not None}
    model_name = model_loading.get_model_name(model)
    settings = SFTSettings(model=model_name, out=Path(out).expanduser(), **flags)
    with open_run(settings, out) as run:
        lm = model_loading.load_for_training(model, settings.model_step)
        length = settings.max_seq_len or model_loading.get_sequence_length(lm)
        loader = SFTDataLoader(lm.tokenizer, settings, length, run)
        sft_data = loader.load_data(**sources)
        dataset = _build_dataset(lm, sft_data.training, length, settings)
        inputs = fingerprint.build_model_fingerprint(lm, run.saved) | {"data": dataset.fingerprint}
        run.claim_run(inputs)
        if not run.is_finished:
            _run_sft(lm, dataset, sft_data, settings, run)
        elif lm is model:
            model_loading.load_final_weights(lm, run.directory / layout.MODEL_DIRECTORY)
        summary = run.build_summary(**dataset.counts)
    if unreached_count := dataset.count_unreached_tokens(summary["step"]):
        summary["tokens_not_reached"] = unreached_count
    summary["validation_conversations"] = len(sft_data.validation)
    return summary | loader.skipped.build_summary(sft_data.splits)


def _build_dataset(
    lm: NanochatCausalLM, chats: Records, length: int, settings: SFTSettings
) -> ChatDataset:
    if settings.total_batch_size:
        check_batch_divisibility(settings.total_batch_size, length)
        return ChatDataset(chats, length, settings.total_batch_size // length, settings.seed)
    batch_tokens = lm.recipe.compute_batch_tokens(lm.backbone.architecture)
    dataset = ChatDataset(chats, length, max(1, batch_tokens // length), settings.seed)
    while dataset.steps_per_epoch < MIN_STEPS_PER_EPOCH and dataset.batch_size > 1:
        dataset.set_batch_size(dataset.batch_size // 2)
    return dataset


def _restore_optimizer(lm: NanochatCausalLM, model: str) -> None:
    """Restores the optimizer state from the last checkpoint of `model`, if it matches `lm`."""
    if not (checkpoint := model_loading.find_model_checkpoint(model)):
        return
    lm.optimizer.build(lm.trainable_variables)
    shapes = {name: tuple(v.shape) for name, v in storage.get_checkpoint_variables(lm).items()}
    if shapes == RunCheckpoint(checkpoint).read_shapes():
        storage.restore_variables(checkpoint, lm, name_prefix="optimizer.")
        lm.optimizer.learning_rate = 1.0  # That run's multiplier was restored too.
        logger.info(f"The optimizer starts from its state in {checkpoint}.")


def _run_sft(
    lm: NanochatCausalLM,
    dataset: ChatDataset,
    data: SFTData,
    settings: SFTSettings,
    run: RunDirectory,
) -> None:
    if settings.lora_rank and not lm.backbone.get_lora_layers():
        keras.utils.set_random_seed(settings.seed)
        lm.backbone.enable_lora(settings.lora_rank)
    steps = settings.compute_total_steps(dataset.steps_per_epoch)
    recipe = dataclasses.replace(lm.recipe, **settings.get_learning_rates())
    schedule = recipe.build_finetuning_schedule(
        lm.backbone.architecture, math.prod(dataset.batch_shape), steps, settings.init_lr_frac
    )._replace(
        warmup_steps=round(settings.warmup_ratio * steps),
        warmdown_steps=round(settings.warmdown_ratio * steps),
        final_lr_frac=settings.final_lr_frac,
    )
    lm.compile(MuonAdamW(schedule=schedule), **settings.get_compile_arguments())

    evaluation, is_mixture = EvaluationCallback(lm, steps, not run.saved), settings.data is None
    if (chatcore_interval := settings.chatcore_every or (CHATCORE_EVERY if is_mixture else -1)) > 0:
        generative_tasks = ["gsm8k", "humaneval"] if settings.allow_code_execution else ["gsm8k"]
        limits = dict.fromkeys(CHOICE_TASKS, settings.chatcore_max_cat)
        limits |= dict.fromkeys(generative_tasks, settings.chatcore_max_sample)
        tasks = ChatTasks(limits, data.task_directory, settings.allow_code_execution)
        score_tasks = functools.partial(tasks.evaluate_tasks, lm, mean=True)
        evaluation.add_scores(chatcore_interval, score_tasks)
    validation = _build_validation_dataset(data.validation, dataset.sequence_length, settings)
    if settings.sample_every > 0:
        evaluation.add_chat_samples(settings.sample_every, (validation or dataset).conversations)
    if settings.eval_every > 0 and validation:
        size = round_up(validation.batch_size, backends.sharding.get_replica_count())
        step_indices = range(validation.steps_per_epoch)
        batches = [pad_batch(validation.get_batch(index), size) for index in step_indices]
        evaluation.add_bits_per_byte(settings.eval_every, batches)
    if settings.load_optimizer and not run.saved and not lm.backbone.get_lora_layers():
        _restore_optimizer(lm, settings.model)
    trained_count = dataset.counts["conversations"] - dataset.counts["conversations_left_out"]
    logger.info(f"Fine-tuning on {trained_count:,} conversations for {steps:,} steps.")
    metadata = {"validation data": validation and validation.fingerprint}
    run.train_model(lm, dataset, evaluation, data.splits, metadata)


def _build_validation_dataset(
    records: Records, length: int, settings: SFTSettings
) -> ChatDataset | None:
    if any(record.has_target(length) for record in records):
        name, max_sequences = "validation conversations", max(1, settings.eval_tokens // length)
        return ChatDataset(records, length, VALIDATION_BATCH_SIZE, 0, name, max_sequences)
    if records:
        logger.warning(f"There is no validation: no conversation has a reply in {length:,} tokens.")
    return None
