"""Reader of upstream checkpoints, in upstream's cache layout or in one flat directory."""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from keras_nanochat.config.architecture import Architecture
from keras_nanochat.config.recipe import Recipe
from keras_nanochat.formats import upstream_tokenizer, upstream_weights
from keras_nanochat.formats.keras_preset import StoredTokenizer
from keras_nanochat.utils.integers import round_up

STEP_FILE_PATTERN = re.compile(r"(?:meta|model)_(\d+)\.(?:json|pt)")
# The pretraining flags that upstream's fine-tuning inherits.
INHERITED_FLAGS = ("embedding_lr", "unembedding_lr", "matrix_lr")


def import_torch() -> ModuleType:
    """Returns torch, or raises an ImportError that names the extra to install."""
    try:
        import torch
    except ImportError:
        raise ImportError("Upstream's .pt files need torch. Install the `torch` extra.") from None
    return torch


def find_checkpoint_directories(root: Path) -> list[Path]:
    """Returns `[root]` if it contains checkpoints, and otherwise the subdirectories that do."""
    # The branch experiment_refactor writes to experiments/NAME/dN/base and .../chat.
    for pattern in ("*", "*/*", "*_checkpoints/*/*", "d[0-9]*/*/*", "experiments/*/*/*/*"):
        if paths := [p for p in root.glob(pattern) if STEP_FILE_PATTERN.fullmatch(p.name)]:
            return sorted({path.parent for path in paths})
    return []


def find_steps(directory: Path) -> dict[int, str]:
    """Returns each step in `directory`, and its digits in the file names."""
    matches = (STEP_FILE_PATTERN.fullmatch(path.name) for path in directory.iterdir())
    return {int(match[1]): match[1] for match in matches if match}


class UpstreamCheckpoint:
    """One step of an upstream run. `fetch` returns a file's local path, downloading if needed."""

    def __init__(self, directory: Path, step: int | None, fetch: Callable[[Path], Path]) -> None:
        self.directory, self.fetch_file = directory, fetch
        suffixes = find_steps(directory)
        step = max(suffixes) if step is None else step
        if step not in suffixes:
            raise ValueError(f"{directory} has no step {step}. Its steps are {sorted(suffixes)}.")
        self.metadata_path = directory / f"meta_{suffixes[step]}.json"
        self.model_path = directory / f"model_{suffixes[step]}.pt"

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """The contents of `metadata_path`."""
        try:
            metadata = json.loads(self.metadata_path.read_bytes())
            for key in upstream_weights.CONFIG_FIELDS:
                metadata["model_config"][key]
        except (OSError, ValueError, LookupError, TypeError) as error:
            message = f"{self.metadata_path} is missing or is not upstream's metadata ({error!r})."
            raise ValueError(f"{message} Copy it again, or pass another `step`.") from None
        return metadata

    @functools.cached_property
    def state_dict(self) -> dict[str, Any]:
        """The memory-mapped torch tensors, by key."""
        torch, path = import_torch(), self.fetch_file(self.model_path)
        try:
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            return {key.removeprefix("_orig_mod."): x.detach() for key, x in state.items()}
        except Exception as error:  # torch's own message recommends unsafe loading.
            raise ValueError(
                f"{path} is missing, truncated or has more than tensors ({type(error).__name__}). "
                "No code in it was executed. Copy or download it again, or pass another `step`."
            ) from None

    def read_architecture(self) -> Architecture:
        shapes = {key: tuple(tensor.shape) for key, tensor in self.state_dict.items()}
        architecture = upstream_weights.infer_architecture(self.metadata["model_config"], shapes)
        self.match_weights(architecture)
        return architecture

    def match_weights(self, architecture: Architecture) -> upstream_weights.WeightMappings:
        """Returns the weight mappings of `architecture`, which must match the stored keys."""
        mappings = upstream_weights.build_weight_mappings(architecture)
        upstream_weights.check_stored_keys(mappings, self.state_dict.keys(), self.model_path)
        return mappings

    def read_weight(
        self, mappings: upstream_weights.WeightMappings, path: str, shape: tuple[int, ...]
    ) -> np.ndarray:
        """Returns the float32 value of the Keras weight with this `path` and `shape`."""
        mapping = mappings[path]
        array = self.state_dict[mapping.key].float().numpy()
        expected_shape = shape[::-1] if mapping.transposed else shape
        if mapping.vector_index is not None:
            expected_shape = (sum(other.key == mapping.key for other in mappings.values()),)
        if array.shape != expected_shape:
            raise ValueError(
                f"{mapping.key} in {self.model_path} has shape {array.shape}, but "
                f"{self.metadata_path.name} implies {expected_shape}. Use files from the same run."
            )
        return mapping.extract_weight(array)

    def read_tokenizer(self) -> StoredTokenizer:
        cache = self.directory.resolve().parent.parent
        parent = self.directory.resolve().parent
        directories = [self.directory, self.directory / "tokenizer", cache / "tokenizer"]
        if (experiment_path := cache / "meta.json").is_file():  # of the branch experiment_refactor
            dataset = json.loads(experiment_path.read_bytes()).get("dataset", "climbmix")
            directories.append(cache.parent.parent / "datasets" / dataset / "tokenizer")
        for directory in (*directories, parent / "tokenizer", parent):
            if (directory / "tokenizer.pkl").is_file():
                tokenizer = upstream_tokenizer.read_tokenizer(directory / "tokenizer.pkl")
                return self._name_padding_ids(tokenizer)
        raise FileNotFoundError(
            f"There is no tokenizer.pkl in {self.directory} or {cache / 'tokenizer'}. "
            "Copy it there, or pass `preprocessor=None` to use token ids."
        )

    def _name_padding_ids(self, tokenizer: StoredTokenizer) -> StoredTokenizer:
        """Adds unused special tokens if the model's `vocab_size` includes its tables' padding."""
        config, size = tokenizer.config, self.metadata["model_config"]["vocab_size"]
        token_count = len(config["vocabulary"]) + len(config["special_token_names"])
        is_padded = size == round_up(token_count, Architecture.vocabulary_multiple)
        return tokenizer.pad_vocabulary(size) if is_padded else tokenizer

    def is_chat_model(self) -> bool:
        """Only upstream's pretraining writes to these directories and has a `depth` flag."""
        flags, directory = self.metadata.get("user_config") or {}, self.directory.resolve()
        is_base_directory = directory.parent.name == "base_checkpoints" or directory.name == "base"
        return not is_base_directory and "depth" not in flags

    def read_recipe(self) -> Recipe:
        flags = self.metadata.get("user_config") or {}
        fields = {name: flags.get(name) for name in INHERITED_FLAGS}
        fields["total_batch_size"] = self.metadata.get("total_batch_size")
        return Recipe(**{name: value for name, value in fields.items() if value is not None})
