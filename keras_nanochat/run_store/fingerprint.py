"""The values that identify a run, and the check that a stored run is the same one."""

import dataclasses
import json
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import keras
from keras import ops

from keras_nanochat.config.architecture import ARCHITECTURE_FIELDS, Architecture
from keras_nanochat.config.recipe import Recipe
from keras_nanochat.data.dataset import BatchDataset
from keras_nanochat.model.extensions import serialization
from keras_nanochat.run_store.layout import SUBCLASS_ARGUMENTS_KEY
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils.hashing import compute_fingerprint

# Release 0.2.0 stored no key with this suffix, so such a key is compared only if it was stored.
IDENTITY_SUFFIX = " identity"
INITIAL_MODEL_KEY = "initial model" + IDENTITY_SUFFIX
# A run that was stored before a field existed had the field's default.
FIELD_DEFAULTS = {
    field.name: field.default
    for field in (*dataclasses.fields(Architecture), *dataclasses.fields(Recipe))
    if field.default is not dataclasses.MISSING
}

# Training changes a model's identity. These are the ones that it had at the start of its runs.
_initial_identities: weakref.WeakKeyDictionary[keras.Model, set[str]] = weakref.WeakKeyDictionary()


def compute_weights_fingerprint(weights: Iterable[keras.Variable]) -> str:
    """Returns a short hash of the weights' maxima, which are the same on any backend and mesh."""
    maxima = (ops.convert_to_numpy(ops.max(weight)) for weight in weights)
    return compute_fingerprint(repr(float(maximum)).encode() for maximum in maxima)


def compute_tokenizer_identity(tokenizer: NanochatTokenizer) -> str:
    """Returns a short hash of everything that determines the token ids of a text."""
    names = (tokenizer.split_pattern, *tokenizer.special_token_names)
    return compute_fingerprint([*tokenizer.get_ordinary_tokens(), *map(str.encode, names)])


def compute_model_identity(lm: keras.Model) -> str:
    """Returns the backbone's class and a hash of its weights, without random initial values."""
    name = type(lm.backbone).__name__
    if lm.backbone.is_untrained():
        return f"{name}, untrained"
    # A sum of bit patterns modulo 2**32 is exact in any order, and so on any backend and mesh.
    weights = (weight for weight in lm.backbone.weights if weight.name != "lora_kernel_a")
    sums = (ops.sum(ops.view(ops.cast(weight, "float32"), "int32")) for weight in weights)
    checksums = (int(ops.convert_to_numpy(total)) % 2**32 for total in sums)
    return f"{name}, {compute_fingerprint(b'%d' % checksum for checksum in checksums)}"


def resolve_initial_identity(lm: keras.Model, saved_identity: str | None) -> str:
    """Returns `saved_identity` if `lm` started a run with it, and otherwise its current identity.

    In a notebook, an interrupted `fit` is repeated on the model that it has partly trained.
    """
    identities = _initial_identities.setdefault(lm, set())
    identity = saved_identity if saved_identity in identities else compute_model_identity(lm)
    identities.add(identity)
    return identity


def get_tokenizer(lm: keras.Model) -> NanochatTokenizer | None:
    """Returns the model's tokenizer, or None if it accepts only token ids."""
    return None if lm.preprocessor is None else lm.preprocessor.tokenizer


def _get_subclass_arguments(backbone: keras.Model) -> dict[str, Any]:
    """Returns the config that a subclass of `NanochatBackbone` adds, as JSON values."""
    known_keys = (*ARCHITECTURE_FIELDS, *serialization.STATE_KEYS, *serialization.KERAS_KEYS)
    config = {k: v for k, v in backbone.get_config().items() if k not in known_keys}
    return json.loads(
        json.dumps(config, default=lambda x: getattr(x, "__name__", type(x).__name__))
    )


def build_resume_config(lm: keras.Model, dataset: BatchDataset, steps: int) -> dict[str, Any]:
    """Returns the values that determine a run's result, apart from its initial weights."""
    optimizer, tokenizer = lm.optimizer.get_config(), get_tokenizer(lm)
    return {
        **dataclasses.asdict(lm.backbone.architecture),
        **dataclasses.asdict(lm.recipe),
        **{f"optimizer {name}": value for name, value in optimizer.items() if name != "name"},
        "optimizer": type(lm.optimizer).__name__,
        "trainable weights": len(lm.trainable_weights),
        "precision": lm.planner.select_dtype()[0],
        "updates": steps,
        SUBCLASS_ARGUMENTS_KEY: _get_subclass_arguments(lm.backbone),
        **({"tokenizer identity": compute_tokenizer_identity(tokenizer)} if tokenizer else {}),
        **lm.trainer_state.objective.get_resume_config(),
        **dataset.get_resume_config(),
    }


def has_identity(saved: Mapping[str, object]) -> bool:
    """Returns False for the stored settings of a run that release 0.2.0 started."""
    return INITIAL_MODEL_KEY in saved


def check_resume_config(
    saved: Mapping[str, object], settings: Mapping[str, object], directory: Path | str
) -> None:
    """Raises `ValueError` that names each of `settings` that differs from `saved`."""
    saved = json.loads(json.dumps(FIELD_DEFAULTS)) | dict(saved)
    changed = {
        key: f"{key} was {saved.get(key)!r} and is {value!r}"
        for key, value in json.loads(json.dumps(settings)).items()
        if saved.get(key) != value and (key in saved or not key.endswith(IDENTITY_SUFFIX))
    }
    if not changed:
        return
    message = (
        f"The run in {directory} has other settings: {'; '.join(changed.values())}. Restore them "
        "to resume it, or use another directory for a new run."
    )
    if "data" in changed and not has_identity(saved):
        message += (
            " If the files are unchanged, release 0.2.0 read them into other batches, so the run "
            "cannot resume exactly. Its weights still load: pass its directory as MODEL to "
            "`pretrain --model`, `sft`, `rl` or `from_preset`."
        )
    raise ValueError(message)
