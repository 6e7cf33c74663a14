"""A run's fingerprint: the values that determine its result, by name.

Checkpoints and the finished model store it. Resuming, `sweep` and `compare` decide by it whether
two runs are the same. Stored runs depend on the keys, and on the inputs of each hash.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras import ops

from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.config.architecture import ARCHITECTURE_FIELDS, Architecture
from keras_nanochat.config.recipe import Recipe, UpdateOptions, get_named_defaults
from keras_nanochat.data.dataset import BatchDataset
from keras_nanochat.formats.keras_preset import read_json
from keras_nanochat.model.extensions import serialization
from keras_nanochat.run_store import layout
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils import hashing
from keras_nanochat.utils.logging import logger

type Fingerprint = Mapping[str, Any]
# A run keeps the version that it started with: 1 for release 0.2.0, and 2 for 0.3.0.
VERSION_KEY, VERSION = "fingerprint version", 3
INITIAL_MODEL_KEY, FINAL_MODEL_KEY = "initial model identity", "final model"
COUNTS_KEY, RUN_ID_KEY = "input counts identity", "run_id"
METADATA_KEYS = {VERSION_KEY, FINAL_MODEL_KEY, COUNTS_KEY, RUN_ID_KEY}  # stored, and never compared
RESUMABLE_KEYS = {"validation data", "total steps"}  # These may change when a run resumes.
UNRECORDED = "unrecorded"  # the hash of an argument that an older run had, and hashed only in part

# A field that an older run lacks had its present default, unless this gives another value.
OLD_FIELD_VALUES = {"scale_smear_lr": False}
OLD_FAST_RECIPE = {
    "small_batch_exponent": 0.25,
    "batch_scale": 0.5,
    "lookahead": 0.3,
    "adamw_warmdown_scale": 0.5,
}


def migrate_fingerprint(stored: Fingerprint) -> dict[str, Any]:
    """Returns a stored fingerprint with the values that its release implied and did not store."""
    version = stored.get(VERSION_KEY) or (2 if INITIAL_MODEL_KEY in stored else 1)
    implied: dict[str, Any] = {VERSION_KEY: version}
    if "updates" in stored:  # An older finished run stored only its command's flags.
        fields = dataclasses.fields(Architecture)
        implied |= {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
        implied |= dict.fromkeys(("optimizer update_options", "optimizer parameter_groups"))
    if "stage" not in stored or "updates" in stored:
        implied |= dataclasses.asdict(Recipe()) | OLD_FIELD_VALUES
    if version < VERSION and "depth" in stored:  # a run of `pretrain`
        implied |= dict.fromkeys(("model", "backbone", "init_lr_frac", "architecture flags"))
        for name in ("loss", "optimizer", "parameter_groups"):
            implied[f"{name} code"] = stored.get(f"{name} argument") and UNRECORDED
    migrated = implied | dict(stored)
    if options := stored.get("optimizer update_options"):
        migrated["optimizer update_options"] = dataclasses.asdict(UpdateOptions(**options))
    return migrated


def get_flag_defaults(saved: Fingerprint, recipe: str, depth: int) -> dict[str, Any]:
    """Returns `get_named_defaults` as it was in the release that started the run `saved`."""
    if saved.get(VERSION_KEY, VERSION) == VERSION:
        return get_named_defaults(recipe, depth)
    return OLD_FIELD_VALUES | (OLD_FAST_RECIPE if recipe == "fast" else {})


def read_checkpoint_fingerprint(checkpoint: Path | None) -> dict[str, Any]:
    """Returns the fingerprint in `checkpoint`, or {} if `checkpoint` is None."""
    if checkpoint is None:
        return {}
    marker = layout.read_marker(checkpoint)  # Release 0.3.0 stored the id beside the settings.
    return migrate_fingerprint({RUN_ID_KEY: marker.get(RUN_ID_KEY)} | marker["settings"])


def read_fingerprint(directory: Path) -> dict[str, Any]:
    """Returns the fingerprint of the run in `directory`, or {} if the run has saved nothing."""
    if not layout.is_finished(directory):
        checkpoint = layout.find_latest_checkpoint([directory / layout.CHECKPOINTS_DIRECTORY])
        return read_checkpoint_fingerprint(checkpoint)
    return migrate_fingerprint(read_json(directory / layout.MODEL_DIRECTORY / layout.TRAINING_FILE))


def _is_unidentified(name: str, value: object) -> bool:
    return name.endswith(" code") and str(value).startswith(hashing.UNIDENTIFIED)


def find_differences(first: Fingerprint, second: Fingerprint) -> list[str]:
    """Returns the keys whose values differ. Code that could not be identified always differs.

    A missing key counts as None, except in an older run, whose release did not record it.
    """
    differences = []
    for key in {**first, **second}:
        values = [json.loads(json.dumps(x.get(key))) for x in (first, second)]
        is_unknown = any(key not in x and x.get(VERSION_KEY) != VERSION for x in (first, second))
        if key in METADATA_KEYS or is_unknown or (UNRECORDED in values and None not in values):
            continue
        if values[0] != values[1] or _is_unidentified(key, values[0]):
            differences.append(key)
    return differences


def check_fingerprint(saved: Fingerprint, current: Fingerprint, location: object) -> None:
    """Raises `ValueError` that names each value of `current` that differs from `saved`."""
    compared_keys = current.keys() - RESUMABLE_KEYS
    changed = [key for key in find_differences(saved, current) if key in compared_keys]
    if not changed:
        return
    changes = "; ".join(f"{key} was {saved.get(key)!r} and is {current[key]!r}" for key in changed)
    message = (
        f"The run in {location} has other settings: {changes}. Restore them to resume it, or use "
        "another directory for a new run."
    )
    if "data" in changed and saved.get(VERSION_KEY) == 1:
        message += (
            " If the files are unchanged, release 0.2.0 read them into other splits or batches, so "
            "the run cannot resume exactly, and may have trained on test data. Its weights still "
            "load: pass its directory as MODEL to `pretrain --model`, `sft`, `rl` or `from_preset`."
        )
    raise ValueError(message)


def log_unidentified_code(current: Fingerprint) -> None:
    """Warns of the user's code in `current` that a later resume cannot compare."""
    for key, value in current.items():
        if _is_unidentified(key, value):
            logger.warning(
                f"The {key} is {value}, so this run equals no other and cannot be resumed. Keep "
                "that object in a class whose `__getstate__` omits it."
            )


