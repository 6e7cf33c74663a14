"""Readers of the built-in presets and of the directories that `save_to_preset` writes."""

import base64
import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from keras_nanochat.config.architecture import ARCHITECTURE_FIELDS, Architecture
from keras_nanochat.config.recipe import Recipe
from keras_nanochat.run_store.layout import VOCABULARY_FILE

FORMAT_VERSION = 3  # of presets and .keras files
# The directory is inside the package in a wheel, and next to it in a checkout.
BUILT_IN_DIRECTORY = next(
    root / "presets" for root in Path(__file__).parents[1:3] if (root / "presets").is_dir()
)


class UnsupportedModelError(ValueError):
    """A preset contains a model other than nanochat."""


class StoredTokenizer(NamedTuple):
    """A tokenizer's constructor arguments, including `vocabulary`, and their source path."""

    config: dict[str, Any]
    path: Path

    def pad_vocabulary(self, size: int) -> "StoredTokenizer":
        """Returns the tokenizer with unused special tokens, up to `size` tokens in all."""
        names = self.config["special_token_names"]
        unused_ids = range(len(self.config["vocabulary"]) + len(names), size)
        names = [*names, *(f"<|unused_{token_id}|>" for token_id in unused_ids)]
        return self._replace(config=self.config | {"special_token_names": names})


def check_format_version(version: int) -> None:
    """Raises ValueError if `version` is newer than `FORMAT_VERSION`."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The model is stored in format {version}, but this release reads formats up to "
            f"{FORMAT_VERSION}. Upgrade keras_nanochat."
        )


@contextlib.contextmanager
def wrap_read_errors(path: Path, format_error: type[Exception] = ValueError) -> Iterator[None]:
    """Converts errors from reading or parsing `path` to a ValueError that names it."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, format_error) as error:
        message = f"{path} is missing, corrupt or from another model ({error!s:.300})."
        raise ValueError(f"{message} Save or copy it again.") from None


def read_json(path: Path, key: str | None = None) -> dict[str, Any]:
    """Returns the JSON object in `path`, or its entry `key`."""
    with wrap_read_errors(path):
        contents = dict(json.loads(path.read_bytes()))
        return contents[key] if key else contents


def _read_built_in_presets() -> dict[str, dict[str, Any]]:
    presets = {p.parent.name: read_json(p) for p in BUILT_IN_DIRECTORY.glob("*/preset.json")}
    return dict(sorted(presets.items(), key=lambda item: item[1]["metadata"]["params"]))


BUILT_IN_PRESETS = _read_built_in_presets()


def read_shard_paths(index_path: Path) -> list[Path]:
    """Returns the files in the `weight_map` of a Keras or safetensors index."""
    weight_map = read_json(index_path, "weight_map")
    with wrap_read_errors(index_path):
        names = {n for x in weight_map.values() for n in ([x] if isinstance(x, str) else x)}
        return sorted(map(index_path.with_name, names))


def read_vocabulary(directory: Path) -> list[bytes]:
    """Returns the tokens of the `VOCABULARY_FILE` in `directory`, in id order."""
    if not (content := (directory / VOCABULARY_FILE).read_bytes()).endswith(b"\n"):
        raise ValueError(f"{VOCABULARY_FILE} is truncated")
    return [base64.b64decode(token) for token in content.split()[::2]]


def sanitize_tokenizer_config(config: dict[str, Any]) -> dict[str, Any]:
    """Removes the entries through which a stored file could do more than describe a tokenizer.

    Keras would construct the class that a dictionary names, and keras-hub would later write to the
    path in `config_file`.
    """
    if isinstance(policy := config.get("dtype"), dict):
        config = config | {"dtype": policy["config"]["name"]}
    return {k: v for k, v in config.items() if k != "config_file" and not isinstance(v, dict)}


def read_tokenizer(directory: Path) -> StoredTokenizer:
    """Reads the tokenizer that `save_to_preset` wrote to `directory`."""
    config = read_json(config_path := directory / "tokenizer.json", "config")
    with wrap_read_errors(config_path):
        config = sanitize_tokenizer_config(dict(config))
    with wrap_read_errors(assets := directory / "assets" / "tokenizer"):
        return StoredTokenizer(config | {"vocabulary": read_vocabulary(assets)}, assets)


class UntrainedPreset(NamedTuple):
    """A built-in preset that has an architecture, a recipe and a tokenizer, but no weights."""

    name: str

    def read_architecture(self) -> Architecture:
        return Architecture(**BUILT_IN_PRESETS[self.name]["architecture"])

    def read_tokenizer(self) -> StoredTokenizer:
        return read_tokenizer(BUILT_IN_DIRECTORY / "tokenizer")

    def read_recipe(self) -> Recipe:
        return Recipe(**BUILT_IN_PRESETS[self.name]["recipe"])

    def is_chat_model(self) -> bool:
        return False


def is_backbone_config(path: Path) -> bool:
    """Returns whether the JSON file at `path` describes `NanochatBackbone` or a subclass."""
    saved = read_json(path)
    has_fields = {"format_version", "window_pattern", "use_smear"} <= set(saved.get("config", ()))
    return saved.get("class_name") == "NanochatBackbone" or has_fields


class SavedPreset:
    """A directory in keras-hub's preset layout. `fetch` downloads a weight file if needed."""

    def __init__(self, directory: Path, fetch: Callable[[Path], Path] = Path) -> None:
        saved = read_json(directory / "config.json")
        if not is_backbone_config(directory / "config.json"):
            model_type = saved.get("class_name") or saved.get("model_type")
            message = f"{directory} contains another kind of model ({model_type!r})."
            raise UnsupportedModelError(f"{message} Load it with keras-hub.")
        self.directory, self.config, self.fetch_file = directory, saved["config"], fetch
        self.registered_name = saved.get("registered_name")
        self.origin = saved.get("origin") or {"module": saved.get("module")}
        check_format_version(self.config["format_version"])

    @functools.cached_property
    def weights_path(self) -> Path:
        """The local path of the weights, or of the index of their shards."""
        if not (index_path := self.directory / "model.weights.json").exists():
            return self.fetch_file(index_path.with_suffix(".h5"))
        for path in read_shard_paths(index_path):
            self.fetch_file(path)
        return index_path

    def read_architecture(self) -> Architecture:
        with wrap_read_errors(self.directory / "config.json"):
            return Architecture(
                **{k: v for k, v in self.config.items() if k in ARCHITECTURE_FIELDS}
            )

    def read_tokenizer(self) -> StoredTokenizer:
        if not (self.directory / "tokenizer.json").exists():
            raise FileNotFoundError(f"{self.directory} has no tokenizer. Pass `preprocessor=None`.")
        return read_tokenizer(self.directory)

    def read_recipe(self) -> Recipe:
        return Recipe(**self.read_optional_config("task.json").get("recipe", {}))

    def is_chat_model(self) -> bool:
        return self.read_optional_config("task.json").get("is_chat_model", False)

    def read_optional_config(self, filename: str) -> dict[str, Any]:
        """Returns the config in `filename`, or an empty dictionary if the file is absent."""
        return read_json(path, "config") if (path := self.directory / filename).exists() else {}
