"""The `eval` command."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import keras_hub

from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.config.commands.inference import EvalSettings
from keras_nanochat.data.discovery.corpus import compute_corpus_fingerprint, load_corpus
from keras_nanochat.data.discovery.resolve import get_source_name, resolve_source
from keras_nanochat.data.pretraining_dataset import build_validation_batches
from keras_nanochat.data.readers.chunks import CorpusChunk
from keras_nanochat.data.tasks.tasks import find_task_files
from keras_nanochat.distribution.mesh import use_mesh
from keras_nanochat.evaluation.chat_tasks import CHAT_TASKS, GRADERS, ChatTasks
from keras_nanochat.evaluation.core import CoreTask, evaluate_core, read_bundle
from keras_nanochat.evaluation.likelihood import make_bpb_evaluator
from keras_nanochat.evaluation.results import EvaluationResult, format_result
from keras_nanochat.formats.keras_preset import UnsupportedModelError
from keras_nanochat.formats.run_checkpoint import RunCheckpoint
from keras_nanochat.run_store import layout, model_loading, report
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.logging import logger

TASKS = ("bpb", "core", *CHAT_TASKS, "chatcore")
DEFAULT_DATA = "default"  # in place of the hash of a benchmark that is downloaded
BPB_BATCH_SIZE = 8  # The standard error is estimated from the variance across batches.


def evaluate(
    model: model_loading.ModelSource, tasks: str | Sequence[str], **flags: Any
) -> dict[str, EvaluationResult]:
    """Scores a model, as the `eval` command does.

    Args:
        model: A model, or anything that `from_preset` loads. CORE accepts any keras-hub `CausalLM`.
        tasks: A sequence or comma-separated string of `bpb`, `core`, `arc_easy`, `arc_challenge`,
            `mmlu`, `gsm8k`, `humaneval` and `chatcore`.
        **flags: The command's flags as keywords, such as `max_per_task=100`. `data` may also be a
            DataFrame or a `datasets.Dataset`.

    Returns:
        Each task's result by name, with `score`, `standard_error`, `examples` and `partial`.

    Example:
    ```python
    with open("corpus.txt", "w") as file:
        file.writelines(f"The square of {n} is {n * n}.\\n" for n in range(2000))
    results = kn.evaluate("nanochat_demo", "bpb", data="corpus.txt", eval_tokens=1024)
    print(results["bpb"]["score"])
    ```
    """
    names = _parse_task_names(tasks)
    model_name = model_loading.get_model_name(model)
    data = flags.pop("data", None)
    flags["data"] = None if data is None else get_source_name(data)
    settings = EvalSettings(model=model_name, tasks=",".join(names), **flags)
    in_memory = isinstance(model, keras.Model)
    if in_memory and (settings.dtype or settings.step is not None):
        raise ValueError(
            f"dtype={settings.dtype!r} and step={settings.step} select how a model is loaded, but "
            "`model` is already loaded. Omit them, or pass the model's path."
        )
    path = None if data is None else resolve_source(data)
    # The data is read first, so that invalid data fails before the model loads.
    chunks = []
    if "bpb" in names:
        if path is None:
            raise ValueError("bpb needs a corpus. Pass its path as --data.")
        chunks = load_corpus(path, settings.split, settings.text_column)
    bundle = read_bundle(path) if "core" in names else []
    chat_task_names = [name for name in CHAT_TASKS if name in names]
    if "chatcore" in names:
        use_humaneval = "humaneval" in names or settings.allow_code_execution
        chat_task_names = [name for name in CHAT_TASKS if name != "humaneval" or use_humaneval]
        if not use_humaneval:
            logger.warning("HumanEval needs --allow-code-execution, so ChatCORE is partial.")
    limits = dict.fromkeys(chat_task_names, settings.max_per_task)
    chat = ChatTasks(limits, path, settings.allow_code_execution)
    sampling_names = ("max_new_tokens", "temperature", "top_k", "num_samples", "seed")
    sampling = {name: getattr(settings, name) for name in sampling_names}
    with use_mesh(None, settings.model_parallel, keep_current=in_memory):
        stored_model = model_loading.find_stored_model(settings.model)
        lm: keras.Model = model if in_memory else _load_model(settings, names)
        if names != ["core"] and not isinstance(lm, NanochatCausalLM):
            raise ValueError(f"tasks={tasks!r} needs a NanochatCausalLM. Only 'core' does not.")
        results = {}
        for name, result in itertools.chain(
            _evaluate_bits_per_byte(lm, chunks, settings) if "bpb" in names else (),
            evaluate_core(lm, bundle, settings.max_per_task) if bundle else (),
            chat.evaluate_tasks(lm, "chatcore" in names, **sampling),
        ):
            logger.info(f"{name}: {format_result(result)}")
            results[name] = result
    if stored_model:
        hashes = {name: _hash_task_data(name, path, chunks, bundle, chat) for name in results}
        entries = {name: results[name] | {"data_hash": hashes[name]} for name in results}
        store_scores(entries, settings, stored_model)
    return results


def _hash_task_data(
    name: str, path: Path | None, chunks: list[CorpusChunk], bundle: list[CoreTask], chat: ChatTasks
) -> str:
    """Returns a hash of all the data of the result `name`, however much of it was scored."""
    if path is None:
        return DEFAULT_DATA
    if name == "bpb":
        return compute_corpus_fingerprint(chunks)
    if name in (*CHAT_TASKS, "chatcore"):
        tasks = list(chat.tasks) if name == "chatcore" else [name]
        files = (file for task in tasks for file in find_task_files(task, "test", path))
        return compute_fingerprint(file.read_bytes() for file in files)
    return compute_fingerprint(repr(x).encode() for x in bundle if name in (x.label, "core"))


def _parse_task_names(tasks: str | Sequence[str]) -> list[str]:
    words = re.split(r"[,|\s]+", tasks.strip()) if isinstance(tasks, str) else tasks
    names = list(dict.fromkeys(word.lower().replace("-", "_") for word in words))
    if not names or set(names) - set(TASKS):
        raise ValueError(f"tasks={tasks!r} must be some of {', '.join(TASKS)}.")
    return names


def _load_model(settings: EvalSettings, names: list[str]) -> keras.Model:
    try:
        return model_loading.load_for_inference(settings.model, settings.dtype, settings.step)
    except UnsupportedModelError:
        if names != ["core"]:
            raise
    keras.distribution.set_distribution(None)  # The layout map matches only nanochat's weights.
    name = settings.model if "://" in settings.model else str(Path(settings.model).expanduser())
    return keras_hub.models.CausalLM.from_preset(name, dtype=settings.dtype)


def _evaluate_bits_per_byte(
    lm: NanochatCausalLM, chunks: list[CorpusChunk], settings: EvalSettings
) -> Iterator[tuple[str, EvaluationResult]]:
    max_tokens, length = settings.eval_tokens, model_loading.get_sequence_length(lm)
    if settings.max_per_task > 0:
        max_tokens = settings.max_per_task * length
    # One more sequence is read and not scored, to find out whether the split has more text.
    sequence_count = max(1, max_tokens // length)
    batches = build_validation_batches(chunks, lm, (sequence_count + 1) * length, BPB_BATCH_SIZE)
    is_partial = False
    batch_index, index = divmod(sequence_count, BPB_BATCH_SIZE)
    if batch_index < len(batches):
        unscored_weights = batches[batch_index][2][index:]
        is_partial = bool(unscored_weights.any())
        unscored_weights[:] = 0
    scored_batches = [batch for batch in batches if batch[2].any()]
    yield "bpb", make_bpb_evaluator(lm)(scored_batches) | {"partial": is_partial}


def store_scores(
    results: dict[str, EvaluationResult], settings: EvalSettings, stored_model: Path | RunCheckpoint
) -> None:
    """Stores `results` in the run that wrote `stored_model`, if its directory is writable.

    A result replaces only one with the same conditions and the same `data_hash`.
    """
    step = stored_model.step if isinstance(stored_model, RunCheckpoint) else None
    path = stored_model.directory if isinstance(stored_model, RunCheckpoint) else stored_model
    # A checkpoint in a scratch directory is outside its run directory.
    paths = path, Path(settings.model), Path(settings.model, layout.SPEEDRUN_BASE_DIRECTORY)
    directories = filter(None, map(layout.find_run_directory, paths))
    directory = next((d for d in directories if (d / layout.METRICS_FILE).is_file()), None)
    if directory is None or not os.access(directory, os.W_OK):
        return
    # A score of training has no hash. It stays in metrics.jsonl, so a wrong guess loses nothing.
    scores = {k: {"data_hash": DEFAULT_DATA} | v for k, v in report.read_scores(directory).items()}
    scores |= report.read_json(directory / layout.SCORES_FILE)
    run_flags = report.read_json(directory / layout.SETTINGS_FILE).get("settings", {})
    data, run_data = (Path(x or "").expanduser() for x in (settings.data, run_flags.get("data")))
    data_condition, named_results = f"data={data.name or DEFAULT_DATA}", {}
    for task, result in results.items():
        conditions = _list_conditions(task, settings, step)
        if task == "bpb" and settings.data and data.resolve() != run_data.resolve():
            conditions.append(data_condition)
        for condition in (data_condition, f"data_hash={result['data_hash']}"):
            stored = scores.get(_format_name(task, conditions), result)
            if stored.get("data_hash") != result["data_hash"] and condition not in conditions:
                conditions.append(condition)
        if not _can_replace(scores.get(_format_name(task, conditions), result), result):
            conditions.append(f"n={result['examples']}")
        named_results[_format_name(task, conditions)] = result
    report.add_scores(directory, named_results)


def _list_conditions(task: str, settings: EvalSettings, step: int | None) -> list[str]:
    """Returns the flags that are not at their defaults and change what `task` measures."""
    names = ["split"] if task == "bpb" else []
    if task in (*GRADERS, "chatcore"):
        names += ["max_new_tokens", "num_samples", "temperature"]
        if settings.temperature > 0:
            names += ["top_k", "seed"]
    values = {name: getattr(settings, name) for name in names}
    conditions = [f"{k}={v}" for k, v in values.items() if v != getattr(EvalSettings, k)]
    if settings.dtype == "int8":
        conditions.append("dtype=int8")
    return conditions if step is None else [*conditions, f"step={step}"]


def _format_name(task: str, conditions: list[str]) -> str:
    return f"{task} ({', '.join(conditions)})" if conditions else task


def _can_replace(stored_result: EvaluationResult, result: EvaluationResult) -> bool:
    """Returns whether `result` repeats or completes `stored_result`."""
    if stored_result["partial"] and not result["partial"]:
        return result["examples"] >= stored_result["examples"]
    return all(result[key] == stored_result[key] for key in ("examples", "partial"))
