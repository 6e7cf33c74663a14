"""Export to upstream's cache layout, which its PyTorch code loads."""

import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from keras_nanochat import backends
from keras_nanochat.config.architecture import ARCHITECTURE_FIELDS, Architecture
from keras_nanochat.exporters.common import check_convertible, get_merged_weights
from keras_nanochat.formats import upstream
from keras_nanochat.formats.writing import ownership
from keras_nanochat.language_model import LanguageModel
from keras_nanochat.model.backbone import NanochatBackbone

EXPORTED_FIELDS = upstream.CONFIG_FIELDS | {"window_pattern": "window_pattern"}


def _check_exportable(backbone: NanochatBackbone) -> None:
    """Upstream reads `EXPORTED_FIELDS` from a checkpoint and hard-codes all other fields."""
    check_convertible(backbone)
    actual = backbone.architecture
    expected = Architecture(**{name: getattr(actual, name) for name in EXPORTED_FIELDS.values()})
    names = {*ARCHITECTURE_FIELDS, "windows", "padded_vocabulary_size"}
    if differences := [
        f"{name} is {getattr(actual, name)} and not {getattr(expected, name)}"
        for name in sorted(names - {"short_window", "vocabulary_multiple"})
        if getattr(actual, name) != getattr(expected, name)
    ]:
        raise ValueError(
            f"Upstream cannot load this architecture: {'; '.join(differences)}. Only the current "
            "architecture version with its defaults can be exported. "
            "Use the format `transformers` or `keras` instead."
        )


def _build_state_dict(backbone: NanochatBackbone) -> dict[str, np.ndarray]:
    weights = get_merged_weights(backbone)
    state: dict[str, Any] = {}
    for path, mapping in upstream.build_weight_mappings(backbone.architecture).items():
        array = weights.pop(path)
        if mapping.vector_index is None:
            state[mapping.key] = array.T if mapping.transposed else array
        else:
            state.setdefault(mapping.key, []).append(array)
    return {key: np.array(array, "float32", order="C") for key, array in state.items()}


def _build_metadata(lm: LanguageModel) -> dict[str, Any]:
    """Returns the model config and the settings that upstream's fine-tuning inherits."""
    architecture = lm.backbone.architecture
    flags = {name: getattr(lm.recipe, name) for name in upstream.INHERITED_FLAGS}
    return {
        "step": 0,
        "model_config": {key: getattr(architecture, name) for key, name in EXPORTED_FIELDS.items()},
        "user_config": flags | ({} if lm.is_chat_model else {"depth": architecture.num_layers}),
        "max_seq_len": architecture.max_sequence_length,
        "total_batch_size": lm.recipe.compute_batch_tokens(architecture),
    }


def export_nanochat(lm: LanguageModel, cache: Path) -> Path:
    """Writes `lm` and its tokenizer under `cache`. Returns the checkpoint's directory."""
    torch, tokenizer = upstream.import_torch(), lm.tokenizer
    _check_exportable(lm.backbone)
    stage = "chatsft_checkpoints" if lm.is_chat_model else "base_checkpoints"
    directory = cache / stage / f"d{lm.backbone.architecture.num_layers}"
    if directory.exists():
        raise FileExistsError(f"{directory} already exists. Delete it or choose another `out`.")
    if (tokenizer_path := cache / "tokenizer" / "tokenizer.pkl").exists():
        config = tokenizer.get_config() | {"vocabulary": tokenizer.get_ordinary_tokens()}
        if not upstream.read_tokenizer(tokenizer_path).config.items() <= config.items():
            raise FileExistsError(f"{tokenizer_path} is another tokenizer. Choose another `out`.")
    with backends.distributed.gather_variables(lm.backbone.weights):
        if not backends.distributed.is_primary_process():
            return directory
        state = {key: torch.from_numpy(x) for key, x in _build_state_dict(lm.backbone).items()}
    contents = {
        directory / "model_000000.pt": state,
        directory / "meta_000000.json": json.dumps(_build_metadata(lm), indent=2).encode(),
        tokenizer_path: pickle.dumps(tokenizer.build_upstream_encoding()),
        cache / "tokenizer" / "token_bytes.pt": torch.from_numpy(tokenizer.get_token_byte_counts()),
    }
    with ownership.stage_files(cache) as staging_directory:
        for path, content in contents.items():
            if not path.exists():
                _write_file(staging_directory / path.relative_to(cache), content)
    return directory


def _write_file(path: Path, content: object) -> None:
    """Writes bytes as they are, and tensors with `torch.save`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
        return
    with path.open("wb") as file:
        try:
            upstream.import_torch().save(content, file)
        except RuntimeError as error:  # After a failed write, torch cannot finish its archive.
            raise error.__context__ or error from None
