"""Export to a directory that Hugging Face transformers loads. It needs neither it nor torch."""

import dataclasses
import errno
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from keras_nanochat import backends
from keras_nanochat.exporters import common
from keras_nanochat.formats import transformers_layout as layout
from keras_nanochat.formats.transformers_layout import TEMPLATE_FILE, WEIGHTS_FILE
from keras_nanochat.formats.writing import ownership
from keras_nanochat.language_model import LanguageModel
from keras_nanochat.model.backbone import NanochatBackbone

MODELING_PATH = Path(__file__).with_name("modeling_keras_nanochat.py")
AUTO_CLASSES = {
    "AutoConfig": "KerasNanochatConfig",
    "AutoModel": "KerasNanochatModel",
    "AutoModelForCausalLM": "KerasNanochatForCausalLM",
}


def _write_json(path: Path, contents: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n")


def _build_tensors(backbone: NanochatBackbone) -> dict[str, np.ndarray]:
    weights, tensors = common.get_merged_weights(backbone), {}
    for path, mapping in layout.build_weight_mappings(backbone.architecture).items():
        array = weights.pop(path).T if mapping.transposed else weights.pop(path)
        if mapping.key.endswith(layout.VOCABULARY_KEY_SUFFIXES):
            array = array[: backbone.architecture.vocabulary_size]
        tensors[mapping.key] = np.ascontiguousarray(array, "float32")  # A scalar gets shape [1].
    return tensors


def _write_model(lm: LanguageModel, tensors: dict[str, np.ndarray], directory: Path) -> None:
    config: dict[str, Any] = {"architectures": ["NanoChatForCausalLM"], "dtype": "float32"}
    if not layout.fits_native_class(architecture := lm.backbone.architecture):
        shutil.copyfile(MODELING_PATH, directory / MODELING_PATH.name)
        config["architectures"] = [AUTO_CLASSES["AutoModelForCausalLM"]]
        config["auto_map"] = {k: f"{MODELING_PATH.stem}.{v}" for k, v in AUTO_CLASSES.items()}
    # With a `pad_token_id`, which is BOS, transformers would never train that embedding.
    token_ids: dict[str, Any] = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    if lm.preprocessor is not None:
        bos_id, end_id = lm.tokenizer.start_token_id, lm.tokenizer.end_token_id
        token_ids |= {"bos_token_id": bos_id, "eos_token_id": [end_id, bos_id]}
        _write_json(directory / "generation_config.json", token_ids | {"pad_token_id": bos_id})
    config |= layout.build_config(architecture) | token_ids
    config |= {"is_chat_model": lm.is_chat_model, "recipe": dataclasses.asdict(lm.recipe)}
    _write_json(directory / "config.json", config)
    try:
        safetensors.numpy.save_file(tensors, directory / WEIGHTS_FILE, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(errno.EIO, str(error)) from error
    shutil.copymode(directory / "config.json", directory / WEIGHTS_FILE)  # It is created as 0600.


def _write_tokenizer(lm: LanguageModel, directory: Path) -> None:
    tokenizer = lm.tokenizer
    converted = layout.build_tokenizer(
        tokenizer.get_ordinary_tokens(),
        tokenizer.split_pattern,
        tokenizer.special_token_names,
        tokenizer.start_token,
    )
    (directory / "tokenizer.json").write_text(converted.to_str(), encoding="utf-8")
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": tokenizer.start_token,
        "eos_token": tokenizer.end_token if lm.is_chat_model else tokenizer.start_token,
        "pad_token": tokenizer.pad_token,
        "padding_side": "left",
        "model_max_length": lm.backbone.architecture.max_sequence_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    _write_json(directory / "tokenizer_config.json", config)
    shutil.copyfile(Path(__file__).with_name(TEMPLATE_FILE), directory / TEMPLATE_FILE)


def export_transformers(
    lm: LanguageModel, path: str | os.PathLike, scores: common.Scores | None = None
) -> None:
    """Writes a directory that transformers loads, with any LoRA adapters merged.

    It has float32 safetensors, a fast tokenizer, a chat template, a generation config and a model
    card. Unless transformers' own nanochat class fits the architecture, it also has a modeling
    file, and loading needs `trust_remote_code=True`. All processes must call this method.

    Args:
        path: The output directory. Only the unedited files of an earlier export are replaced.
        scores: Results of `keras_nanochat.evaluate`, for the model card.

    Example:
    ```python
    kn.from_preset().export_to_transformers("for_transformers")
    print(kn.from_preset("for_transformers").chat("Hello", max_new_tokens=8))
    ```
    """
    output_directory = ownership.resolve_output_path(path)
    common.check_convertible(lm.backbone)
    with backends.distributed.gather_variables(lm.backbone.weights):
        if not backends.distributed.is_primary_process():
            return
        tensors = _build_tensors(lm.backbone)
    with ownership.stage_export(output_directory) as directory:
        _write_model(lm, tensors, directory)
        if lm.preprocessor is not None:
            _write_tokenizer(lm, directory)
        common.write_model_card(directory, lm, "transformers", scores or {})
