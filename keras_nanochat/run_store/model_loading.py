"""Loading the MODEL argument of a command."""

import os
from pathlib import Path

import keras

from keras_nanochat.causal_lm import NanochatCausalLM, from_preset
from keras_nanochat.formats.run_checkpoint import RunCheckpoint, find_run_model
from keras_nanochat.generation.model_runner import select_default_dtype
from keras_nanochat.run_store import layout
from keras_nanochat.run_store.fingerprint import INITIAL_MODEL_KEY, read_fingerprint
from keras_nanochat.utils.logging import logger

type ModelSource = NanochatCausalLM | str | os.PathLike
IN_MEMORY = "(in memory)"


def get_model_name(model: ModelSource) -> str:
    """Returns the name that a run's settings record for `model`."""
    return IN_MEMORY if isinstance(model, NanochatCausalLM) else os.fspath(model)


def find_stored_model(model: str) -> Path | RunCheckpoint | None:
    """Returns the finished run's preset or the training checkpoint that `model` loads, if any."""
    path = Path(model).expanduser()
    if path.name == layout.MODEL_DIRECTORY and layout.is_run_directory(path.parent):
        return path
    return find_run_model(path) if model != IN_MEMORY and path.is_dir() else None


def find_model_checkpoint(model: str) -> Path | None:
    """Returns the training checkpoint that has the weights of `model`, if there is one."""
    if not isinstance(stored_model := find_stored_model(model), Path):
        return stored_model.directory if stored_model else None
    checkpoint = layout.find_latest_checkpoint([stored_model.parent / layout.CHECKPOINTS_DIRECTORY])
    marker = layout.read_marker(checkpoint) if checkpoint else {}
    return checkpoint if marker and marker["step"] == marker["total_steps"] else None


def load_final_weights(lm: NanochatCausalLM, preset_directory: Path) -> None:
    """Gives `lm`, the model from which a finished fine-tuning run started, that run's result."""
    if (preset_directory / layout.ADAPTERS_FILE).exists():
        lm.backbone.load_lora_weights(preset_directory / layout.ADAPTERS_FILE)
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
    # A run of release 0.3.0 has no hash of its result, by which to recognize `lm` next time.
    lm.initial_model_hash = read_fingerprint(preset_directory.parent).get(INITIAL_MODEL_KEY)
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
