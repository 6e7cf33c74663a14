"""Extraction of a backbone's weights for the exporters."""

import keras
import numpy as np

from keras_nanochat.model.backbone import NanochatBackbone
from keras_nanochat.model.ops import compute_float32_kernel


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
