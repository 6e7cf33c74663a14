"""Recognition of the files that this package wrote, in any release, by their contents."""

import zipfile
from pathlib import Path

import h5py

from keras_nanochat.formats.keras_preset import VOCABULARY_FILE, read_json, read_shard_paths

# One is in the config of the backbone, the tokenizer, their subclasses and whatever contains them.
CONFIG_MARKERS = (b'"value_gate_channels"', b'"special_token_names"')
WEIGHTS_MARKER = "/nanochat_"  # HDF5 keys derive from the class names of layers.
LORA_ATTRIBUTES = {"format_version", "rank", "layers"}


def _is_own_config(content: bytes) -> bool:
    return b'"registered_name"' in content and any(key in content for key in CONFIG_MARKERS)


def _is_own_config_file(path: Path) -> bool:
    return path.is_file() and _is_own_config(path.read_bytes())


def _find_shard_files(index_path: Path) -> set[Path]:
    """Returns an index of sharded weights and the shards that it lists, if they are nanochat's."""
    try:
        is_own = any(WEIGHTS_MARKER in key for key in read_json(index_path, "weight_map"))
        return {index_path, *read_shard_paths(index_path)} if is_own else set()
    except ValueError:
        return set()


def find_weight_files(path: Path) -> set[Path]:
    """Returns the files of the nanochat weights at `path`, a `.weights.h5` or `.weights.json`."""
    if path.suffix == ".json":
        return _find_shard_files(path)
    try:
        with h5py.File(path) as file:
            return {path} if file.visit(lambda key: WEIGHTS_MARKER in key or None) else set()
    except (OSError, RuntimeError):
        return set()


def find_backbone_files(directory: Path) -> set[Path]:
    """Returns the files of a saved backbone, or of an unzipped `.keras` file, in `directory`."""
    if not _is_own_config_file(directory / "config.json"):
        return set()
    weight_files = _find_shard_files(directory / "model.weights.json")
    weight_files = weight_files or {directory / "model.weights.h5"}
    return {directory / "config.json", directory / "metadata.json", *weight_files}


def find_preset_files(directory: Path) -> set[Path]:
    """Returns the files that any `save_to_preset` of this package wrote to `directory`."""
    paths = find_backbone_files(directory)
    for name, dependent_names in {
        "task.json": ["task.weights.h5"],
        "preprocessor.json": [],
        "tokenizer.json": [f"assets/tokenizer/{VOCABULARY_FILE}"],
    }.items():
        if _is_own_config_file(directory / name):
            paths |= {directory / other for other in (name, *dependent_names)}
    return paths


def is_own_keras_file(path: Path) -> bool:
    """Returns whether `path` is a `.keras` archive of a nanochat model."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _is_own_config(archive.read("config.json"))
    except (OSError, KeyError, zipfile.BadZipFile):
        return False


def is_own_lora_file(path: Path) -> bool:
    """Returns whether `save_lora_weights` wrote `path`."""
    try:
        with h5py.File(path) as file:
            return file.attrs.keys() >= LORA_ATTRIBUTES
    except OSError:
        return False
