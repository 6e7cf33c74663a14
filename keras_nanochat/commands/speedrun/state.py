"""What identifies a speedrun: its checked inputs, its `speedrun.json`, and copies of it."""

import dataclasses
import hashlib
import json
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from keras_nanochat.commands.speedrun.plan import DataSizes, SpeedrunPlan
from keras_nanochat.config.commands.speedrun import SpeedrunSettings
from keras_nanochat.data.conversations import records
from keras_nanochat.data.discovery import corpus
from keras_nanochat.data.discovery.resolve import DataSource, resolve_source
from keras_nanochat.evaluation.chat_tasks import CHAT_TASKS, ChatTasks
from keras_nanochat.evaluation.core import read_bundle
from keras_nanochat.formats.keras_preset import wrap_read_errors
from keras_nanochat.run_store import fingerprint, layout, report
from keras_nanochat.run_store.layout import SPEEDRUN_BASE_DIRECTORY, SPEEDRUN_FILE
from keras_nanochat.run_store.mirror import Location
from keras_nanochat.utils.files import delete_path
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.logging import logger

DEFAULT_DATA, DEFAULT_CHAT_DATA = "ClimbMix", "upstream's conversations"  # stored values
BYTES_PER_TOKEN = 4  # between a speedrun's smallest vocabulary and its largest, on English
FORMAT_VERSION = 2
# Format 1 hashed data under another split rule, so only each stage compares it, on stored splits.
UNCOMPARED_DATA = "the user's data"
TOKENIZER_DIRECTORY = "tokenizer"
# Everything that a speedrun writes. Its own directory is also that of the fine-tuning run.
SPEEDRUN_ENTRIES = (
    *(SPEEDRUN_FILE, SPEEDRUN_BASE_DIRECTORY, TOKENIZER_DIRECTORY),
    *(layout.CHECKPOINTS_DIRECTORY, *layout.RUN_ENTRIES),
)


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
        chunks = corpus.load_split(corpus.find_corpus_splits(data, settings.text_column), "train")
        corpus_identity = corpus.compute_corpus_fingerprint(chunks)
        corpus_tokens = corpus.estimate_text_bytes(chunks) / BYTES_PER_TOKEN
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


@dataclasses.dataclass
class SpeedrunState:
    """What a speedrun has decided and completed. Checkpoints hold the progress within a stage.

    Attributes:
        identity: The flags and data hashes that must not change between invocations.
        seconds: The time spent on measuring and on each completed stage, over all invocations.
        scores: The result of each completed task.
        replies: The sample chat, by question.
        base_samples: The base model's continuations, by prompt.
        run_id: Tells this speedrun and its copies from other speedruns.
        is_copying: Whether the files of `resume_from` are still incomplete here.
    """

    identity: dict[str, Any]
    plan: SpeedrunPlan
    seconds: dict[str, float]
    scores: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    replies: dict[str, str] = dataclasses.field(default_factory=dict)
    base_samples: dict[str, str] = dataclasses.field(default_factory=dict)
    run_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    is_copying: bool = False

    def check_inputs(self, inputs: SpeedrunInputs, location: Location) -> None:
        """Raises `ValueError` unless `inputs` are those with which this speedrun started."""
        identity = dict(inputs.identity)
        for name, source in (("corpus", inputs.data), ("chat_data", inputs.chat_data)):
            if source is not None and self.identity.get(name) == UNCOMPARED_DATA:
                identity[name] = UNCOMPARED_DATA
        fingerprint.check_fingerprint(self.identity, identity, location)

    def save_json(self, location: Location) -> None:
        """Writes `speedrun.json`, and uploads all changes if `location` is in a bucket."""
        location.upload_changes()  # before the state that refers to these files
        contents = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        report.write_text(location.path / SPEEDRUN_FILE, json.dumps(contents, indent=2))
        location.upload_changes()


def _migrate_format_1(contents: dict[str, Any]) -> None:
    """Adds the values that release 0.3.0 implied. It named `scratch` after the plan's hash."""
    plan, identity = contents["plan"], contents["identity"]
    contents["run_id"] = compute_fingerprint([json.dumps(plan).encode()])
    identity["recipe"] = None
    if not plan["shards"]:
        identity["corpus"] = UNCOMPARED_DATA
    chat_source = "smoltalk" if plan["conversations"] else "mixture"
    if identity["chat_data"] != DEFAULT_CHAT_DATA:
        chat_source, identity["chat_data"] = "user", UNCOMPARED_DATA
    plan |= {"recipe": "upstream", "aspect_ratio": 64, "chat_source": chat_source}
    plan["eval_every"] = max(plan["steps"] // 8, 1)
    plan["corpus_source"] = "climbmix" if plan["shards"] else "user"


def read_state(directory: Path) -> SpeedrunState | None:
    """Returns the state of the speedrun in `directory`, or None if there is none."""
    if not (path := directory / SPEEDRUN_FILE).exists():
        return None
    with wrap_read_errors(path):
        contents = dict(json.loads(path.read_bytes()))
        if (version := contents.pop("format_version")) == 1:
            _migrate_format_1(contents)
        if version <= FORMAT_VERSION:
            return SpeedrunState(plan=SpeedrunPlan(**contents.pop("plan")), **contents)
    raise ValueError(f"{path} is in format {version}. Upgrade keras_nanochat.")


def open_state(
    inputs: SpeedrunInputs, out: Location, source: Location | None = None
) -> SpeedrunState | None:
    """Returns the state in `out`, after copying `source`, which is `resume_from`, if needed."""
    state, source_state = read_state(out.path), read_state(source.path) if source else None
    if state is None:
        out.reject_existing_entries(SPEEDRUN_ENTRIES)
    elif source_state and source_state.run_id != state.run_id:
        raise ValueError(
            f"out={out} holds another speedrun than resume_from={source}. Use a new out, or omit "
            "resume_from to continue that one."
        )
    elif not state.is_copying:
        state.check_inputs(inputs, out)
        return state
    if source is None:
        if state:
            raise ValueError(f"{out} is an incomplete copy. Pass resume_from again.")
        return None
    if source_state is None or source_state.is_copying:
        raise FileNotFoundError(
            f"There is no complete speedrun in {source}. Set resume_from to the directory that "
            "holds speedrun.json, or omit it to start a new speedrun."
        )
    source_state.check_inputs(inputs, source)
    logger.info(f"Copying the speedrun in {source}.")
    dataclasses.replace(source_state, is_copying=True).save_json(out)
    names = sorted(set(SPEEDRUN_ENTRIES) - {SPEEDRUN_FILE})
    for name in names:  # An interrupted copy may have left part of one.
        delete_path(out.path / name)
    layout.copy_entries(source.path, out.path, names)
    source_state.save_json(out)
    return source_state
