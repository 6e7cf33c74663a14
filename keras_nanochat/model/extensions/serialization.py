"""A backbone's config, and its loading from and saving to presets."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

import keras_hub

from keras_nanochat import backends
from keras_nanochat.config.architecture import ARCHITECTURE_FIELDS, Architecture
from keras_nanochat.formats import keras_preset, resolve
from keras_nanochat.formats.writing import saving
from keras_nanochat.model.base import BaseBackbone
from keras_nanochat.model.extensions import lora, subclasses
from keras_nanochat.utils.logging import logger

STATE_KEYS = ("format_version", "int8_layers", "lora", "trainable_weights")  # not arguments
# These keys are not loaded: Keras would construct any class that a dtype or a regularizer names.
KERAS_KEYS = ("name", "trainable", "dtype", "activity_regularizer")
# An override of one of these fields may remove a part of a trained model, as an ablation.
REMOVABLE_FIELDS = (
    "num_layers",
    "value_gate_channels",
    "use_residual_scalars",
    "use_smear",
    "use_backout",
)


def extend_config(backbone: BaseBackbone, config: dict[str, Any]) -> dict[str, Any]:
    """Adds the architecture and the layers' modes to keras-hub's `config`."""
    config = config | dataclasses.asdict(backbone.architecture)
    if not backbone.has_explicit_dtype and config["dtype"]["class_name"] == "DTypePolicy":
        config["dtype"] = None
    if int8_paths := backbone.get_int8_paths():  # keras-hub's loader drops the dtype policy map.
        config["int8_layers"] = int8_paths
    adapted_layers = list(backbone.get_lora_layers().values())
    if not all(map(lora.is_merged_on_save, adapted_layers)):
        names = sorted({layer.name for layer in adapted_layers})
        config["lora"] = {"rank": adapted_layers[0].lora_rank, "target_layer_names": names}
    if backbone.non_trainable_weights and not saving.IS_SAVING_FOR_INFERENCE.get():
        config["trainable_weights"] = [weight.path for weight in backbone.trainable_weights]
    return config | {"format_version": keras_preset.FORMAT_VERSION}


def restore_layer_modes(backbone: BaseBackbone, config: Mapping[str, Any]) -> None:
    """Quantizes layers and adds adapters as `config` says, so that its weights can be loaded."""
    for path, layer in backbone.get_layers_by_path().items():
        if path in config.get("int8_layers", []) and not layer.quantization_mode:
            layer.quantize("int8")
    if "lora" in config:
        backbone.enable_lora(**config["lora"])
    if "trainable_weights" in config:  # The optimizer's stored state is for these weights.
        for weight in backbone.weights:
            weight.trainable = weight.path in config["trainable_weights"]


def load_backbone[Backbone: BaseBackbone](
    cls: type[Backbone], source: resolve.PresetSource, load_weights: bool, **overrides: Any
) -> Backbone:
    """Returns the backbone in `source`, as its stored class if that is a subclass of `cls`."""
    if overrides.get("dtype") == "bfloat16":  # Weights stay in float32, so they can be trained.
        overrides["dtype"] = "mixed_bfloat16"
    if isinstance(source, keras_preset.UntrainedPreset):
        if load_weights:
            logger.info(f"{source.name} has untrained weights and a tokenizer meant for testing.")
        # Fields that the preset leaves out, such as `short_window`, follow the overrides.
        return cls(**keras_preset.BUILT_IN_PRESETS[source.name]["architecture"] | overrides)
    name, origin = getattr(source, "registered_name", None), getattr(source, "origin", {})
    stored_class = subclasses.find_backbone_class(cls, name, origin)
    if not issubclass(stored_class, cls):
        return _convert_backbone(cls, stored_class, source, load_weights, overrides)
    architecture = source.read_architecture()
    stored_config = getattr(source, "config", {})
    known_keys = (*ARCHITECTURE_FIELDS, *STATE_KEYS, *KERAS_KEYS)
    subclass_arguments = {k: v for k, v in stored_config.items() if k not in known_keys}
    config = dataclasses.asdict(architecture) | subclass_arguments | overrides
    if not load_weights:
        return stored_class(**config)
    _check_overrides(architecture, overrides)
    backbone = stored_class(**config, initialize_weights=False)
    if isinstance(source, keras_preset.SavedPreset):
        restore_layer_modes(backbone, stored_config)
        with keras_preset.wrap_read_errors(source.weights_path):
            backbone.load_weights(str(source.weights_path))
    else:
        for weight in backbone.weights:
            weight.assign(source.read_weight(weight.path, weight.shape))
    return backbone


def _check_overrides(stored: Architecture, overrides: Mapping[str, Any]) -> None:
    """Rejects overrides that need other weights. Keras would ignore the unused stored ones."""

    def describe_weights(architecture: Architecture) -> tuple:
        return architecture.parameters, architecture.value_embedding_layers

    changes = {k: v for k, v in overrides.items() if k in ARCHITECTURE_FIELDS}
    changes = {name: value for name, value in changes.items() if value != getattr(stored, name)}
    if removals := {k: changes.pop(k) for k in REMOVABLE_FIELDS if k in changes}:
        reduced = dataclasses.replace(stored, **removals)
        is_smaller = all(value < getattr(stored, name) for name, value in removals.items())
        has_gates = set(reduced.value_embedding_layers) <= set(stored.value_embedding_layers)
        if is_smaller and has_gates and not removals.get("value_gate_channels"):
            logger.warning(
                f"{_format_fields(removals)} leaves {stored.parameters - reduced.parameters:,} of "
                "the preset's trained parameters unused."
            )
            stored = reduced
        else:
            changes |= removals
    if describe_weights(dataclasses.replace(stored, **changes)) != describe_weights(stored):
        stored_values = {name: getattr(stored, name) for name in changes}
        raise ValueError(
            f"{_format_fields(changes)} needs other weights than the preset, which has "
            f"{_format_fields(stored_values)}. Omit it, or pass load_weights=False."
        )


def _format_fields(fields: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in fields.items())


def _convert_backbone[Backbone: BaseBackbone](
    cls: type[Backbone],
    stored_class: type[BaseBackbone],
    source: resolve.PresetSource,
    load_weights: bool,
    overrides: dict[str, Any],
) -> Backbone:
    """Loads another class's preset into `cls`, by weight path. H5 keys contain class names."""
    backbone = cls(**dataclasses.asdict(source.read_architecture()) | overrides)
    if not load_weights:
        return backbone
    weights = {weight.path: weight for weight in backbone.weights}
    for stored in load_backbone(stored_class, source, load_weights=True).weights:
        weight = weights.pop(stored.path, None)
        if weight is None or (weight.shape, weight.dtype) != (stored.shape, stored.dtype):
            raise ValueError(
                f"The preset holds a {stored_class.__name__}, whose {stored.dtype} weight "
                f"{stored.path} of shape {stored.shape} has no match in {cls.__name__}. Pass "
                "load_weights=False to train from scratch."
            )
        weight.assign(stored.value)
    if weights:
        logger.info(
            f"These weights are not in the preset, and are untrained: {', '.join(weights)}."
        )
    return backbone


def save_to_preset(
    backbone: BaseBackbone, preset_dir: str | os.PathLike, max_shard_size: float = 10
) -> None:
    """Saves a keras-hub preset without the dtype policy. All processes must call it.

    Args:
        preset_dir: The output directory.
        max_shard_size: The maximum size of each weights file, in gigabytes.

    Example:
    ```python
    kn.from_preset().backbone.save_to_preset("backbone")
    ```
    """
    with backends.distributed.gather_variables(backbone.weights):
        if not backends.distributed.is_primary_process():
            return
        with saving.stage_preset(preset_dir) as directory:
            keras_hub.models.Backbone.save_to_preset(backbone, str(directory), max_shard_size)
            saved = json.loads((directory / "config.json").read_text())
            saved["config"]["dtype"] = None  # keras-hub cannot load a preset with a mixed policy.
            saved["origin"] = subclasses.describe_origin(type(backbone))
            (directory / "config.json").write_text(json.dumps(saved, indent=4))
