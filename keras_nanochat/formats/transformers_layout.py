"""nanochat's config, weight names and tokenizer in transformers, and a reader that runs no code."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (It gives NumPy the bfloat16 that safetensors asks for by name.)
import numpy as np
import safetensors
import tokenizers
from tokenizers import pre_tokenizers

from keras_nanochat.config.architecture import ARCHITECTURE_FIELDS, Architecture
from keras_nanochat.config.recipe import Recipe
from keras_nanochat.formats import keras_preset, upstream
from keras_nanochat.formats.keras_preset import StoredTokenizer
from keras_nanochat.formats.upstream import WeightMapping, WeightMappings

WEIGHTS_FILE, TEMPLATE_FILE = "model.safetensors", "chat_template.jinja"
NATIVE_MODEL_TYPE, CUSTOM_MODEL_TYPE = "nanochat", "keras_nanochat"
VERSION_KEY, EXPORT_VERSION = "keras_nanochat_format_version", 1
# The `Architecture` field of each standard key. The other fields are stored under their own names.
STANDARD_FIELDS = {
    "vocab_size": "vocabulary_size",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_query_heads",
    "num_key_value_heads": "num_key_value_heads",
    "hidden_size": "hidden_dim",
    "max_position_embeddings": "max_sequence_length",
    "final_logit_softcapping": "logit_soft_cap",
    "rms_norm_eps": "norm_epsilon",
    "tie_word_embeddings": "tie_embeddings",
}
CONVERTED_FIELDS = ("mlp_activation", "mlp_ratio", "rope_max_wavelength")
EXTRA_FIELDS = [
    name
    for name in ARCHITECTURE_FIELDS
    if name not in (*STANDARD_FIELDS.values(), *CONVERTED_FIELDS)
]
ACTIVATIONS = {"relu2": "relu_squared", "gelu": "gelu", "swiglu": "swiglu"}
# The values that transformers' own class hard-codes, and the defaults of its config.
NATIVE_FIELDS: dict[str, Any] = {
    "query_key_scale": 1.0,
    "value_gate_channels": 0,
    "use_residual_scalars": False,
    "use_smear": False,
    "use_backout": False,
    "use_norm_scales": False,
    "learnable_rmsnorm": False,
    "use_document_mask": False,
}
NATIVE_DEFAULTS: dict[str, Any] = {
    "num_key_value_heads": None,
    "max_position_embeddings": 2048,
    "intermediate_size": 8192,
    "hidden_act": "relu2",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "final_logit_softcapping": 15.0,
    "tie_word_embeddings": False,
}
LAYER_MATRICES = {
    "attention/query": "self_attn.q_proj",
    "attention/key": "self_attn.k_proj",
    "attention/value": "self_attn.v_proj",
    "attention/output": "self_attn.o_proj",
    "feedforward_input": "mlp.fc1",
    "feedforward_output": "mlp.fc2",
}
LAYER_NORMS = {"attention_norm": "input_layernorm", "feedforward_norm": "post_attention_layernorm"}
# The weights whose first axis is the vocabulary, which transformers stores without padding.
VOCABULARY_KEY_SUFFIXES = ("embed_tokens.weight", "value_embedding.weight", "lm_head.weight")
# Byte-level BPE stores a printable Latin-1 byte as its character, and the others from U+0100 on.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(256)) - set(_PRINTABLE_BYTES))
CHARACTERS = {b: chr(b) for b in _PRINTABLE_BYTES} | {
    byte: chr(0x100 + index) for index, byte in enumerate(_OTHER_BYTES)
}
BYTES = {character: byte for byte, character in CHARACTERS.items()}
# The chat template escapes special tokens in messages, and this normalizer restores their text.
ESCAPED_PREFIX, PREFIX = "<\ufdd0|", "<|"
NORMALIZER = {"type": "Replace", "pattern": {"String": ESCAPED_PREFIX}, "content": PREFIX}


def fits_native_class(architecture: Architecture) -> bool:
    """Returns whether transformers' `NanoChatForCausalLM` computes this architecture."""
    return (
        all(getattr(architecture, name) == value for name, value in NATIVE_FIELDS.items())
        and min(architecture.windows) >= architecture.max_sequence_length
        and architecture.mlp_activation != "swiglu"
    )


def build_config(architecture: Architecture) -> dict[str, Any]:
    """Returns the entries of `config.json` that describe `architecture`."""
    fields = dataclasses.asdict(architecture)
    if architecture.use_document_mask:
        fields["document_start_token_id"] = architecture.bos_token_id
    return {
        "model_type": NATIVE_MODEL_TYPE if fits_native_class(architecture) else CUSTOM_MODEL_TYPE,
        **{key: fields[name] for key, name in STANDARD_FIELDS.items()},
        "intermediate_size": architecture.intermediate_dim,
        "hidden_act": next(k for k, v in ACTIVATIONS.items() if v == architecture.mlp_activation),
        "rope_parameters": {"rope_type": "default", "rope_theta": fields["rope_max_wavelength"]},
        VERSION_KEY: EXPORT_VERSION,
        **{name: fields[name] for name in EXTRA_FIELDS},
    }


