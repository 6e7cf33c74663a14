"""Loads upstream's chat task datasets as conversations, from the Hub or from local files."""

import fnmatch
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import numpy as np

from keras_nanochat.data.conversations.records import SkippedRecords, read_conversations
from keras_nanochat.data.discovery.splits import find_named_split, format_names
from keras_nanochat.data.readers.records import LocatedRecord
from keras_nanochat.data.tasks.gsm8k import normalize_answer, parse_tool_calls
from keras_nanochat.tokenizer.messages import format_value, read_fields
from keras_nanochat.utils.downloads import retry_download

SHUFFLE_SEED = 42  # Upstream's seed, so that the first N problems match upstream's.
type Problem = dict[str, Any]  # `messages`, and the task-specific fields that grading requires.


def _build_conversation(
    question: str, reply: str | list[dict[str, str]], **fields: object
) -> Problem:
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return {"messages": turns, **fields}


def _build_multiple_choice(
    question: str, letters: Sequence[str], choices: list, answer: str
) -> Problem:
    """Builds a problem with upstream's prompt template, on which its models were trained."""
    if answer not in letters:
        raise ValueError(f"the answer {answer!r} is not one of {letters}")
    if isinstance(choices, str) or len(choices) < 2 or not isinstance(question, str):
        raise ValueError("it needs a string as its question, and a list of at least two choices")
    options = "".join(f"- {text}={letter}\n" for letter, text in zip(letters, choices, strict=True))
    request = "Respond only with the letter of the correct answer."
    prompt = f"Multiple Choice question: {question}\n{options}\n{request}"
    return _build_conversation(prompt, answer, letters=list(letters))


def _convert_arc(row: dict) -> Problem:
    letters, choices = row["choices"]["label"], row["choices"]["text"]
    return _build_multiple_choice(row["question"], letters, choices, row["answerKey"])


def _convert_mmlu(row: dict) -> Problem:
    letters = tuple("ABCD")
    # An index is looked up by key, because -1 marks a hidden answer and must not select the last.
    answer = dict(enumerate(letters)).get(row["answer"], row["answer"])
    return _build_multiple_choice(row["question"], letters, row["choices"], answer)


def _convert_gsm8k(row: dict) -> Problem:
    fields = read_fields(row)
    if "messages" in fields and "question" not in fields:  # a problem that is already converted
        return row | {"answer": normalize_answer(row["answer"])}
    if missing := [name for name in ("question", "answer") if fields.get(name) in (None, "")]:
        raise ValueError(f"it has no {missing[0]}")
    question, answer = format_value(fields["question"]), normalize_answer(fields["answer"])
    return _build_conversation(question, parse_tool_calls(answer), answer=answer)


def _convert_humaneval(row: dict) -> Problem:
    solution = f"{row['prompt']}\n{row['canonical_solution']}"
    return _build_conversation(
        row["prompt"], solution, test=row["test"], entry_point=row["entry_point"]
    )


class TaskSource(NamedTuple):
    """A dataset's location on the Hub, and the function that converts a row to a problem."""

    repository: str
    subdirectory: str
    convert: Callable[[dict], Problem]


TASK_SOURCES = {
    "arc_easy": TaskSource("allenai/ai2_arc", "ARC-Easy", _convert_arc),
    "arc_challenge": TaskSource("allenai/ai2_arc", "ARC-Challenge", _convert_arc),
    "mmlu": TaskSource("cais/mmlu", "all", _convert_mmlu),
    "gsm8k": TaskSource("openai/gsm8k", "main", _convert_gsm8k),
    "humaneval": TaskSource("openai/openai_humaneval", "openai_humaneval", _convert_humaneval),
    "smoltalk": TaskSource(
        "HuggingFaceTB/smol-smoltalk", "data", lambda r: {"messages": r["messages"]}
    ),
}


def list_task_directories(name: str, root: Path) -> list[Path]:
    """Returns the subdirectories of `root` that may contain a local copy of the task `name`."""
    return [root / name, root / "tasks" / name, root / TASK_SOURCES[name].subdirectory]


