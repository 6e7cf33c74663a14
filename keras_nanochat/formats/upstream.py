"""Upstream's checkpoints and tokenizers, which are read without executing code in them."""

import functools
import json
import math
import pickle
import re
from collections.abc import Callable, Mapping, Set
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from keras_nanochat.config.architecture import WINDOW_TILE, Architecture
from keras_nanochat.config.recipe import Recipe
from keras_nanochat.formats.keras_preset import StoredTokenizer, read_json, wrap_read_errors
from keras_nanochat.utils.integers import round_up

# The required keys of upstream's `model_config`, and their `Architecture` fields.
CONFIG_FIELDS = {
    "sequence_len": "max_sequence_length",
    "vocab_size": "vocabulary_size",
    "n_layer": "num_layers",
    "n_head": "num_query_heads",
    "n_kv_head": "num_key_value_heads",
    "n_embd": "hidden_dim",
}
LAYER_MATRICES = {
    "attention/query": "attn.c_q",
    "attention/key": "attn.c_k",
    "attention/value": "attn.c_v",
    "attention/output": "attn.c_proj",
    "feedforward_input": "mlp.c_fc",
    "feedforward_output": "mlp.c_proj",
}
STEP_FILE_PATTERN = re.compile(r"(?:meta|model)_(\d+)\.(?:json|pt)")
# The pretraining flags that upstream's fine-tuning inherits.
INHERITED_FLAGS = ("embedding_lr", "unembedding_lr", "matrix_lr")


class _Encoding:
    """Replaces `tiktoken.Encoding` during unpickling, and only stores its state."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) != ("tiktoken.core", "Encoding"):
            raise pickle.UnpicklingError(f"it references {module}.{name}, which was not executed")
        return _Encoding


def sort_tokens(ranks: dict, special_ids: dict) -> tuple[list, list]:
    """Returns the keys of the ordinary and of the special tokens, each in id order."""
    token_ids = sorted(ranks.values()) + sorted(special_ids.values())
    if token_ids != list(range(len(token_ids))):
        raise ValueError("its ids are not contiguous, with the special tokens last")
    return sorted(ranks, key=ranks.__getitem__), sorted(special_ids, key=special_ids.__getitem__)


def read_tokenizer(path: Path) -> StoredTokenizer:
    """Reads a pickled tiktoken encoding."""
    with path.open("rb") as file:
        try:
            state = _Unpickler(file).load().state
            tokens, names = sort_tokens(state["mergeable_ranks"], state["special_tokens"])
            config = {"split_pattern": state["pat_str"], "special_token_names": names}
            return StoredTokenizer(config | {"vocabulary": tokens}, path)
        except Exception as error:  # A corrupt pickle can raise almost any exception.
            hint = "Use the tokenizer.pkl that upstream's tok_train wrote."
            raise ValueError(f"{path} is not a nanochat tokenizer: {error}. {hint}") from None


class WeightMapping(NamedTuple):
    """The location of a Keras weight in upstream's state dict."""

    key: str
    vector_index: int | None = None  # for a scalar, which upstream stores in a vector
    transposed: bool = False  # upstream's matrices are [out, in]

    def extract_weight(self, array: np.ndarray) -> np.ndarray:
        """Converts upstream's `array` to the value of the Keras weight."""
        if self.vector_index is not None:
            return array[self.vector_index]
        return array.T if self.transposed else array


type WeightMappings = dict[str, WeightMapping]


def check_stored_keys(mappings: WeightMappings, stored_keys: Set[str], path: Path) -> None:
    """Raises ValueError unless the checkpoint at `path` has exactly the keys of `mappings`."""
    expected_keys = {mapping.key for mapping in mappings.values()}
    if differences := sorted(stored_keys ^ expected_keys):
        hint = "Forks with another architecture are not supported."
        raise ValueError(f"{path} has unknown or missing weights: {differences}. {hint}")


def build_weight_mappings(architecture: Architecture) -> WeightMappings:
    """Returns the mapping of each weight, by weight path."""
    mappings = {
        "token_embedding/embeddings": WeightMapping("transformer.wte.weight"),
        "exit/head/kernel": WeightMapping("lm_head.weight", transposed=True),
    }
    if architecture.use_smear:
        mappings["entry/smear_gate/kernel"] = WeightMapping("smear_gate.weight", transposed=True)
        mappings["entry/smear_lambda"] = WeightMapping("smear_lambda", 0)
    if architecture.use_backout:
        mappings["exit/backout_lambda"] = WeightMapping("backout_lambda", 0)
    if architecture.learnable_rmsnorm:
        mappings["exit/final_norm_gamma"] = WeightMapping("final_norm_gamma")
    for i in range(architecture.num_layers):
        layer, matrices = f"transformer_layer_{i}", dict(LAYER_MATRICES)
        if i in architecture.value_embedding_layers:
            matrices["attention/gate"] = "attn.ve_gate"
            mappings[f"value_embedding_{i}/embeddings"] = WeightMapping(f"value_embeds.{i}.weight")
        for weight_name, upstream_name in matrices.items():
            key = f"transformer.h.{i}.{upstream_name}.weight"
            mappings[f"{layer}/{weight_name}/kernel"] = WeightMapping(key, transposed=True)
        if architecture.learnable_rmsnorm:
            key = f"transformer.h.{i}.mlp_norm_gamma"
            mappings[f"{layer}/feedforward_norm_gamma"] = WeightMapping(key)
        if architecture.use_residual_scalars:
            mappings[f"{layer}/residual_lambda"] = WeightMapping("resid_lambdas", i)
            mappings[f"{layer}/x0_lambda"] = WeightMapping("x0_lambdas", i)
    return mappings


