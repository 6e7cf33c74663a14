"""The nanochat transformer, from token ids to the final hidden states."""

import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras

from keras_nanochat import backends
from keras_nanochat.backends import Tensor, keras_compat
from keras_nanochat.config.architecture import ARCHITECTURE_FIELDS, Architecture
from keras_nanochat.distribution.mesh import build_layout_map
from keras_nanochat.formats import keras_preset, resolve
from keras_nanochat.formats.writing import saving
from keras_nanochat.model import base, kv_cache, ops
from keras_nanochat.model.attention import NanochatRotary
from keras_nanochat.model.boundary_layers import NanochatEntry, NanochatExit
from keras_nanochat.model.decoder import NanochatDecoder
from keras_nanochat.model.extensions import (
    graph_export,
    lora,
    quantization,
    serialization,
    subclasses,
)
from keras_nanochat.model.kv_cache import KVCache, KVCacheWriter
from keras_nanochat.model.ops import INPUT_NAMES, Linear

EMBEDDING_STDDEV = 0.8


@keras.saving.register_keras_serializable(package="keras_nanochat")
@keras_compat.patch_trainer
class NanochatBackbone(base.BaseBackbone):
    """nanochat's transformer, in any of upstream's architecture versions.

    Maps `{"token_ids", "padding_mask"}` to normalized hidden states of shape
    `[batch_size, sequence_length, hidden_dim]`. A subclass may set `decoder_cls` and `exit_cls`.

    Args:
        *args: `vocabulary_size`, `num_layers`, `num_query_heads` and `hidden_dim`.
        dtype: A Keras dtype policy. If None, `fit` selects the training precision.
        initialize_weights: If False, kernels and embeddings are zero, which is faster when they
            are about to be loaded. It is not stored in the config.
        **kwargs: Any field of `Architecture`, and the arguments of `keras.Model`.

    Example:
    ```python
    import numpy as np

    backbone = kn.NanochatBackbone(500, num_layers=1, num_query_heads=2, hidden_dim=32)
    inputs = {"token_ids": np.array([[1, 2, 3]]), "padding_mask": np.ones((1, 3), bool)}
    assert tuple(backbone(inputs).shape) == (1, 3, 32)
    ```
    """

    presets = keras_preset.BUILT_IN_PRESETS
    decoder_cls: type[NanochatDecoder] = NanochatDecoder
    exit_cls: type[NanochatExit] = NanochatExit

    def compute_hidden_states(
        self,
        embeddings: Sequence[Tensor],
        cache_writer: KVCacheWriter | None = None,
        intercept: Callable[[Tensor, int], Tensor] = lambda x, index: x,
        linear: Linear = ops.apply_linear,
        attend: Callable[..., Tensor] | None = None,
        call_layer: Callable[..., Tensor] = operator.call,
        token_ids: Tensor = None,
    ) -> Tensor:
        """Runs the forward pass after the embedding lookups, in the dtype of `embeddings`.

        Args:
            embeddings: The `[B, T, C]` outputs of `embedding_tables`.
            cache_writer: The KV cache to read and update, if any.
            intercept: May replace the output of each layer, and at index -1 the token embeddings.
            linear: Applies each `Dense`.
            attend: Replaces the attention kernel.
            call_layer: Calls each layer as `call_layer(layer, *tensors, **options)`. Training uses
                it for compilation and activation checkpointing.
            token_ids: The `[B, T]` ids of `embeddings`, which `use_document_mask` requires.
        """
        config = self.architecture
        value_embeddings = dict(zip(config.value_embedding_layers, embeddings[1:], strict=True))
        is_document_start, document_ids = self._find_documents(token_ids)
        previous = positions = None
        if cache_writer:
            positions, document_ids = cache_writer.positions, None  # The cache has its own mask.
            previous = self._embed_previous_tokens(cache_writer, embeddings[0].dtype)
        blocks = []
        for index, layer in enumerate(self.transformer_layers):
            attend = cache_writer.make_attention_function(index) if cache_writer else attend
            blocks.append(functools.partial(call_layer, layer, attend=attend, linear=linear))

        x = intercept(embeddings[0], -1)
        x = x0 = call_layer(self.entry, x, previous, is_document_start, linear=linear)
        rotary = call_layer(self.rotary, x, positions)
        for index, block in enumerate(blocks):
            x = block(x, x0, rotary, value_embeddings.get(index), document_ids)
            x = intercept(x, index)
            if index == config.num_layers // 2:
                middle = x
        return call_layer(self.exit, x, middle)

    def __init__(
        self,
        *args: Any,
        dtype: str | keras.DTypePolicy | None = None,
        initialize_weights: bool = True,
        **kwargs: Any,
    ) -> None:
        fields = {name: kwargs.pop(name) for name in ARCHITECTURE_FIELDS if name in kwargs}
        self.architecture = config = Architecture(*args, **fields)
        backends.devices.initialize_backend()
        self.has_explicit_dtype = dtype is not None or keras.config.dtype_policy().name != "float32"

        def create_table(name: str, dim: int, initializer: keras.Initializer) -> keras.Layer:
            initializer = initializer if initialize_weights else "zeros"
            input_dim = config.padded_vocabulary_size
            return keras.layers.Embedding(input_dim, dim, initializer, dtype=dtype, name=name)

        # Embeddings are normalized, so a tied table can take the head's optimizer group. Its scale
        # gives each token an initial logit of 1 for itself: a larger one slows early training.
        name = "tied_embedding" if config.tie_embeddings else "token_embedding"
        stddev = 1 / config.hidden_dim if config.tie_embeddings else EMBEDDING_STDDEV
        initializer = keras.initializers.RandomNormal(stddev=stddev)
        self.token_embedding = create_table(name, config.hidden_dim, initializer)
        make_initializer, stddev = ops.make_uniform_initializer, config.hidden_dim**-0.5
        self.value_embeddings = [
            create_table(f"value_embedding_{i}", config.key_value_dim, make_initializer(stddev))
            for i in config.value_embedding_layers
        ]
        options: dict[str, Any] = {"dtype": dtype, "initialize_weights": initialize_weights}
        self.entry = NanochatEntry(config, name="entry", **options)
        self.rotary = NanochatRotary(config, name="rotary", **options)
        self.transformer_layers = [
            self.decoder_cls(config, i, name=f"transformer_layer_{i}", **options)
            for i in range(config.num_layers)
        ]
        self.exit = self.exit_cls(config, self.token_embedding, name="exit", **options)

        inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in INPUT_NAMES}
        token_ids, order = ops.MovePaddingLast(dtype=dtype, name="move_padding_last")(**inputs)
        embeddings = [table(token_ids) for table in self.embedding_tables]
        hidden = self.compute_hidden_states(embeddings, token_ids=token_ids)
        outputs = ops.MovePaddingBack(dtype=dtype, name="move_padding_back")(hidden, order)
        super().__init__(inputs=inputs, outputs=outputs, dtype=dtype, **kwargs)
        self.__dict__.update(dataclasses.asdict(config))
        if type(self) is not NanochatBackbone:
            subclasses.check_custom_layers(self)
            subclasses.check_position_mixing(self)
            self.architecture = subclasses.measure_architecture(self)

    def _find_documents(self, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns whether each token starts a document, and its document's id, or two Nones."""
        if not self.architecture.use_document_mask:
            return None, None
        if token_ids is None:
            raise ValueError("With use_document_mask=True, `token_ids` is required.")
        is_start = keras.ops.equal(token_ids, self.architecture.bos_token_id)
        return is_start, keras.ops.cumsum(keras.ops.cast(is_start, "int32"), axis=1)

    def _embed_previous_tokens(self, cache_writer: KVCacheWriter, dtype: str) -> Tensor:
        """Returns the `[B, 1, C]` embeddings that precede a cached call: zeros at position 0."""
        previous = ops.gather_embeddings(self.token_embedding, cache_writer.previous_ids, dtype)
        return previous * ops.cast_to_dtype_of(cache_writer.positions[:, :1, None] > 0, previous)

    def call_with_cache(
        self, token_ids: Tensor, cache: KVCache, starts: Tensor, dtype: str | None = None
    ) -> tuple[Tensor, KVCache]:
        """Checks the ids and the write range, and calls `compute_cached_hidden_states`."""
        self.check_ids(token_ids)
        if backends.train_step.is_concrete(starts):
            indices = keras.ops.convert_to_numpy(starts)
            kv_cache.check_write_range(self.architecture, cache, indices, token_ids.shape[1])
        return self.compute_cached_hidden_states(token_ids, cache, starts, dtype)

    def compute_cached_hidden_states(
        self,
        token_ids: Tensor,
        cache: KVCache,
        starts: Tensor,
        dtype: str | None = None,
        linear: Linear = ops.apply_linear,
    ) -> tuple[Tensor, KVCache]:
        """Returns the hidden states of `[B, T]` `token_ids` at `[B]` `starts`, and the KV cache."""
        writer = KVCacheWriter(self.architecture, cache, token_ids, starts)
        dtype = dtype or self.compute_dtype
        token_ids, indices = (token_ids, None) if self.supports_kv_cache else writer.get_context()
        embeddings = [
            ops.gather_embeddings(table, token_ids, dtype) for table in self.embedding_tables
        ]
        if indices is not None:  # The cache holds only token ids, so all of them are processed.
            hidden = self.compute_hidden_states(embeddings, linear=linear, token_ids=token_ids)
            return keras.ops.take_along_axis(hidden, indices[:, :, None], axis=1), writer.cache
        hidden = self.compute_hidden_states(embeddings, writer, linear=linear, token_ids=token_ids)
        writer.check_layers()
        return hidden, writer.cache

    @classmethod
    def from_preset(
        cls,
        preset: str | os.PathLike,
        load_weights: bool = True,
        step: int | None = None,
        **kwargs: Any,
    ) -> Self:
        """Loads the backbone of a preset.

        Args:
            preset: Any value that `keras_nanochat.from_preset` accepts.
            load_weights: If False, the weights are randomly initialized.
            step: The step of an upstream checkpoint. Defaults to the latest.
            **kwargs: `dtype`, and overrides of `Architecture` fields.

        Returns:
            A `NanochatBackbone`.

        Example:
        ```python
        backbone = kn.NanochatBackbone.from_preset("nanochat_demo", max_sequence_length=64)
        ```
        """
        return cls.from_source(resolve.resolve_preset(preset, step), load_weights, **kwargs)

    @staticmethod
    def get_layout_map(
        device_mesh: keras.distribution.DeviceMesh,
        model_parallel_dim_name: str = "model",
        data_parallel_dim_name: str = "batch",
        fully_sharded: bool = True,
    ) -> keras.distribution.LayoutMap:
        """Returns the sharding rules for `keras.distribution.ModelParallel`.

        Args:
            device_mesh: The mesh over which to shard the weights.
            model_parallel_dim_name: The mesh axis for tensor parallelism.
            data_parallel_dim_name: The mesh axis for data parallelism.
            fully_sharded: Whether weights are also sharded over the data-parallel axis (FSDP).

        Returns:
            A `keras.distribution.LayoutMap`.

        Example:
        ```python
        import keras

        mesh = keras.distribution.DeviceMesh((1, 1), ("batch", "model"), ["cpu:0"])
        layout_map = kn.NanochatBackbone.get_layout_map(mesh)
        ```
        """
        axis_names = model_parallel_dim_name, data_parallel_dim_name
        return build_layout_map(device_mesh, *axis_names, fully_sharded)

    # These functions take the backbone, or its class, as their first argument.
    from_source: Any = classmethod(serialization.load_backbone)
    save_to_preset = serialization.save_to_preset
    quantize = quantization.quantize_backbone
    enable_lora = lora.enable_lora
    save_lora_weights = lora.save_lora_weights
    load_lora_weights = lora.load_lora_weights
    make_predict_function = base.make_predict_function
    export = graph_export.export_graph
    save = saving.save_model
    save_weights = saving.save_weights

    def get_config(self) -> dict[str, Any]:
        return serialization.extend_config(self, super().get_config())

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        keras_preset.check_format_version(config.get("format_version", 1))
        arguments = {k: v for k, v in config.items() if k not in serialization.STATE_KEYS}
        backbone = super().from_config(arguments)
        serialization.restore_layer_modes(backbone, config)
        return backbone