def _fetch_task[Result](name: str, split: str, request: Callable[..., Result]) -> Result:
    """Calls a function of huggingface_hub on the task's repository, with retries."""
    repository = TASK_SOURCES[name].repository
    hint = f"Check the network connection, or pass a local directory with {name}/{split}.jsonl."
    return retry_download(lambda: request(repository, repo_type="dataset"), repository, hint)


def stream_task(name: str, split: str) -> Iterator[Problem]:
    """Yields the problems of a split on the Hub in order, and downloads each shard when needed."""
    source = TASK_SOURCES[name]
    paths = _fetch_task(name, split, huggingface_hub.list_repo_files)
    for path in sorted(fnmatch.filter(paths, f"{source.subdirectory}/{split}-*")):
        request = functools.partial(huggingface_hub.hf_hub_download, filename=path)
        file = _fetch_task(name, split, request)
        yield from (problem for _, problem in read_task(name, [Path(file)]))


def find_task_files(name: str, split: str, data: str | os.PathLike | None) -> list[Path]:
    """Returns the files of one split of a task, from `data` or else from the Hub."""
    source = TASK_SOURCES[name]
    if data is None:
        pattern = f"{source.subdirectory}/{split}-*"
        request = functools.partial(huggingface_hub.snapshot_download, allow_patterns=pattern)
        directories = [Path(_fetch_task(name, split, request), source.subdirectory)]
    elif (root := Path(data).expanduser()).is_file():
        return [root]
    else:
        # A directory named after another task is excluded, even if its fields are compatible.
        root_candidates = [root] if root.name == name or root.name not in TASK_SOURCES else []
        directories = [*list_task_directories(name, root), *root_candidates]
    for directory in directories:
        if files := find_named_split(directory, split):
            return files
    raise FileNotFoundError(
        f"There is no {split} split of {name} in {data or source.repository}. Expected "
        f"{directories[0] / split}.jsonl, or a parquet file with that stem."
    )


def read_task(
    name: str, files: Sequence[Path], skipped: SkippedRecords | None = None
) -> Iterator[LocatedRecord]:
    """Yields `(location, problem)` for each record in `files`, or reports it to `skipped`."""
    skipped = skipped or SkippedRecords()
    records = read_conversations(files, skipped)
    return skipped.parse_records(records, functools.partial(parse_problem, name))


def parse_problem(name: str, row: object) -> Problem | None:
    """Converts `row` to a problem of the task `name`, or returns None if it is empty."""
    source = TASK_SOURCES[name]
    try:
        if row is not None and not isinstance(row, Mapping):
            raise TypeError("it is not an object")
        if row is None or all(value in (None, "") for value in row.values()):
            return None
        return source.convert(dict(row))
    except (LookupError, TypeError, ValueError) as error:
        reason = f"it has no field {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"It is not a problem of {name}: {reason}. See {source.repository} for the format."
        ) from None


def load_task_files(
    name: str, files: Sequence[Path], skipped: SkippedRecords | None = None
) -> list[Problem]:
    """Returns the problems in `files`, in upstream's shuffled order."""
    if not (problems := [problem for _, problem in read_task(name, files, skipped)]):
        raise ValueError(
            f"A split of {name} is empty: there are no problems in {format_names(files, None)}. "
            "Copy it again."
        )
    order = np.random.default_rng(SHUFFLE_SEED).permutation(len(problems))
    return [problems[index] for index in order]


def load_task(
    name: str, split: str, data: str | os.PathLike | None = None, max_examples: int = -1
) -> tuple[list[Problem], bool]:
    """Returns up to `max_examples` shuffled problems, and whether any were omitted."""
    problems = load_task_files(name, find_task_files(name, split, data))
    selected_problems = problems[:max_examples] if max_examples > 0 else problems
    return selected_problems, len(selected_problems) < len(problems)