def parse_config(config: Mapping[str, Any]) -> Architecture:
    """Returns the architecture of a `config.json` from `build_config` or from transformers."""
    config = NATIVE_DEFAULTS | dict(config)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    unsupported = {
        "rope_type": rope.get("rope_type", rope.get("type", "default")) != "default",
        "hidden_act": config["hidden_act"] not in ACTIVATIONS,
        "attention_bias": config.get("attention_bias"),
        "final_logit_softcapping": config["final_logit_softcapping"] is None,
    }
    if keys := [key for key, is_unsupported in unsupported.items() if is_unsupported]:
        raise ValueError(f"NanochatBackbone has no option for its {' and '.join(keys)}")
    fields: dict[str, Any] = {name: config[key] for key, name in STANDARD_FIELDS.items()} | {
        "mlp_activation": ACTIVATIONS[config["hidden_act"]],
        "mlp_ratio": config["intermediate_size"] / config["hidden_size"],
        "rope_max_wavelength": rope.get("rope_theta", config["rope_theta"]),
    }
    if VERSION_KEY in config:
        return Architecture(**fields, **{k: config[k] for k in EXTRA_FIELDS if k in config})
    return Architecture(**fields | NATIVE_FIELDS, window_pattern="L")


def build_weight_mappings(architecture: Architecture) -> WeightMappings:
    """Returns the mapping of each weight, by weight path. A scalar is stored with shape `[1]`."""
    table = "tied_embedding" if architecture.tie_embeddings else "token_embedding"
    arrays = {f"{table}/embeddings": "model.embed_tokens"}
    matrices = {} if architecture.tie_embeddings else {"exit/head": "lm_head"}
    scalars = {}
    if architecture.use_smear:
        matrices["entry/smear_gate"] = "model.smear_gate"
        scalars["entry/smear_lambda"] = "model.smear_lambda"
    if architecture.use_backout:
        scalars["exit/backout_lambda"] = "model.backout_lambda"
    scales = architecture.norm_scale_names
    if scales:
        arrays[f"exit/{scales['final_norm']}"] = "model.norm"
    for index in range(architecture.num_layers):
        path, key = f"transformer_layer_{index}", f"model.layers.{index}"
        matrices |= {f"{path}/{name}": f"{key}.{x}" for name, x in LAYER_MATRICES.items()}
        if architecture.mlp_activation == "swiglu":
            matrices[f"{path}/feedforward_gate"] = f"{key}.mlp.gate_proj"
        if index in architecture.value_embedding_layers:
            matrices[f"{path}/attention/gate"] = f"{key}.self_attn.value_gate"
            arrays[f"value_embedding_{index}/embeddings"] = f"{key}.self_attn.value_embedding"
        if architecture.use_residual_scalars:
            scalars |= {f"{path}/{x}": f"{key}.{x}" for x in ("residual_lambda", "x0_lambda")}
        arrays |= {
            f"{path}/{scales[n]}": f"{key}.{x}" for n, x in LAYER_NORMS.items() if n in scales
        }
    return (
        {path: WeightMapping(f"{key}.weight") for path, key in arrays.items()}
        | {
            f"{p}/kernel": WeightMapping(f"{k}.weight", transposed=True)
            for p, k in matrices.items()
        }
        | {path: WeightMapping(key, vector_index=0) for path, key in scalars.items()}
    )


def _format_token(token: bytes) -> str:
    return "".join(CHARACTERS[byte] for byte in token)


def _find_last_merge(token: bytes, ranks: Mapping[bytes, int]) -> list[bytes]:
    """Applies tiktoken's merges to the bytes of `token`, until two parts remain or none applies."""
    parts = [bytes([byte]) for byte in token]
    while len(parts) > 2:
        pairs = (parts[index] + parts[index + 1] for index in range(len(parts) - 1))
        candidates = [(ranks[pair], index) for index, pair in enumerate(pairs) if pair in ranks]
        if not candidates:
            break
        _, index = min(candidates)
        parts[index : index + 2] = [parts[index] + parts[index + 1]]
    return parts


def build_tokenizer(
    vocabulary: Sequence[bytes], split_pattern: str, special_names: Sequence[str], bos: str
) -> tokenizers.Tokenizer:
    """Returns a tokenizer with tiktoken's results, whose `add_special_tokens` prepends `bos`."""
    ranks = {token: rank for rank, token in enumerate(vocabulary)}
    # In any text, a token is formed from the same two parts as when it is encoded alone.
    last_merges = (_find_last_merge(token, ranks) for token in vocabulary)
    merges = [(_format_token(x[0]), _format_token(x[1])) for x in last_merges if len(x) == 2]
    token_ids = {_format_token(token): rank for token, rank in ranks.items()}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(token_ids, merges, ignore_merges=True))
    tokenizer.normalizer = tokenizers.normalizers.Replace(ESCAPED_PREFIX, PREFIX)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(split_pattern), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_names))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{bos} $A",
        pair=f"{bos} $A {bos} $B",
        special_tokens=[(bos, tokenizer.token_to_id(bos))],
    )
    return tokenizer


