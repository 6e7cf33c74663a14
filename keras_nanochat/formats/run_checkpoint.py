"""The reader of an unfinished run's latest training checkpoint."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from keras_nanochat import backends
from keras_nanochat.config.architecture import ARCHITECTURE_FIELDS, Architecture
from keras_nanochat.config.recipe import Recipe
from keras_nanochat.formats import keras_preset
from keras_nanochat.run_store import layout
from keras_nanochat.utils.logging import logger

WEIGHT_PREFIX = "weights."


class RunCheckpoint:
    """A training checkpoint's model, in float32 and with any LoRA adapters merged.

    Attributes:
        directory: The checkpoint, `step_N`.
        step: The number of completed training steps.
        registered_name: The Keras name of the backbone's class.
        origin: What tells that class from others of its name.
        config: The constructor arguments that this class adds.
    """

    def __init__(self, directory: Path, fetch: Callable[[Path], Path] = Path) -> None:
        self.fetch_file, marker = fetch, layout.read_marker(directory)
        self.directory, self.settings = directory, marker["settings"]
        self.step, self.total_steps = marker["step"], marker["total_steps"]
        self._model = marker.get("model", {})  # Release 0.2.0 stored only `settings`.
        self.registered_name = self._model.get("backbone", "keras_nanochat>NanochatBackbone")
        self.origin = self._model.get("origin", {})
        self.config = self.settings.get(layout.SUBCLASS_ARGUMENTS_KEY, {})

    def read_architecture(self) -> Architecture:
        with layout.wrap_checkpoint_errors(self.directory, layout.MARKER_FILE):
            fields = {k: v for k, v in self.settings.items() if k in ARCHITECTURE_FIELDS}
            return Architecture(**fields)

    def read_tokenizer(self) -> keras_preset.StoredTokenizer:
        if (config := self._model.get("tokenizer", self.settings.get("tokenizer config"))) is None:
            raise FileNotFoundError(f"{self.directory} has no tokenizer. Pass `preprocessor=None`.")
        with layout.wrap_checkpoint_errors(self.directory, layout.MARKER_FILE):
            config = keras_preset.sanitize_tokenizer_config(dict(config))
        with layout.wrap_checkpoint_errors(self.directory, keras_preset.VOCABULARY_FILE):
            vocabulary = keras_preset.read_vocabulary(self.directory / "files")
        return keras_preset.StoredTokenizer(config | {"vocabulary": vocabulary}, self.directory)

    def read_recipe(self) -> Recipe:
        if "recipe" in self._model:
            return Recipe(**self._model["recipe"])
        names = [field.name for field in dataclasses.fields(Recipe)]
        if "stage" in self.settings:  # The flags of `sft` and `rl` replace the other fields.
            names = ["aspect_ratio", "scalar_lr", "target_flops", "target_param_data_ratio"]
        return Recipe(**{name: self.settings[name] for name in names if name in self.settings})

    def is_chat_model(self) -> bool:
        return self._model.get("is_chat_model", "stage" in self.settings)

    def read_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each stored variable of the model and the optimizer."""
        backends.devices.initialize_backend()
        import orbax.checkpoint as ocp

        reader = ocp.Checkpointer(ocp.PyTreeCheckpointHandler())
        with layout.wrap_checkpoint_errors(self.directory, "state/"):
            stored = reader.metadata((self.directory / "state").resolve()).item_metadata
            return {key: tuple(stored[key].shape) for key in stored}

    @functools.cached_property
    def weights(self) -> dict[str, np.ndarray]:
        """The stored weights by path. The optimizer's state is not read."""
        state_directory = self.fetch_file(self.directory / "state").resolve()
        keys = [key for key in self.read_shapes() if key.startswith(WEIGHT_PREFIX)]
        import orbax.checkpoint as ocp

        restore_args = {key: ocp.RestoreArgs(restore_type=np.ndarray) for key in keys}
        arguments = ocp.args.PyTreeRestore(
            dict.fromkeys(keys, 0), restore_args=restore_args, partial_restore=True
        )
        with layout.wrap_checkpoint_errors(self.directory, "state/"):
            try:
                reader = ocp.Checkpointer(ocp.PyTreeCheckpointHandler())
                state = reader.restore(state_directory, args=arguments)
            except Exception as error:  # Orbax raises the base class for a truncated array.
                raise ValueError(error.__cause__ or error) from error
        logger.info(
            f"The run is unfinished. Loading step {self.step:,} of {self.total_steps:,}, from "
            f"{self.directory}."
        )
        return {k.removeprefix(WEIGHT_PREFIX).replace(".", "/"): v for k, v in state.items()}

    def read_weight(self, path: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns the float32 value of the Keras weight with this `path` and `shape`."""
        if path not in (weights := self.weights) or weights[path].shape != tuple(shape):
            raise ValueError(
                f"{self.directory} has no weight {path} of shape {shape}. Load it with the "
                "architecture and the backbone class that it was trained with."
            )
        value, (layer, _, name) = weights[path], path.rpartition("/")
        if value.dtype == np.int8:  # A kernel has a scale per column, and a table one per row.
            scale = weights[f"{path}_scale"]
            value = value / (scale if name == "kernel" else scale[:, None])
        if name == "kernel" and f"{layer}/lora_kernel_a" in weights:
            value = value + weights[f"{layer}/lora_kernel_a"] @ weights[f"{layer}/lora_kernel_b"]
        return value.astype("float32", copy=False)


def find_run_model(directory: Path) -> Path | RunCheckpoint | None:
    """Returns the preset or else the latest checkpoint of a run's or a speedrun's last stage.

    `directory` may also be a directory of checkpoints, or one checkpoint.
    """
    if (directory / layout.MODEL_DIRECTORY / "config.json").is_file():
        return directory / layout.MODEL_DIRECTORY
    is_checkpoint = directory.match(layout.STEP_DIRECTORY_PATTERN)
    if is_checkpoint and (directory / layout.MARKER_FILE).is_file():
        return RunCheckpoint(directory)
    directories = [directory / layout.CHECKPOINTS_DIRECTORY, directory]
    if checkpoint := layout.find_latest_checkpoint(directories + _list_own_scratch(directory)):
        return RunCheckpoint(checkpoint)
    is_speedrun = (directory / layout.SPEEDRUN_FILE).is_file()
    if is_speedrun and (model := find_run_model(directory / layout.SPEEDRUN_BASE_DIRECTORY)):
        return model
    if layout.is_run_directory(directory):
        raise ValueError(
            f"The run in {directory} has not saved a checkpoint yet, so it contains no model. "
            "Wait for its first save, or repeat its command if it was stopped."
        )
    return None


def _list_own_scratch(directory: Path) -> list[Path]:
    """Returns the run's `scratch` directory, unless another run has used it since."""
    try:
        settings = json.loads((directory / layout.SETTINGS_FILE).read_bytes())["settings"]
        scratch = Path(settings["scratch"]).expanduser()
        # The first record has a measured speed, which no two runs share.
        logs = (layout.list_checkpoints([scratch])[0] / "files", directory)
        first, second = ((path / layout.METRICS_FILE).read_bytes().splitlines()[0] for path in logs)
        return [scratch] if first == second else []
    except (OSError, ValueError, LookupError, TypeError):  # It is not a run that has a `scratch`.
        return []
