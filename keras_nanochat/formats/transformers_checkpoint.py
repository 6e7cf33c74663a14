"""Reader of nanochat models in transformers' layout, which executes none of their code."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import ml_dtypes  # noqa: F401 (It gives NumPy the bfloat16 that safetensors asks for by name.)
import numpy as np
import safetensors

from keras_nanochat.config.architecture import Architecture
from keras_nanochat.config.recipe import Recipe
from keras_nanochat.formats import keras_preset, transformers_tokenizer, upstream_weights
from keras_nanochat.formats import transformers_layout as layout

WEIGHTS_FILE, TEMPLATE_FILE = "model.safetensors", "chat_template.jinja"


def is_transformers_checkpoint(directory: Path) -> bool:
    """Returns whether the `config.json` in `directory` has one of nanochat's model types."""
    model_type = keras_preset.read_json(directory / "config.json").get("model_type")
    return model_type in (layout.NATIVE_MODEL_TYPE, layout.CUSTOM_MODEL_TYPE)


@contextlib.contextmanager
def _open_weights(path: Path) -> Iterator[safetensors.safe_open]:
    read_errors = keras_preset.wrap_read_errors(path, safetensors.SafetensorError)
    with read_errors, safetensors.safe_open(path, "numpy") as file:
        yield file


class TransformersCheckpoint:
    """A directory from `export_to_transformers`, or of transformers' own `NanoChatForCausalLM`."""

    def __init__(self, directory: Path, fetch: Callable[[Path], Path]) -> None:
        self.directory, self.fetch_file = directory, fetch
        self.config = keras_preset.read_json(directory / "config.json")
        if (version := self.config.get(layout.VERSION_KEY, 0)) > layout.EXPORT_VERSION:
            raise ValueError(
                f"{directory} is an export of format {version}. Upgrade keras_nanochat."
            )

    @functools.cached_property
    def weight_files(self) -> dict[str, Path]:
        """The local file of each tensor, by key."""
        index_path = self.directory / f"{WEIGHTS_FILE}.index.json"
        paths = [self.directory / WEIGHTS_FILE]
        files: dict[str, Path] = {}
        for path in keras_preset.read_shard_paths(index_path) if index_path.exists() else paths:
            with _open_weights(self.fetch_file(path)) as file:
                files |= dict.fromkeys(file.keys(), path)
        return files

    def read_architecture(self) -> Architecture:
        try:
            return layout.parse_config(self.config)
        except (ValueError, LookupError, TypeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{self.directory / 'config.json'} is unsupported: {reason}."
            ) from None

    def match_weights(self, architecture: Architecture) -> upstream_weights.WeightMappings:
        """Returns the weight mappings of `architecture`, which must match the stored keys."""
        mappings = layout.build_weight_mappings(architecture)
        upstream_weights.check_stored_keys(mappings, self.weight_files.keys(), self.directory)
        return mappings

    def read_weight(
        self, mappings: upstream_weights.WeightMappings, path: str, shape: tuple[int, ...]
    ) -> np.ndarray:
        """Returns the float32 value of the Keras weight with this `path` and `shape`."""
        mapping = mappings[path]
        with _open_weights(self.weight_files[mapping.key]) as file:
            array = file.get_tensor(mapping.key).astype("float32", copy=False)
        padded_shape = tuple(shape[::-1] if mapping.transposed else shape) or (1,)
        expected_shape = padded_shape
        if mapping.key.endswith(layout.VOCABULARY_KEY_SUFFIXES):
            expected_shape = (min(self.config["vocab_size"], padded_shape[0]), *padded_shape[1:])
        if array.shape != expected_shape:
            raise ValueError(
                f"{mapping.key} in {self.directory} has shape {array.shape}, but config.json "
                f"implies {expected_shape}. Use files from the same model."
            )
        if padding := padded_shape[0] - len(array):
            array = np.pad(array, [(0, padding), (0, 0)])
        return mapping.extract_weight(array)

    def read_tokenizer(self) -> keras_preset.StoredTokenizer:
        return transformers_tokenizer.read_tokenizer(self.directory / "tokenizer.json")

    def read_recipe(self) -> Recipe:
        return Recipe(**self.config.get("recipe", {}) if layout.VERSION_KEY in self.config else {})

    def is_chat_model(self) -> bool:
        """transformers' own checkpoints do not record it, so a chat template is the evidence."""
        if "is_chat_model" in self.config:
            return self.config["is_chat_model"]
        path = self.directory / "tokenizer_config.json"
        has_inline_template = path.exists() and "chat_template" in keras_preset.read_json(path)
        return has_inline_template or (self.directory / TEMPLATE_FILE).exists()