def read_tokenizer(path: Path) -> StoredTokenizer:
    """Reads a byte-level BPE tokenizer whose ids follow the order of its merges."""
    try:
        stored = json.loads(path.read_bytes())
        split, byte_level = stored["pre_tokenizer"]["pretokenizers"]
        changes_text = stored["normalizer"] not in (None, NORMALIZER)
        if changes_text or byte_level["add_prefix_space"] or byte_level["use_regex"]:
            raise ValueError("it changes or splits the text differently")
        special_ids = {token["content"]: token["id"] for token in stored["added_tokens"]}
        ranks = {k: v for k, v in stored["model"]["vocab"].items() if k not in special_ids}
        tokens, names = upstream.sort_tokens(ranks, special_ids)
        # A merge is a pair, or in older files one string with a space.
        merged_ids = [ranks["".join(merge).replace(" ", "")] for merge in stored["model"]["merges"]]
        if merged_ids != sorted(merged_ids):
            raise ValueError("its ids are not in the order of its merges")
        vocabulary = [bytes(BYTES[character] for character in token) for token in tokens]
        config = {"split_pattern": split["pattern"]["Regex"], "special_token_names": names}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(
            f"{path} is missing, corrupt or not a nanochat tokenizer ({error!s:.200}). Copy it "
            "again, or pass `preprocessor=None` to use token ids."
        ) from None
    return StoredTokenizer(config | {"vocabulary": vocabulary}, path)


def is_transformers_checkpoint(directory: Path) -> bool:
    """Returns whether the `config.json` in `directory` has one of nanochat's model types."""
    model_type = keras_preset.read_json(directory / "config.json").get("model_type")
    return model_type in (NATIVE_MODEL_TYPE, CUSTOM_MODEL_TYPE)


@contextlib.contextmanager
def _open_weights(path: Path) -> Iterator[safetensors.safe_open]:
    read_errors = keras_preset.wrap_read_errors(path, safetensors.SafetensorError)
    with read_errors, safetensors.safe_open(path, "numpy") as file:
        yield file


class TransformersCheckpoint:
    """A directory from `export_to_transformers`, or of transformers' own `NanoChatForCausalLM`."""

    def __init__(self, directory: Path, fetch: Callable[[Path], Path]) -> None:
        self.directory, self.fetch_file = directory, fetch
        self._config = keras_preset.read_json(directory / "config.json")
        if (version := self._config.get(VERSION_KEY, 0)) > EXPORT_VERSION:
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
            return parse_config(self._config)
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"{self.directory}/config.json is unsupported: {error!r}.") from None

    @functools.cached_property
    def mappings(self) -> WeightMappings:
        """The mappings of all stored weights."""
        mappings = build_weight_mappings(self.read_architecture())
        upstream.check_stored_keys(mappings, self.weight_files.keys(), self.directory)
        return mappings

    def read_weight(self, path: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns the float32 value of the Keras weight with this `path` and `shape`."""
        mapping = self.mappings[path]
        with _open_weights(self.weight_files[mapping.key]) as file:
            array = file.get_tensor(mapping.key).astype("float32", copy=False)
        padded_shape = tuple(shape[::-1] if mapping.transposed else shape) or (1,)
        expected_shape = padded_shape
        if mapping.key.endswith(VOCABULARY_KEY_SUFFIXES):
            expected_shape = (min(self._config["vocab_size"], padded_shape[0]), *padded_shape[1:])
        if array.shape != expected_shape:
            raise ValueError(
                f"{mapping.key} in {self.directory} has shape {array.shape}, but config.json "
                f"implies {expected_shape}. Use files from the same model."
            )
        if padding := padded_shape[0] - len(array):
            array = np.pad(array, [(0, padding), (0, 0)])
        return mapping.extract_weight(array)

    def read_tokenizer(self) -> StoredTokenizer:
        """`resize_token_embeddings` may have added more ids to the model than to the tokenizer."""
        tokenizer = read_tokenizer(self.directory / "tokenizer.json")
        return tokenizer.pad_vocabulary(self._config["vocab_size"])

    def read_recipe(self) -> Recipe:
        return Recipe(**self._config.get("recipe", {}) if VERSION_KEY in self._config else {})

    def is_chat_model(self) -> bool:
        """transformers' own checkpoints do not record it, so a chat template is the evidence."""
        if "is_chat_model" in self._config:
            return self._config["is_chat_model"]
        path = self.directory / "tokenizer_config.json"
        has_inline_template = path.exists() and "chat_template" in keras_preset.read_json(path)
        return has_inline_template or (self.directory / TEMPLATE_FILE).exists()
