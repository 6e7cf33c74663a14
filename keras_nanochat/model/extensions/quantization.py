"""Weights for inference: Keras's int8 quantization, and kernels packed for decoding."""

from collections.abc import Sequence
from typing import Any

import keras
import keras_hub
from keras import ops
from keras.quantizers import Int8QuantizationConfig, QuantizationConfig

from keras_nanochat import backends
from keras_nanochat.backends import Tensor
from keras_nanochat.model.base import BaseBackbone
from keras_nanochat.model.ops import get_stored_kernel

INT8_MAX = 127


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


def list_merged_layers(backbone: BaseBackbone) -> list[list[keras.layers.Dense]]:
    """Returns the groups of layers whose kernels are concatenated: a query, a key and a value."""
    layers = backbone.get_layers_by_path() if backends.jit.prefers_merged_arrays() else {}
    prefixes = [path.removesuffix("query") for path in layers if path.endswith("/query")]
    names = "query", "key", "value"
    groups = [[layers[x + name] for name in names if x + name in layers] for x in prefixes]
    return [group for group in groups if len({dense.quantization_mode for dense in group}) == 1]


def pack_kernels(backbone: BaseBackbone, dtype: str) -> dict[str, Tensor]:
    """Returns the kernels by path, in `dtype` or int8. A merged one has its first layer's path."""
    kernels = {}
    for dense in backbone.get_dense_layers():
        check_quantization_mode(mode := dense.quantization_mode)
        kernels[dense.path] = backends.matmul.pack_kernel(get_stored_kernel(dense), mode or dtype)
    for group in list_merged_layers(backbone):
        kernels[group[0].path] = ops.concatenate([kernels.pop(dense.path) for dense in group])
    return kernels


def apply_packed_linear(
    kernels: dict[str, Tensor], dense: keras.layers.Dense, inputs: Tensor, merged: Sequence = ()
) -> Tensor:
    """Returns `dense(inputs)` in the dtype of `inputs`.

    The layers of a group in `merged` take their columns from equal matmuls, which XLA runs once.
    """
    group = next((group for group in merged if dense in group), [dense])
    kernel, start = kernels[group[0].path], sum(x.units for x in group[: group.index(dense)])

    def select_columns(sums: Tensor) -> Tensor:
        if len(group) == 1:
            return sums
        return backends.matmul.materialize_tensor(sums, 0)[..., start : start + dense.units]

    if dense.quantization_mode and backends.matmul.can_fuse_kernel_cast(inputs.dtype):
        # Quantizing the inputs would add device launches, which dominate a decode step.
        sums = backends.matmul.compute_packed_linear(inputs, ops.cast(kernel, inputs.dtype))
        outputs = select_columns(sums) / dense.kernel_scale.value
    elif dense.quantization_mode:
        # As in Keras, each token's activations are also quantized. `abs_max_quantize` is not
        # bitwise equal to this on torch, where it rounds `scale` differently.
        float_inputs = ops.cast(inputs, "float32")
        magnitude = ops.max(ops.abs(float_inputs), -1, keepdims=True)
        scale = INT8_MAX / (magnitude + keras.config.epsilon())
        int8_inputs = ops.cast(ops.round(float_inputs * scale), "int8")
        sums = select_columns(backends.matmul.compute_packed_linear(int8_inputs, kernel))
        outputs = ops.cast(sums, "float32") / (scale * dense.kernel_scale.value)
    else:
        outputs = select_columns(backends.matmul.compute_packed_linear(inputs, kernel))
    if dense.lora_enabled:
        update = ops.cast(inputs, "float32") @ dense.lora_kernel_a.value @ dense.lora_kernel_b.value
        outputs = outputs + (dense.lora_alpha / dense.lora_rank) * update
    return ops.cast(outputs, inputs.dtype)
