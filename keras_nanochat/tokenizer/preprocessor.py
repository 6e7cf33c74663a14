"""The keras-hub preprocessor, which maps each text to one padded sequence."""

import os
import warnings
from typing import Any, Self

import keras
import keras_hub

from keras_nanochat.formats import keras_preset, resolve
from keras_nanochat.formats.writing import saving
from keras_nanochat.model.backbone import NanochatBackbone
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils.imports import enable_tf_data


@keras.saving.register_keras_serializable(package="keras_nanochat")
class NanochatCausalLMPreprocessor(keras_hub.models.CausalLMPreprocessor):
    """Maps texts to `({"token_ids", "padding_mask"}, targets, sample_weights)`.

    BOS is both the start token and the padding token. A text longer than `sequence_length` is
    truncated, with a warning. `NanochatCausalLM.fit` packs texts instead, without truncation.

    Args:
        tokenizer: A `NanochatTokenizer`.
        sequence_length: The number of tokens in each output sequence.
        add_start_token: Whether to prepend BOS.
        add_end_token: Whether to append `<|assistant_end|>`, which upstream does not.

    Example:
    ```python
    tokenizer = kn.NanochatTokenizer.from_preset("nanochat_demo")
    preprocessor = kn.NanochatCausalLMPreprocessor(tokenizer, sequence_length=16)
    inputs, targets, sample_weights = preprocessor(["Tom saw a ball."])
    ```
    """

    backbone_cls = NanochatBackbone
    tokenizer_cls = NanochatTokenizer
    presets = keras_preset.BUILT_IN_PRESETS

    def __init__(
        self,
        tokenizer: NanochatTokenizer,
        sequence_length: int = 2048,
        add_start_token: bool = True,
        add_end_token: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(tokenizer, sequence_length, add_start_token, add_end_token, **kwargs)

    @classmethod
    def from_preset(cls, preset: str | os.PathLike, **kwargs: Any) -> Self:
        """Loads the preprocessor of a preset.

        Args:
            preset: Any value that `keras_nanochat.from_preset` accepts.
            **kwargs: The `step` of an upstream checkpoint, and overrides of constructor arguments.
                `load_weights` is ignored.

        Returns:
            A `NanochatCausalLMPreprocessor`.

        Example:
        ```python
        kn.NanochatCausalLMPreprocessor.from_preset("nanochat_demo", sequence_length=16)
        ```
        """
        kwargs.pop("load_weights", None)
        return cls.from_source(resolve.resolve_preset(preset, kwargs.pop("step", None)), **kwargs)

    @classmethod
    def from_source(
        cls, source: resolve.PresetSource, context_length: int | None = None, **kwargs: Any
    ) -> Self:
        """Implements `from_preset`. `context_length` overrides the stored `sequence_length`."""
        config = {}
        if isinstance(source, keras_preset.SavedPreset):
            saved = source.read_optional_config("preprocessor.json")
            names = ("sequence_length", "add_start_token", "add_end_token")
            config = {name: saved[name] for name in names if name in saved}
        if context_length or not config:
            context_length = context_length or source.read_architecture().max_sequence_length
            config["sequence_length"] = context_length
        if "tokenizer" not in kwargs:
            config["tokenizer"] = NanochatTokenizer.from_stored(source.read_tokenizer())
        return cls(**config | kwargs)

    def save_to_preset(self, preset_dir: str | os.PathLike) -> None:
        """Saves the preprocessor for `from_preset`, replacing only this package's own files.

        Args:
            preset_dir: The output directory.

        Example:
        ```python
        preprocessor = kn.NanochatCausalLMPreprocessor.from_preset("nanochat_demo")
        preprocessor.save_to_preset("saved_preprocessor")
        ```
        """
        with saving.stage_preset(preset_dir) as directory:
            super().save_to_preset(str(directory))

    def call(
        self, x: Any, y: Any = None, sample_weight: Any = None, sequence_length: int | None = None
    ) -> tuple:
        enable_tf_data()
        sequence_length = sequence_length or self.sequence_length
        if isinstance(ids := self.tokenizer(x), list):  # In a graph, lengths are unknown.
            token_count = max(map(len, ids if ids and isinstance(ids[0], list) else [ids]))
            if token_count + self.add_start_token + self.add_end_token > sequence_length + 1:
                message = f"A text of {token_count} tokens was truncated to {sequence_length=}."
                hint = "Increase it, or pass texts directly to `fit` or `evaluate`."
                warnings.warn(f"{message} {hint}", stacklevel=2)
        return super().call(x, y, sample_weight, sequence_length)
