"""Grouped-query attention with rotary position embeddings, QK norm and value embeddings."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from keras import ops
from keras.layers import Dense

from keras_nanochat.backends import Tensor, matmul
from keras_nanochat.config.architecture import Architecture
from keras_nanochat.model.ops import (
    Linear,
    NanochatLayer,
    apply_rms_norm,
    cast_to_dtype_of,
    cast_to_float32,
    make_gate_initializer,
    make_uniform_initializer,
)

type Attend = Callable[..., Tensor]  # the signature of `backends.attention.compute_attention`


class NanochatRotary(NanochatLayer):
    """Computes the `[T, 2, D/2]` cosines and sines of the rotary angles for `[B, T, C]` inputs.

    With `[B, T]` `positions`, which may be traced, the shape is `[B, T, 2, D/2]`.
    """

    def call(self, inputs: Tensor, positions: Tensor = None) -> Tensor:
        if positions is None:
            return ops.convert_to_tensor(_compute_rotary_table(self.architecture, inputs.shape[1]))
        frequencies = ops.convert_to_tensor(_compute_frequencies(self.architecture))
        return _stack_cos_sin(ops, cast_to_float32(positions)[..., None] * frequencies)

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return (input_shape[1], 2, self.architecture.head_dim // 2)


def _compute_frequencies(architecture: Architecture) -> np.ndarray:
    """Uses float32 throughout, so that large positions have the same rounding as upstream."""
    exponents = np.arange(0, architecture.head_dim, 2, dtype="float32") / architecture.head_dim
    return 1 / np.float32(architecture.rope_max_wavelength) ** exponents


def _stack_cos_sin(library: ModuleType, angles: Tensor) -> Tensor:
    return library.stack([library.cos(angles), library.sin(angles)], axis=-2)


@functools.lru_cache(maxsize=16)
def _compute_rotary_table(architecture: Architecture, sequence_length: int) -> np.ndarray:
    positions = np.arange(sequence_length, dtype="float32")
    return _stack_cos_sin(np, np.outer(positions, _compute_frequencies(architecture)))


def _rotate_heads(heads: Tensor, rotary: Tensor) -> Tensor:
    """Rotates channels i and i + D/2 by the negated angle, which upstream's weights require."""
    cos, sin = rotary[..., None, :1, :], rotary[..., None, 1:, :]
    halves = ops.reshape(cast_to_float32(heads), (*heads.shape[:-1], 2, -1))
    signed_sin = ops.concatenate([sin, -sin], axis=-2)
    return ops.reshape(halves * cos + matmul.swap_halves(halves) * signed_sin, heads.shape)


class NanochatAttention(NanochatLayer):
    """Causal self-attention over the window of layer `index`.

    A subclass must mix positions only through one call of `attend(query, key, value, window)`,
    which holds the attention kernel, the document mask and the KV cache.

    Args:
        architecture: The model's `Architecture`.
        index: The index of the transformer layer.
        **kwargs: The arguments of `keras.layers.Layer`.

    Example:
    ```python
    class NoRotaryAttention(kn.NanochatAttention):
        def apply_rotary(self, heads, rotary):
            return heads

    class Decoder(kn.NanochatDecoder):
        attention_cls = NoRotaryAttention
    ```
    """

    def __init__(self, architecture: Architecture, index: int, **kwargs: Any) -> None:
        super().__init__(architecture, **kwargs)
        self.window = architecture.windows[index]
        self.has_value_embedding = index in architecture.value_embedding_layers

    def build(self, input_shape: tuple) -> None:
        config = self.architecture
        hidden_dim, stddev = config.hidden_dim, config.hidden_dim**-0.5

        def add_projection(name: str, units: int) -> Dense:
            return self.add_dense(name, hidden_dim, units, make_uniform_initializer(stddev))

        self.query_dense = add_projection("query", hidden_dim)
        self.key_dense = add_projection("key", config.key_value_dim)
        self.value_dense = add_projection("value", config.key_value_dim)
        self.output_dense = self.add_dense("output", hidden_dim, hidden_dim, "zeros")
        if self.has_value_embedding:
            gate_shape = config.value_gate_channels, config.num_key_value_heads
            self.gate_dense = self.add_dense("gate", *gate_shape, make_gate_initializer())

    def apply_rotary(self, heads: Tensor, rotary: Tensor) -> Tensor:
        """Encodes the positions of `[B, T, H, D]` queries or keys."""
        return _rotate_heads(heads, rotary)

    def _rotate_and_normalize(self, heads: Tensor, rotary: Tensor, scale: float) -> Tensor:
        epsilon = self.architecture.norm_epsilon
        if type(self).apply_rotary is NanochatAttention.apply_rotary:
            # A rotation commutes with the norm, and this order stores no rotated tensor.
            outputs = self.apply_rotary(apply_rms_norm(heads, epsilon), rotary)
        else:
            outputs = apply_rms_norm(self.apply_rotary(heads, rotary), epsilon)
        return cast_to_dtype_of(outputs * scale, heads)

    def call(
        self,
        inputs: Tensor,
        rotary: Tensor,
        value_embedding: Tensor,
        attend: Attend,
        linear: Linear,
    ) -> Tensor:
        """Maps normalized `[B, T, C]` inputs to the update of the residual stream."""
        config = self.architecture
        shape = (*inputs.shape[:2], -1, config.head_dim)
        # Slicing first lets the projections' matmuls sum their input gradients in place.
        gate_inputs = inputs[..., : config.value_gate_channels]
        query = ops.reshape(linear(self.query_dense, inputs), shape)  # [B, T, H, D]
        key = ops.reshape(linear(self.key_dense, inputs), shape)  # [B, T, K, D]
        value = ops.reshape(linear(self.value_dense, inputs), shape)
        if self.has_value_embedding:
            gate = linear(self.gate_dense, gate_inputs)  # [B, T, K]
            gate = config.value_gate_scale * ops.sigmoid(cast_to_float32(gate))
            gate = cast_to_dtype_of(gate[..., None], value)
            value = value + gate * ops.reshape(value_embedding, shape)
        # The attention kernels expect queries that are already scaled by 1 / sqrt(D).
        query = self._rotate_and_normalize(
            query, rotary, config.query_key_scale * config.head_dim**-0.5
        )
        key = self._rotate_and_normalize(key, rotary, config.query_key_scale)
        outputs = attend(query, key, value, self.window)
        return linear(self.output_dense, ops.reshape(outputs, inputs.shape))
