"""Mapping between upstream's state dict and Keras weights, and architecture inference."""

import math
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_nanochat.config.architecture import WINDOW_TILE, Architecture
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
    if unknown := sorted(stored_keys - expected_keys):
        hint = "Forks with another architecture are not supported."
        raise ValueError(f"{path} has the unknown weights {unknown}. {hint}")
    if missing := sorted(expected_keys - stored_keys):
        raise ValueError(f"{path} lacks the weights {missing}.")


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
