"""The training and validation problems of `rl`."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from keras_nanochat.data.conversations import records
from keras_nanochat.data.conversations.records import SkippedRecords, read_conversations
from keras_nanochat.data.discovery.data_files import CONVERSATIONS, list_files
from keras_nanochat.data.discovery.resolve import DataSource, is_source, resolve_source
from keras_nanochat.data.discovery.splits import (
    DataSplits,
    find_named_split,
    select_holdout_indices,
)
from keras_nanochat.data.tasks import tasks
from keras_nanochat.tokenizer.messages import Turn, read_fields

RL_TASK = "gsm8k"


class ProblemSet(NamedTuple):
    """The problems of a run, and their files, unless they were passed as a list."""

    train: list
    validation: list
    splits: DataSplits | None


def find_problem_splits(path: Path | None, validate: bool) -> DataSplits:
    """Returns the splits of the built-in task, or those of other files at `path`."""
    if path is None:
        train = tasks.find_task_files(RL_TASK, "train", None)
        test = tasks.find_task_files(RL_TASK, "test", None) if validate else []
        return DataSplits(train[0].parent, train, test, test)
    directories = tasks.list_task_directories(RL_TASK, path)
    if path.name == RL_TASK:
        directories.append(path)
    for directory in directories:
        if train := find_named_split(directory, "train"):
            test, validation = (find_named_split(directory, s) for s in ("test", "validation"))
            return DataSplits(path, train, test or validation, test, validation if test else [])
    return records.find_conversation_splits(path)


def load_problems(
    path: Path | None,
    validate: bool,
    skipped: SkippedRecords | None = None,
    splits: DataSplits | None = None,
) -> ProblemSet:
    """Returns the training problems, the validation problems if `validate`, and their files."""
    splits = splits or find_problem_splits(path, validate)
    problems = tasks.load_task_files(RL_TASK, splits.train, skipped)
    if not validate:
        return ProblemSet(problems, [], splits)
    if splits.validation:
        validation = tasks.load_task_files(RL_TASK, splits.validation, skipped)
        return ProblemSet(problems, validation, splits)
    # Questions are held out, and not records, so that a duplicate cannot be in both splits.
    keys = [str(problem["messages"][0]["content"]) for problem in problems]
    questions = list(dict.fromkeys(keys))
    if len(questions) < 2:
        raise ValueError(
            f"data={path} has one distinct problem, so none can be held out for validation. Add "
            "problems or a validation file, or set eval_every=-1."
        )
    holdout = {questions[index] for index in select_holdout_indices(len(questions), min_count=1)}
    train = [problem for problem, key in zip(problems, keys, strict=True) if key not in holdout]
    validation = [problem for problem, key in zip(problems, keys, strict=True) if key in holdout]
    description = f"{len(validation):,} of {len(problems):,} problems"
    return ProblemSet(train, validation, dataclasses.replace(splits, holdout=description))


def parse_prompt(problem: object) -> Sequence[Turn]:
    """Returns the turns of a text or a conversation, without its last reply."""
    record = [{"role": "user", "content": problem}] if isinstance(problem, str) else problem
    if isinstance(record, Mapping) and not any(name in record for name in records.MESSAGE_FIELDS):
        # A reference answer is for the reward function, and may have any type.
        record = {k: v for k, v in read_fields(record).items() if k not in records.REPLY_FIELDS}
    if (conversation := records.parse_conversation(record, requires_reply=False)) is None:
        raise ValueError("It is empty.")
    turns = conversation.add_system_text(conversation.turns)
    if not (prompt := turns[:-1] if turns and turns[-1].role == "assistant" else turns):
        raise ValueError("It has no message to reply to.")
    return prompt


def load_prompts(
    problems: Iterable | DataSource,
    validate: bool,
    skipped: SkippedRecords,
    splits: DataSplits | None = None,
) -> ProblemSet:
    """Returns the valid problems of a list or a source, unchanged, for a user's reward function."""
    if not is_source(problems):
        return ProblemSet(load_validation_problems(problems, False, skipped), [], None)
    splits = splits or records.find_conversation_splits(resolve_source(problems))
    train, validation = (
        [x for _, x in skipped.parse_records(read_conversations(files, skipped), _check_prompt)]
        for files in (splits.train, splits.validation if validate else [])
    )
    return ProblemSet(train, validation, splits)


def load_validation_problems(
    problems: Iterable | DataSource, is_gsm8k: bool, skipped: SkippedRecords
) -> list:
    """Returns the valid problems of a list, or of all the files of a source."""
    if is_source(problems):
        rows = read_conversations(list_files(resolve_source(problems), CONVERSATIONS), skipped)
    else:
        rows = ((f"Problem {index}", x) for index, x in enumerate(cast(Iterable, problems)))
    parse = functools.partial(tasks.parse_problem, RL_TASK) if is_gsm8k else _check_prompt
    return [problem for _, problem in skipped.parse_records(rows, parse)]


def _check_prompt(problem: object) -> object:
    parse_prompt(problem)
    return problem
