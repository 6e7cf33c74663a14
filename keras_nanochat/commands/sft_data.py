"""Loads the training and validation conversations of `sft`."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from keras_nanochat.config.commands.finetuning import SFTSettings
from keras_nanochat.data.conversations import dataset
from keras_nanochat.data.conversations.records import (
    SkippedRecords,
    enumerate_conversations,
    find_conversation_splits,
    is_conversation,
    read_conversations,
)
from keras_nanochat.data.discovery.resolve import DataSource, is_source, resolve_source
from keras_nanochat.data.discovery.splits import DataSplits, select_holdout_indices
from keras_nanochat.data.readers.records import LocatedRecord
from keras_nanochat.data.tasks.tasks import find_task_files, load_task_files, read_task
from keras_nanochat.run_store.directory import RunDirectory
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils.logging import logger

type Records = list[dataset.TokenizedRecord]
type ConversationSource = DataSource | Iterable
MIXTURE_VALIDATION = {"smoltalk": None, "mmlu": 5200, "gsm8k": 420}  # in training's proportions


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
        task_directory = None if task_data is None else resolve_source(task_data)
        path, validation_path = (
            resolve_source(x) if is_source(x) else None for x in (data, val_data)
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
            has_validation = bool(splits.validation or validation)
            sft_data = self._apply_holdout(sft_data, has_validation)
        if sft_data.splits.train or sft_data.splits.validation or sft_data.splits.holdout:
            logger.info(sft_data.splits.format_summary())
        self.skipped.log_summary()
        return sft_data._replace(task_directory=task_directory)

    def _read_records(self, source: ConversationSource | None, files: Sequence[Path]) -> Records:
        if source is None or is_source(source):
            records = read_conversations(files, self.skipped)
        elif is_conversation(source):
            raise ValueError("The data is a single conversation. Wrap it in a list.")
        else:
            records = enumerate_conversations(cast(Iterable, source))
        return self._tokenize_records(records, self.sequence_length)

    def _tokenize_records(self, records: Iterable[LocatedRecord], length: int | None) -> Records:
        return dataset.tokenize_conversations(records, self.tokenizer, length, self.skipped)

    def _apply_holdout(self, data: SFTData, has_validation: bool) -> SFTData:
        """Holds out conversations if validation needs them, or if the resumed run did."""
        training, holdout = self._split_records(data.training)
        is_held_out = self.settings.eval_every > 0 and not has_validation
        if stored_splits := self.run and self.run.read_splits():
            is_held_out = bool(stored_splits["holdout"])
        if not (is_held_out and holdout):
            return data
        description = f"{len(holdout):,} of {len(data.training):,} conversations"
        splits = dataclasses.replace(data.splits, holdout=description)
        return SFTData(training, data.validation or holdout, splits)

    def _split_records(self, records: Records) -> tuple[Records, Records]:
        """Returns training and validation records. Each has a target, or the latter are empty."""
        indices = select_holdout_indices(len(records))
        usable = [i for i, record in enumerate(records) if record.has_target(self.sequence_length)]
        if indices and usable and indices.isdisjoint(usable):
            indices = {usable[i] for i in select_holdout_indices(len(usable), min_count=1)}
        if indices.issuperset(usable):
            indices = set()
        training = [record for index, record in enumerate(records) if index not in indices]
        return training, [records[index] for index in sorted(indices)]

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
