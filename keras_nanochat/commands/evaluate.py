"""The `eval` command."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import keras_hub

from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.data.discovery.corpus import load_corpus
from keras_nanochat.config.commands.inference import EvalSettings
from keras_nanochat.data.discovery.fingerprint import compute_corpus_identity
from keras_nanochat.data.discovery.resolve import get_source_name, resolve_source
from keras_nanochat.data.pretraining_dataset import build_validation_batches
from keras_nanochat.data.readers.chunks import CorpusChunk
from keras_nanochat.data.tasks.tasks import find_task_files
from keras_nanochat.distribution.mesh import use_mesh
from keras_nanochat.evaluation.bits_per_byte import make_bpb_evaluator
from keras_nanochat.evaluation.bundle import CoreTask, read_bundle
from keras_nanochat.evaluation.chat_tasks import CHAT_TASKS, ChatTasks
from keras_nanochat.evaluation.core import evaluate_core
from keras_nanochat.evaluation.results import EvaluationResult, format_result
from keras_nanochat.formats.keras_preset import UnsupportedModelError
from keras_nanochat.run_store import model_loading, scores
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.logging import logger

TASKS = ("bpb", "core", *CHAT_TASKS, "chatcore")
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
    data_hashes = {name: _hash_task_data(name, path, chunks, bundle, chat) for name in results}
    scores.store_scores(results, data_hashes, settings, stored_model)
    return results


def _hash_task_data(
    name: str, path: Path | None, chunks: list[CorpusChunk], bundle: list[CoreTask], chat: ChatTasks
) -> str:
    """Returns a hash of all the data of the result `name`, however much of it was scored."""
    if path is None:
        return scores.DEFAULT_DATA
    if name == "bpb":
        return compute_corpus_identity(chunks)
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