def infer_architecture(config: Mapping[str, Any], shapes: Mapping[str, tuple]) -> Architecture:
    """Returns a checkpoint's architecture. Its version is not stored, so `shapes` implies it."""
    context_length = config["sequence_len"]
    gates = [shape[1] for key, shape in shapes.items() if key.endswith(".attn.ve_gate.weight")]
    is_current_version = "smear_lambda" in shapes or "backout_lambda" in shapes  # 2026-03-14
    fields: dict[str, Any] = {name: config[key] for key, name in CONFIG_FIELDS.items()}
    fields["window_pattern"] = config.get("window_pattern", "L")
    fields["value_embedding_interval"] = config.get("ve_every", 2)  # from castorini's gaggle
    fields["short_window"] = config.get("short_seq_len", 0)  # from the branch experiment_refactor
    fields["learnable_rmsnorm"] = "final_norm_gamma" in shapes  # from pull request 830
    fields["use_smear"] = "smear_lambda" in shapes  # experiment_refactor has none.
    if not is_current_version and gates and gates[0] == 12:  # from 2026-03-09
        short_window = round_up(math.ceil(context_length / 3), WINDOW_TILE)
        fields |= {"query_key_scale": 1.15, "short_window": short_window}
    elif not is_current_version:
        fields |= {
            "rope_max_wavelength": 10_000.0,
            "query_key_scale": 1.0,
            "short_window": context_length // 2,
            "value_gate_channels": 32 if gates else 0,  # from 2026-01-16
            "value_gate_scale": 2.0,
            "use_residual_scalars": "resid_lambdas" in shapes,  # from 2026-01-11
        }
    embedding_count = shapes.get("transformer.wte.weight", (0,))[0]
    if embedding_count == config["vocab_size"] and embedding_count % 64:
        fields["vocabulary_multiple"] = 1  # Padding was added on 2025-12-09.
    return Architecture(**fields, use_backout=is_current_version)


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
        self.step = step = max(suffixes) if step is None else step
        if step not in suffixes:
            raise ValueError(f"{directory} has no step {step}. Its steps are {sorted(suffixes)}.")
        self.metadata_path = directory / f"meta_{suffixes[step]}.json"
        self.model_path = directory / f"model_{suffixes[step]}.pt"

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """The contents of `metadata_path`."""
        with wrap_read_errors(self.metadata_path):
            metadata = json.loads(self.metadata_path.read_bytes())
            for key in CONFIG_FIELDS:
                metadata["model_config"][key]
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
        architecture = infer_architecture(self.metadata["model_config"], shapes)
        check_stored_keys(build_weight_mappings(architecture), shapes.keys(), self.model_path)
        return architecture

    @functools.cached_property
    def mappings(self) -> WeightMappings:
        """The mappings of all stored weights."""
        return build_weight_mappings(self.read_architecture())

    def read_weight(self, path: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns the float32 value of the Keras weight with this `path` and `shape`."""
        mapping = self.mappings[path]
        array = self.state_dict[mapping.key].float().numpy()
        expected_shape = shape[::-1] if mapping.transposed else shape
        if mapping.vector_index is not None:
            expected_shape = (sum(other.key == mapping.key for other in self.mappings.values()),)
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
            dataset = read_json(experiment_path).get("dataset", "climbmix")
            directories.append(cache.parent.parent / "datasets" / dataset / "tokenizer")
        for directory in (*directories, parent / "tokenizer", parent):
            if (path := directory / "tokenizer.pkl").is_file():
                tokenizer, size = read_tokenizer(path), self.metadata["model_config"]["vocab_size"]
                count = sum(len(tokenizer.config[k]) for k in ("vocabulary", "special_token_names"))
                # The model's `vocab_size` may include the padding of its embedding tables.
                is_padded = size == round_up(count, Architecture.vocabulary_multiple)
                return tokenizer.pad_vocabulary(size) if is_padded else tokenizer
        raise FileNotFoundError(
            f"There is no tokenizer.pkl in {self.directory} or {cache / 'tokenizer'}. "
            "Copy it there, or pass `preprocessor=None` to use token ids."
        )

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
