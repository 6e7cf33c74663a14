"""What the exporters share: a backbone's merged weights, and the model card."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import keras
import numpy as np

from keras_nanochat.formats.transformers_layout import fits_native_class
from keras_nanochat.language_model import LanguageModel
from keras_nanochat.model.backbone import NanochatBackbone
from keras_nanochat.model.ops import compute_float32_kernel

CARD_FILE = "README.md"
CARD_TEMPLATE_PATH = Path(__file__).with_name("model_card.md.jinja")

type Scores = Mapping[str, Mapping[str, Any]]  # by task, as `evaluate` returns them


def check_convertible(backbone: NanochatBackbone) -> None:
    """Raises ValueError if the backbone computes more than its `Architecture` describes."""
    if type(backbone) is not NanochatBackbone:
        raise ValueError(
            f"{type(backbone).__name__} is a subclass of NanochatBackbone, whose code another "
            "library cannot run. Use `save_to_preset` or `model.export` instead."
        )
    if backbone.get_int8_paths():
        raise ValueError(
            "Other libraries cannot reproduce Keras's int8 layers. Export the unquantized model, "
            "with any adapters loaded by `load_lora_weights`."
        )


def get_merged_weights(backbone: NanochatBackbone) -> dict[str, np.ndarray]:
    """Returns the unquantized backbone's weights by path, with LoRA adapters merged."""
    to_numpy = keras.ops.convert_to_numpy
    arrays = {weight.path: to_numpy(weight) for weight in backbone.weights if weight.ndim < 2}
    for path, layer in backbone.get_layers_by_path().items():
        if isinstance(layer, keras.layers.Dense):
            arrays[f"{path}/kernel"] = to_numpy(compute_float32_kernel(layer))
        else:
            arrays[f"{path}/embeddings"] = to_numpy(layer.embeddings)
    return arrays


def write_model_card(directory: Path, lm: LanguageModel, format: str, scores: Scores) -> None:
    """Writes `CARD_FILE` for an export of `lm`. It has no path or text from the training run."""
    template = jinja2.Template(CARD_TEMPLATE_PATH.read_text("utf-8"), trim_blocks=True)
    card = template.render(
        architecture=lm.backbone.architecture,
        is_chat_model=lm.is_chat_model,
        format=format,
        needs_remote_code=not fits_native_class(lm.backbone.architecture),
        scores=scores,
    )
    (directory / CARD_FILE).write_text(card, encoding="utf-8")
