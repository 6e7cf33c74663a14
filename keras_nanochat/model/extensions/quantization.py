"""Keras's int8 quantization, applied to a backbone."""

from typing import Any

import keras
import keras_hub
from keras.quantizers import Int8QuantizationConfig, QuantizationConfig

from keras_nanochat.model.base import BaseBackbone


def is_gate_layer(layer: keras.Layer) -> bool:
    """Returns whether `layer` is a value or smear gate, which is too small for int8 and LoRA."""
    return layer.path.endswith(("attention/gate", "entry/smear_gate"))


def check_quantization_mode(mode: str | None, config: QuantizationConfig | None = None) -> None:
    """Raises ValueError unless `mode` and `config` are None or Keras's default int8."""
    has_custom_config = config and config.get_config() != Int8QuantizationConfig().get_config()
    if mode not in (None, "int8") or has_custom_config:
        raise ValueError(f'Quantization {mode=}, {config=} is not supported. Use mode="int8".')


def quantize_backbone(backbone: BaseBackbone, mode: str | None = None, **kwargs: Any) -> None:
    """Converts the kernels and embedding tables to int8, in place.

    Args:
        mode: "int8", the only supported mode.
        **kwargs: The arguments of `keras.Model.quantize`. By default, `filters` selects
            every layer except the gates, and `verbose` is False.

    Example:
    ```python
    kn.from_preset().backbone.quantize("int8")
    ```
    """
    check_quantization_mode(mode, kwargs.pop("config", None))
    if backbone.get_int8_paths():
        raise ValueError("The model is already quantized to int8.")
    layers = [x for x in backbone.get_layers_by_path().values() if not is_gate_layer(x)]
    filters = kwargs.pop("filters", None) or (lambda layer: layer in layers)
    kwargs.setdefault("verbose", False)
    keras_hub.models.Backbone.quantize(backbone, "int8", filters=filters, **kwargs)