def compute_tokenizer_hash(tokenizer: NanochatTokenizer) -> str:
    """Returns a short hash of everything that determines the token ids of a text."""
    names = (tokenizer.split_pattern, *tokenizer.special_token_names)
    return hashing.compute_fingerprint([*tokenizer.get_ordinary_tokens(), *map(str.encode, names)])


def compute_model_hash(lm: NanochatCausalLM) -> str:
    """Returns the backbone's class and a hash of its weights, without random initial values."""
    name = type(lm.backbone).__name__
    if lm.backbone.is_untrained():
        return f"{name}, untrained"
    # A sum of bit patterns modulo 2**32 is exact in any order, and so on any backend and mesh.
    weights = (weight for weight in lm.backbone.weights if weight.name != "lora_kernel_a")
    sums = (ops.sum(ops.view(ops.cast(weight, "float32"), "int32")) for weight in weights)
    checksums = (int(ops.convert_to_numpy(total)) % 2**32 for total in sums)
    return f"{name}, {hashing.compute_fingerprint(b'%d' % checksum for checksum in checksums)}"


def is_trained_by(lm: NanochatCausalLM, saved: Fingerprint) -> bool:
    """Returns whether the run `saved` has changed `lm`, as when a notebook repeats its call."""
    if FINAL_MODEL_KEY in saved:
        return saved[FINAL_MODEL_KEY] == compute_model_hash(lm)
    return INITIAL_MODEL_KEY in saved and saved[INITIAL_MODEL_KEY] == lm.initial_model_hash


def build_model_fingerprint(lm: NanochatCausalLM, saved: Fingerprint) -> dict[str, Any]:
    """Returns the values that identify the model from which `sft` or `rl` starts."""
    if is_trained_by(lm, saved):
        hashes = {key: saved.get(key) for key in ("model", "model identity")}
    else:  # Release 0.2.0 stored only "model", a hash of each weight's maximum.
        maxima = (float(ops.convert_to_numpy(ops.max(weight))) for weight in lm.backbone.weights)
        maxima_hash = hashing.compute_fingerprint(repr(maximum).encode() for maximum in maxima)
        hashes = {"model": maxima_hash, "model identity": compute_model_hash(lm)}
    return hashes | {
        "tokenizer identity": compute_tokenizer_hash(lm.tokenizer),
        "backbone code": hashing.compute_code_hash(type(lm.backbone)),
    }


def build_fit_fingerprint(
    lm: NanochatCausalLM, dataset: BatchDataset, steps: int, saved: Fingerprint
) -> dict[str, Any]:
    """Returns the fingerprint of a call of `fit`, which may continue the run `saved`."""
    optimizer_config = {"update_options": None, "parameter_groups": None}
    optimizer_config |= lm.optimizer.get_config()
    common = {
        VERSION_KEY: saved.get(VERSION_KEY, VERSION),
        **{f"optimizer {name}": x for name, x in optimizer_config.items() if name != "name"},
        "optimizer": type(lm.optimizer).__name__,
        "optimizer code": hashing.compute_code_hash(type(lm.optimizer)),
        "trainable weights": len(lm.trainable_weights),
        "updates": steps,
        "tokenizer identity": lm.preprocessor and compute_tokenizer_hash(lm.tokenizer),
    }
    if not isinstance(lm, NanochatCausalLM):  # a model from `convert`
        return common | lm.get_resume_config() | dict(dataset.get_resume_config())
    objective, is_repeated = lm.trainer_state.objective, is_trained_by(lm, saved)
    known_keys = (*ARCHITECTURE_FIELDS, *serialization.STATE_KEYS, *serialization.KERAS_KEYS)
    arguments = {k: v for k, v in lm.backbone.get_config().items() if k not in known_keys}
    arguments_json = json.dumps(
        arguments, default=lambda x: getattr(x, "__name__", type(x).__name__)
    )
    return common | {
        **dataclasses.asdict(lm.backbone.architecture),
        **dataclasses.asdict(lm.recipe),
        "precision": lm.planner.select_dtype()[0],
        INITIAL_MODEL_KEY: saved[INITIAL_MODEL_KEY] if is_repeated else compute_model_hash(lm),
        layout.SUBCLASS_ARGUMENTS_KEY: json.loads(arguments_json),
        "backbone code": hashing.compute_code_hash(type(lm.backbone)),
        "backbone arguments code": hashing.compute_code_hash(arguments or None),
        "loss code": hashing.compute_code_hash(objective.loss, ignored=[lm, lm.backbone]),
        **objective.get_resume_config(),
        **dataset.get_resume_config(),
    }
