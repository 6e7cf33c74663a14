"""DCLM's CORE score (arXiv:2406.11794), with upstream's tasks, prompts and examples."""

import csv
import itertools
import os
import random
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pooch
import yaml
from keras_hub.models import CausalLM

from keras_nanochat.data.discovery.resolve import resolve_source
from keras_nanochat.data.readers.records import read_records
from keras_nanochat.evaluation import likelihood, results
from keras_nanochat.evaluation.likelihood import ScoringRequest, get_common_prefix_length
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer, convert_to_python
from keras_nanochat.utils import downloads
from keras_nanochat.utils.files import get_cache_directory
from keras_nanochat.utils.processes import prefetch_map

BUNDLE_URL = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip"
SHUFFLE_SEED = 1337  # upstream's, so that the first N examples match upstream's
REQUIRED_FIELDS = {
    "multiple_choice": {"query", "choices", "gold"},
    "schema": {"context_options", "continuation", "gold"},
    "language_modeling": {"context", "continuation"},
}
CORE_TASK_COUNT = 22
SHOTS_SEED = 1234
EXAMPLE_BATCH_SIZE = 1024  # the number of examples that are tokenized and sorted together


class CoreTask(NamedTuple):
    """One task of the bundle, with its examples in upstream's order."""

    label: str
    task_type: str
    shot_count: int
    delimiter: str
    baseline: float
    examples: list[dict[str, Any]]


def _download_archive(directory: str) -> str:
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=downloads.TIMEOUT_SECONDS)
    # pooch logs the URL, and the SHA256 hash because no known hash is pinned.
    return pooch.retrieve(BUNDLE_URL, None, "bundle.zip", directory, downloader=downloader)


def _download_bundle() -> Path:
    directory = get_cache_directory() / "core"
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as staging_directory:
            unpacked = Path(staging_directory, "core")
            downloads.retry_download(
                lambda: shutil.unpack_archive(_download_archive(staging_directory), unpacked),
                BUNDLE_URL,
                "Check the connection, or pass the directory of an unpacked bundle.",
            )
            if not directory.exists():  # Another process may have finished first.
                unpacked.rename(directory)
    return directory


def read_bundle(path: str | os.PathLike | None = None) -> list[CoreTask]:
    """Returns the tasks of the bundle in or under `path`. If None, downloads upstream's bundle."""
    root = _download_bundle() if path is None else resolve_source(path)
    patterns = ("core.yaml", "*/core.yaml", "*/*/core.yaml")
    candidates = (path for pattern in patterns for path in sorted(root.glob(pattern)))
    if (config_path := root if root.suffix == ".yaml" else next(candidates, None)) is None:
        hint = "Pass an unpacked eval bundle, or omit the directory to download upstream's."
        raise FileNotFoundError(f"There is no core.yaml in {root}. {hint}")
    directory, tasks = config_path.parent, []
    try:
        with (directory / "eval_meta_data.csv").open(encoding="utf-8-sig", newline="") as file:
            baselines = {row["Eval Task"]: row["Random baseline"] for row in csv.DictReader(file)}
        for entry in yaml.safe_load(config_path.read_bytes())["icl_tasks"]:
            label, task_type = entry["label"], entry["icl_task_type"]
            shot_count, baseline = entry["num_fewshot"][0], float(baselines[label]) / 100
            delimiter = entry.get("continuation_delimiter", " ")
            examples = _read_examples(directory / "eval_data" / entry["dataset_uri"], task_type)
            tasks.append(CoreTask(label, task_type, shot_count, delimiter, baseline, examples))
    except (LookupError, TypeError, yaml.YAMLError) as error:
        raise ValueError(f"{config_path} is invalid ({error!r}). Unpack it again.") from None
    return tasks


def _read_examples(path: Path, task_type: str) -> list[dict[str, Any]]:
    examples, fields = [], REQUIRED_FIELDS[task_type]
    for location, example in read_records(path):
        if not isinstance(example, dict) or fields - example.keys():
            raise ValueError(f"{location}, needs the fields {sorted(fields)}. Fix or remove it.")
        if "gold" in fields:
            options = example["choices" if task_type == "multiple_choice" else "context_options"]
            if type(gold := example["gold"]) is not int or not 0 <= gold < len(options):
                message = f"has {gold=}, which must be an integer from 0 to {len(options) - 1}."
                raise ValueError(f"{location}, {message}")
        examples.append(example)
    if not examples:
        raise ValueError(f"{path} is empty. Unpack the bundle again.")
    random.Random(SHUFFLE_SEED).shuffle(examples)
    return examples


