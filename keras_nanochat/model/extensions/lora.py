"""keras-hub's LoRA on a backbone, and the storage of adapters."""

import functools
import os
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path

import h5py
import keras
import keras_hub

from keras_nanochat import backends
from keras_nanochat.backends import Tensor
from keras_nanochat.formats.writing import saving
from keras_nanochat.model.base import BaseBackbone
from keras_nanochat.model.extensions.quantization import is_gate_layer
from keras_nanochat.model.ops import compute_float32_kernel, get_stored_kernel
from keras_nanochat.utils.integers import check_range

LORA_FORMAT_VERSION = 1


def enable_lora(
    backbone: BaseBackbone, rank: int, target_layer_names: Sequence[str] | None = None
) -> None:
    """Freezes the weights and adds trainable LoRA adapters.

    Args:
        rank: The rank of each adapter.
        target_layer_names: The `Dense` layers to adapt. Defaults to `["query", "value"]`.

    Example:
    ```python
    kn.from_preset().backbone.enable_lora(4, ["query", "key", "value"])
    ```
    """
    names = ["query", "value"] if target_layer_names is None else target_layer_names
    valid_names = sorted({x.name for x in backbone.get_dense_layers() if not is_gate_layer(x)})
    if isinstance(names, str) or not names or set(names) - set(valid_names):
        raise ValueError(f"target_layer_names={names!r} must be a list of names in {valid_names}.")
    check_range("rank", rank, 1, integer=True)
    if backbone.get_lora_layers():
        raise ValueError(
            "LoRA is already enabled, and `fit` trains the existing adapters. Unless the model is "
            "int8, saving a preset merges them, and the loaded preset takes new ones."
        )
    keras_hub.models.Backbone.enable_lora(backbone, int(rank), list(names))
    for dense in backbone.get_lora_layers().values():  # Keras's `quantize` would skip a subclass.
        dense.save_own_variables = functools.partial(_save_dense_variables, dense)
        dense.load_own_variables = functools.partial(_load_dense_variables, dense)


def is_merged_on_save(dense: keras.layers.Dense) -> bool:
    """A `.keras` file keeps adapters, to resume. So does int8, whose rounding would erase them."""
    return saving.IS_SAVING_FOR_INFERENCE.get() and not dense.quantization_mode


def _list_variables(dense: keras.layers.Dense) -> list[keras.Variable]:
    scales = [dense.kernel_scale] if dense.quantization_mode else []
    return [get_stored_kernel(dense), *scales, dense.lora_kernel_a, dense.lora_kernel_b]


def _save_dense_variables(dense: keras.layers.Dense, store: MutableMapping[str, Tensor]) -> None:
    """Keras would always merge the adapter, and round the sum to the compute dtype."""
    values = [compute_float32_kernel(dense)] if is_merged_on_save(dense) else _list_variables(dense)
    for index, value in enumerate(values):
        store[str(index)] = value


def _load_dense_variables(dense: keras.layers.Dense, store: Mapping[str, Tensor]) -> None:
    """Keras would zero both matrices of an adapter that is not stored, which then cannot train."""
    variables, stored_count = _list_variables(dense), len(store.keys())
    if stored_count not in (len(variables), len(variables) - 2):
        raise ValueError(
            f"{dense.path} must be int8 in both the model and the file, or in neither."
        )
    dense.lora_kernel_b.assign(keras.ops.zeros(dense.lora_kernel_b.shape))
    for index in range(stored_count):
        variables[index].assign(store[str(index)])


def save_lora_weights(backbone: BaseBackbone, filepath: str | os.PathLike) -> None:
    """Saves only the LoRA adapters. All processes must call it.

    Args:
        filepath: A path that ends in `.lora.h5`.

    Example:
    ```python
    backbone = kn.from_preset().backbone
    backbone.enable_lora(4)
    backbone.save_lora_weights("adapters.lora.h5")
    ```
    """
    path = Path(filepath).expanduser()
    if not (layers := backbone.get_lora_layers()):
        raise ValueError("The model has no LoRA adapters. Call `enable_lora(rank)` first.")
    if not path.name.endswith(".lora.h5"):
        raise ValueError(f"filepath={path} must end in `.lora.h5`.")
    with backends.distributed.gather_variables(weights := _get_adapter_weights(layers)):
        if backends.distributed.is_primary_process():
            with saving.create_lora_file(path) as file:
                rank = weights[0].shape[1]
                file.attrs.update(format_version=LORA_FORMAT_VERSION, rank=rank, layers=[*layers])
                for index, weight in enumerate(weights):
                    file[str(index)] = keras.ops.convert_to_numpy(weight)


def load_lora_weights(backbone: BaseBackbone, filepath: str | os.PathLike) -> None:
    """Loads LoRA adapters, enabling LoRA with the stored rank and layers if necessary.

    Args:
        filepath: A file that `save_lora_weights` wrote.

    Example:
    ```python
    backbone = kn.from_preset().backbone
    backbone.enable_lora(4)
    backbone.save_lora_weights("adapters.lora.h5")
    kn.from_preset().backbone.load_lora_weights("adapters.lora.h5")
    ```
    """
    path = Path(filepath).expanduser()
    try:
        with h5py.File(path) as file:
            version, rank = (int(file.attrs[name]) for name in ("format_version", "rank"))
            layer_paths = list(file.attrs["layers"])
            arrays = [file[str(index)][()] for index in range(2 * len(layer_paths))]
    except (OSError, KeyError) as error:
        raise ValueError(f"{path} is missing, corrupt or not a LoRA file: {error}") from None
    if version > LORA_FORMAT_VERSION:
        raise ValueError(f"{path} is in format {version}. Upgrade keras_nanochat.")
    names = sorted({layer_path.rpartition("/")[2] for layer_path in layer_paths})
    target_layers = {p: x for p, x in backbone.get_layers_by_path().items() if x.name in names}
    layers, shapes = backbone.get_lora_layers() or target_layers, []
    for layer in layers.values():
        layer_rank = layer.lora_rank or rank
        shapes += [(layer.kernel.shape[0], layer_rank), (layer_rank, layer.units)]
    if list(layers) != layer_paths or shapes != [array.shape for array in arrays]:
        raise ValueError(
            f"{path} has adapters of {rank=} for {names}, whose layers or shapes do not match the "
            "model. Load them into a new copy of their base model."
        )
    if not backbone.get_lora_layers():
        backbone.enable_lora(rank, names)
    for weight, array in zip(_get_adapter_weights(layers), arrays, strict=True):
        weight.assign(array)


def _get_adapter_weights(layers: dict[str, keras.layers.Dense]) -> list[keras.Variable]:
    return [w for layer in layers.values() for w in (layer.lora_kernel_a, layer.lora_kernel_b)]
