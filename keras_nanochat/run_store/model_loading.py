"""Loading the MODEL argument of a command."""

import contextlib
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras

from keras_nanochat.causal_lm import NanochatCausalLM, from_preset
from keras_nanochat.formats.run_checkpoint import RunCheckpoint, find_run_model
from keras_nanochat.generation.model_runner import select_default_dtype
from keras_nanochat.run_store import fingerprint as identity
from keras_nanochat.run_store import layout, storage
from keras_nanochat.utils.logging import logger

type ModelSource = keras.Model | str | os.PathLike
IN_MEMORY = "(in memory)"
ADAPTERS_FILE = "adapters.lora.h5"  # in the finished model of a run that trained LoRA adapters
MODEL_IDENTITY_KEY = "model" + identity.IDENTITY_SUFFIX
# A model's identity before and after the last run that changed it in place.
_last_runs: weakref.WeakKeyDictionary[keras.Model, tuple[str, str]] = weakref.WeakKeyDictionary()


def get_model_name(model: ModelSource) -> str:
    """Returns the name that a run's settings record for `model`."""
    return IN_MEMORY if isinstance(model, keras.Model) else os.fspath(model)


def find_run_directory(model: str) -> Path | None:
    """Returns the run or speedrun directory, if `model` is its path or that of its weights."""
    path = Path(model).expanduser()
    if path.match(layout.STEP_DIRECTORY_PATTERN):
        path = path.parent
    directories = (path, *[path.parent] * (path.name in ("model", "checkpoints")))
    markers = ("metrics.jsonl", layout.SPEEDRUN_FILE)
    return next((d for d in directories if any((d / name).is_file() for name in markers)), None)


def find_stored_model(model: str) -> Path | RunCheckpoint | None:
    """Returns the finished run's preset or the training checkpoint that `model` loads, if any."""
    path = Path(model).expanduser()
    if path.name == "model" and find_run_directory(model):
        return path
    return find_run_model(path) if model != IN_MEMORY and path.is_dir() else None


def find_model_checkpoint(model: str) -> Path | None:
    """Returns the training checkpoint that has the weights of `model`, if there is one."""
    if isinstance(stored_model := find_stored_model(model), RunCheckpoint):
        return stored_model.directory
    if stored_model is None:
        return None
    checkpoint = layout.find_latest_checkpoint([stored_model.parent / "checkpoints"])
    is_final = checkpoint and storage.is_final_checkpoint(layout.read_marker(checkpoint))
    return checkpoint if is_final else None


def identify_model(lm: NanochatCausalLM, saved_settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the resume config that identifies the model from which a run starts.

    If the run with `saved_settings` is what last changed `lm`, that is the model before the run.
    """
    model_identity = identity.compute_model_identity(lm)
    tokenizer_config = {"tokenizer identity": identity.compute_tokenizer_identity(lm.tokenizer)}
    if _last_runs.get(lm) == (saved_settings.get(MODEL_IDENTITY_KEY), model_identity):
        return {
            key: saved_settings[key] for key in ("model", MODEL_IDENTITY_KEY)
        } | tokenizer_config
    fingerprint = identity.compute_weights_fingerprint(lm.backbone.weights)
    return {"model": fingerprint, MODEL_IDENTITY_KEY: model_identity} | tokenizer_config


@contextlib.contextmanager
def track_training(lm: NanochatCausalLM, resume_config: Mapping[str, str]) -> Iterator[None]:
    """Records how a run changes `lm`, so that the same call can be repeated on that object."""

    def record_identities() -> None:
        _last_runs[lm] = resume_config[MODEL_IDENTITY_KEY], identity.compute_model_identity(lm)

    try:
        yield
    except KeyboardInterrupt:
        record_identities()
        raise
    record_identities()


def load_final_weights(lm: NanochatCausalLM, preset_directory: Path) -> None:
    """Gives `lm`, the model from which a finished fine-tuning run started, that run's result."""
    if (preset_directory / ADAPTERS_FILE).exists():
        lm.backbone.load_lora_weights(preset_directory / ADAPTERS_FILE)
    else:
        final_weights = {w.path: w for w in from_preset(preset_directory).backbone.weights}
        if final_weights.keys() != {weight.path for weight in lm.backbone.weights}:
            raise ValueError(
                f"The run is finished, but LoRA or quantization has since changed the model, so "
                f"it cannot receive the run's weights. Call from_preset({str(preset_directory)!r})."
            )
        for weight in lm.backbone.weights:
            weight.assign(keras.ops.cast(final_weights[weight.path], weight.dtype))
    lm.is_chat_model = True
    logger.info(f"The model now has the weights of {preset_directory}.")


def get_sequence_length(lm: NanochatCausalLM) -> int:
    """Returns the preprocessor's sequence length, or the context length if there is none."""
    return lm.preprocessor.sequence_length if lm.preprocessor else lm.backbone.max_sequence_length


def load_for_training(model: ModelSource, step: int | None) -> NanochatCausalLM:
    """Returns `model` if it is already a model, and otherwise loads it."""
    if not isinstance(model, NanochatCausalLM):
        return from_preset(model, step=step)
    if step is not None:
        raise ValueError(f"model_step={step} needs a checkpoint, but `model` is a loaded model.")
    return model


def load_for_inference(
    model: str | os.PathLike, dtype: str | None = None, step: int | None = None
) -> NanochatCausalLM:
    """Loads a model in "float32", "bfloat16" or "int8". The default depends on the device."""
    default_dtype = select_default_dtype(is_int8=dtype == "int8")
    lm = from_preset(model, dtype=default_dtype if dtype in (None, "int8") else dtype, step=step)
    if dtype == "int8" and not lm.backbone.get_int8_paths():
        lm.quantize("int8")
    return lm