def _render_options(task: CoreTask, example: dict[str, Any]) -> list[str]:
    """Returns one text for each option of `example`."""
    if task.task_type == "multiple_choice":
        return [f"{example['query']}{task.delimiter}{choice}" for choice in example["choices"]]
    is_schema = task.task_type == "schema"
    contexts = example["context_options"] if is_schema else [example["context"].strip()]
    return [f"{context}{task.delimiter}{example['continuation']}" for context in contexts]


def _build_requests(
    task: CoreTask, index: int, example_count: int, encode: Callable[[str], list]
) -> list[ScoringRequest]:
    """Few-shot examples come from the first `example_count`, extended if there are too few."""
    is_language_modeling, example = task.task_type == "language_modeling", task.examples[index]
    candidate_count = min(max(example_count, task.shot_count + 1), len(task.examples)) - 1
    rng, prefix = random.Random(SHOTS_SEED + index), ""
    for shot_index in rng.sample(range(candidate_count), min(task.shot_count, candidate_count)):
        shot = task.examples[shot_index + (shot_index >= index)]
        prefix += _render_options(task, shot)[0 if is_language_modeling else shot["gold"]] + "\n\n"
    prompts = sequences = [encode(prefix + text) for text in _render_options(task, example)]
    if task.task_type == "schema":
        suffix_length = max(1, get_common_prefix_length([ids[:0:-1] for ids in sequences]))
        return [ScoringRequest(ids, len(ids) - suffix_length) for ids in sequences]
    if is_language_modeling:
        context = f"{prefix}{example['context'].strip()}{task.delimiter}".strip()
        prompts = [*sequences, encode(context)]
    # At least one token of each option is scored, even if the option is a prefix of another.
    start = min(get_common_prefix_length(prompts), *(len(ids) - 1 for ids in sequences))
    return [ScoringRequest(ids, max(1, start)) for ids in sequences]


def _make_encoder(lm: CausalLM) -> Callable[[str], list[int]]:
    if lm.preprocessor is None:
        raise ValueError("CORE needs a model with a `preprocessor`, to tokenize its prompts.")
    tokenizer = lm.preprocessor.tokenizer
    start = getattr(tokenizer, "start_token_id", None)
    encode = tokenizer.encode if isinstance(tokenizer, NanochatTokenizer) else tokenizer
    return lambda text: [*([] if start is None else [start]), *convert_to_python(encode(text))]


def score_task_examples(
    lm: CausalLM, task: CoreTask, max_examples: int = -1, dtype: str | None = None
) -> Iterator[tuple[list[ScoringRequest], list[likelihood.ScoringResult], bool]]:
    """Yields (requests, results, is_correct) for the first `max_examples` examples, or for all."""
    example_count = len(task.examples[:max_examples] if max_examples > 0 else task.examples)
    encode, examples = _make_encoder(lm), iter(task.examples)

    def build_batch(indices: Sequence[int]) -> list[list[ScoringRequest]]:
        return [_build_requests(task, index, example_count, encode) for index in indices]

    index_batches = itertools.batched(range(example_count), EXAMPLE_BATCH_SIZE)
    for batch in prefetch_map(build_batch, index_batches, prefetch_count=1):
        batch_scores = likelihood.score_continuations(lm, batch, dtype)
        for requests, scores in zip(batch, batch_scores, strict=True):
            example, best_index = next(examples), int(np.argmin([x.loss for x in scores]))
            if task.task_type == "language_modeling":
                yield requests, scores, scores[0].greedy
            else:
                yield requests, scores, best_index == example["gold"]


def evaluate_core(
    lm: CausalLM, tasks: Sequence[CoreTask], max_examples: int = -1, dtype: str | None = None
) -> Iterator[tuple[str, results.EvaluationResult]]:
    """Yields each task's result as `core/LABEL`, and then their centered mean as `core`."""
    task_results = []
    for task in tasks:
        outcomes = [outcome for *_, outcome in score_task_examples(lm, task, max_examples, dtype)]
        is_partial = len(outcomes) < len(task.examples)
        task_results.append(results.compute_accuracy(outcomes, task.baseline, is_partial))
        yield f"core/{task.label}", task_results[-1]
    yield "core", results.compute_centered_mean(task_results, CORE_TASK_COUNT)
