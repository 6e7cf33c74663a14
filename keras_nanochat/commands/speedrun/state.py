"""A speedrun's `speedrun.json`, and copying a speedrun to a new directory."""

import dataclasses
import json
import shutil
import uuid
from pathlib import Path
from typing import Any

from keras_nanochat.commands.speedrun.inputs import DEFAULT_CHAT_DATA, SpeedrunInputs
from keras_nanochat.commands.speedrun.plan import SpeedrunPlan
from keras_nanochat.config.commands.speedrun import SpeedrunSettings
from keras_nanochat.run_store import fingerprint, mirror, run_files
from keras_nanochat.run_store.layout import SPEEDRUN_BASE_DIRECTORY, SPEEDRUN_FILE
from keras_nanochat.utils.files import check_disk_space, write_atomically
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.logging import logger

FORMAT_VERSION = 2
TOKENIZER_DIRECTORY = "tokenizer"
# Everything that a speedrun writes, besides the fine-tuning run's `run_files.RUN_ENTRIES`.
SPEEDRUN_ENTRIES = (
    SPEEDRUN_FILE,
    SPEEDRUN_BASE_DIRECTORY,
    TOKENIZER_DIRECTORY,
    "checkpoints",
)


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

    def save_json(self, directory: Path) -> None:
        """Writes `speedrun.json`, and uploads all changes if `directory` mirrors a bucket."""
        mirror.upload_directory(directory)  # before the state that refers to these files
        contents = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        with write_atomically(directory / SPEEDRUN_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(contents, indent=2))
        mirror.upload_directory(directory)


def _migrate_format_1(contents: dict[str, Any]) -> None:
    """Adds the values that release 0.3.0 implied. It named `scratch` after the plan's hash."""
    plan = contents["plan"]
    contents["run_id"] = compute_fingerprint([json.dumps(plan).encode()])
    contents["identity"]["recipe"] = None
    chat_source = "smoltalk" if plan["conversations"] else "mixture"
    if contents["identity"]["chat_data"] != DEFAULT_CHAT_DATA:
        chat_source = "user"
    plan |= {"recipe": "upstream", "aspect_ratio": 64, "chat_source": chat_source}
    plan["corpus_source"] = "climbmix" if plan["shards"] else "user"


def read_state(directory: Path) -> SpeedrunState | None:
    """Returns the state of the speedrun in `directory`, or None if there is none."""
    if not (path := directory / SPEEDRUN_FILE).exists():
        return None
    try:
        contents = dict(json.loads(path.read_bytes()))
        if (version := contents.pop("format_version")) == 1:
            _migrate_format_1(contents)
        if version <= FORMAT_VERSION:
            return SpeedrunState(plan=SpeedrunPlan(**contents.pop("plan")), **contents)
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(
            f"{path} is truncated, or was not written by `speedrun` ({error!r:.200}). Copy it "
            "again, or use another out. Any model in that directory still loads."
        ) from error
    raise ValueError(
        f"{path} is in format {version}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade keras_nanochat."
    )


def copy_speedrun(source: Path, target: Path, state: SpeedrunState) -> None:
    """Copies a speedrun's files without their permissions, since `source` may be read-only."""
    logger.info(f"Copying the speedrun in {mirror.format_path(source)}.")
    entries = {*SPEEDRUN_ENTRIES, *run_files.RUN_ENTRIES} - {SPEEDRUN_FILE}
    names = [
        path.relative_to(source)
        for entry in sorted(entries)
        for path in (source / entry, *(source / entry).rglob("*"))
        if path.is_file()
    ]
    names = [n for n in names if not any(p.endswith((".lock", ".partial")) for p in n.parts)]
    required_bytes = sum((source / name).stat().st_size for name in names)
    required_bytes -= sum((target / n).stat().st_size for n in names if (target / n).exists())
    hint = "Free disk space, or use another out."
    check_disk_space(target, required_bytes, f"Copying {source}", hint)
    dataclasses.replace(state, is_copying=True).save_json(target)
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)
    state.save_json(target)


def open_state(
    settings: SpeedrunSettings, inputs: SpeedrunInputs, directory: Path
) -> SpeedrunState | None:
    """Returns the state in `directory`, after copying `resume_from` there if that is needed."""
    source = mirror.get_local_path(settings.resume_from) if settings.resume_from else None
    source_state = read_state(source) if source else None
    if (state := read_state(directory)) is None:
        run_files.reject_existing_entries(directory, [*SPEEDRUN_ENTRIES, *run_files.RUN_ENTRIES])
    else:
        fingerprint.check_resume_config(state.identity, inputs.identity, settings.out)
        if source_state and source_state.run_id != state.run_id:
            raise ValueError(
                f"out={settings.out} holds another speedrun than resume_from="
                f"{settings.resume_from}. Use a new out, or omit resume_from to continue that one."
            )
        if not state.is_copying:
            if source:
                logger.info(f"{settings.out} already holds this speedrun, so it continues there.")
            return state
    if source is None:
        if state:
            raise ValueError(f"{settings.out} is an incomplete copy. Pass resume_from again.")
        return None
    if source_state is None or source_state.is_copying:
        raise FileNotFoundError(
            f"There is no complete speedrun in {settings.resume_from}. Set resume_from to the "
            "directory that holds speedrun.json, or omit it to start a new speedrun."
        )
    location = mirror.format_path(source)
    fingerprint.check_resume_config(source_state.identity, inputs.identity, location)
    copy_speedrun(source, directory, source_state)
    return source_state
