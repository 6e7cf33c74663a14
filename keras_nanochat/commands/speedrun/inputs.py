"""Checking a speedrun's data before any training, and estimating its size."""

import hashlib
import json
from typing import Any, NamedTuple

from keras_nanochat.commands.speedrun.plan import DataSizes, SpeedrunPlan
from keras_nanochat.config.commands.speedrun import SpeedrunSettings
from keras_nanochat.data.conversations import records
from keras_nanochat.data.discovery.corpus import estimate_text_bytes, find_corpus_splits, load_split
from keras_nanochat.data.discovery.fingerprint import compute_corpus_fingerprint
from keras_nanochat.data.discovery.resolve import DataSource, resolve_source
from keras_nanochat.evaluation.bundle import read_bundle
from keras_nanochat.evaluation.chat_tasks import CHAT_TASKS, ChatTasks

DEFAULT_DATA, DEFAULT_CHAT_DATA = "ClimbMix", "upstream's conversations"  # stored values
BYTES_PER_TOKEN = 4  # between a speedrun's smallest vocabulary and its largest, on English


class SpeedrunInputs(NamedTuple):
    """The user's data, its estimated size, and the values that must not change on resume."""

    data: DataSource | None
    chat_data: DataSource | None
    sizes: DataSizes
    identity: dict[str, Any]


def read_inputs(
    settings: SpeedrunSettings, data: DataSource | None, chat_data: DataSource | None
) -> SpeedrunInputs:
    """Raises `ValueError` for invalid conversations now, and not after hours of pretraining."""
    corpus_identity, chat_identity = DEFAULT_DATA, DEFAULT_CHAT_DATA
    corpus_tokens = chat_tokens = None
    if data is not None:
        chunks = load_split(find_corpus_splits(data, settings.text_column), "train")
        corpus_identity = compute_corpus_fingerprint(chunks)
        corpus_tokens = estimate_text_bytes(chunks) / BYTES_PER_TOKEN
    if chat_data is not None:
        records.check_conversations(chat_data, settings.skip_invalid)
        files = records.find_conversation_splits(resolve_source(chat_data)).train
        digest, byte_count = hashlib.sha256(), 0
        for _, record in records.read_conversations(files, records.SkippedRecords(True)):
            text = json.dumps(record, ensure_ascii=False, default=str).encode(errors="replace")
            digest.update(text)
            byte_count += len(text)
        chat_identity, chat_tokens = digest.hexdigest()[:16], byte_count / BYTES_PER_TOKEN
    identity: dict[str, Any] = {
        "budget in seconds": settings.budget_seconds,
        "depth": settings.depth,
        "recipe": settings.recipe,
    }
    identity |= {"seed": settings.seed, "corpus": corpus_identity, "chat_data": chat_identity}
    return SpeedrunInputs(data, chat_data, DataSizes(corpus_tokens, chat_tokens), identity)


def list_tasks(settings: SpeedrunSettings, plan: SpeedrunPlan) -> list[str]:
    """Returns the tasks that `settings` names, or else the plan's."""
    return plan.tasks if (tasks := settings.list_named_tasks()) is None else tasks


def check_task_data(settings: SpeedrunSettings, tasks: list[str]) -> None:
    """Reads or downloads each task's data, so that an error in it is raised before training."""
    if "core" in tasks:
        read_bundle(settings.core_data)
    names = [n for n in CHAT_TASKS if n in tasks or ("chatcore" in tasks and n != "humaneval")]
    task_data = settings.task_data and resolve_source(settings.task_data)
    ChatTasks(dict.fromkeys(names, 1), task_data, allow_code_execution=False)
