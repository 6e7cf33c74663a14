"""The layers before and after the transformer layers: entry, exit and logits."""

from typing import Any

import keras
from keras import ops

from keras_nanochat import backends
from keras_nanochat.backends import Tensor
from keras_nanochat.config.architecture import SMEAR_GATE_CHANNELS, Architecture
from keras_nanochat.model.extensions.quantization import check_quantization_mode
from keras_nanochat.model.ops import (
    Linear,
    NanochatLayer,
    apply_linear,
    cast_to_dtype_of,
    cast_to_float32,
    compute_float32_kernel,
    flatten_tokens,
    make_gate_initializer,
)

BACKOUT_LAMBDA = 0.2
HEAD_STDDEV = 0.001


class NanochatEntry(NanochatLayer):
    """Normalizes the token embeddings, and adds a gated fraction of the previous one (smear)."""

    def build(self, input_shape: tuple) -> None:
        if self.architecture.use_smear:
            initializer = make_gate_initializer()
            self.smear_gate = self.add_dense("smear_gate", SMEAR_GATE_CHANNELS, 1, initializer)
            self.smear_lambda = self.add_scalar("smear_lambda", 0.0)

    def call(
        self,
        inputs: Tensor,
        prefix: Tensor = None,
        is_document_start: Tensor = None,
        linear: Linear = apply_linear,
    ) -> Tensor:
        """`prefix` is the `[B, 1, C]` embedding of the token that precedes `inputs`, if any.

        Tokens at which the `[B, T]` mask `is_document_start` is True get no smear.
        """
        x = self.apply_norm(inputs, "embedding_norm")
        if not self.architecture.use_smear:
            return x
        first = (
            ops.zeros_like(x[:, :1])
            if prefix is None
            else self.apply_norm(prefix, "embedding_norm")
        )
        previous = ops.concatenate([first, x[:, :-1]], axis=1)
        gate = ops.sigmoid(cast_to_float32(linear(self.smear_gate, x[..., :SMEAR_GATE_CHANNELS])))
        if is_document_start is not None:
            gate = ops.where(is_document_start[..., None], 0.0, gate)
        smear = cast_to_float32(self.smear_lambda) * gate * cast_to_float32(previous)
        return cast_to_dtype_of(cast_to_float32(x) + smear, x)

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return input_shape


class NanochatExit(NanochatLayer):
    """Subtracts the middle layer's output (backout) and normalizes. Owns the output head.

    A subclass may override `build_norm` and `apply_norm`. `NanochatBackbone.exit_cls` selects it.

    Args:
        architecture: The model's `Architecture`.
        token_embedding: The table that replaces the head if `architecture.tie_embeddings`.
        **kwargs: The arguments of `keras.layers.Layer`.

    Example:
    ```python
    class ScaledExit(kn.NanochatExit):
        def apply_norm(self, inputs, name):
            return 0.5 * super().apply_norm(inputs, name)

    class Backbone(kn.NanochatBackbone):
        exit_cls = ScaledExit
    ```
    """

    def __init__(
        self, architecture: Architecture, token_embedding: keras.layers.Embedding, **kwargs: Any
    ) -> None:
        super().__init__(architecture, **kwargs)
        self._get_table = lambda: token_embedding  # An attribute would make it a sublayer.

    def build(self, inputs_shape: tuple) -> None:
        config = self.architecture
        if config.use_backout:
            self.backout_lambda = self.add_scalar("backout_lambda", BACKOUT_LAMBDA)
        self.build_norm("final_norm")
        if config.tie_embeddings:
            self.head = None
            return
        initializer = keras.initializers.RandomNormal(stddev=HEAD_STDDEV)
        units = config.padded_vocabulary_size
        self.head = self.add_dense("head", config.hidden_dim, units, initializer)

    def call(self, inputs: Tensor, middle: Tensor) -> Tensor:
        if not self.architecture.use_backout:
            return self.apply_norm(inputs, "final_norm")
        backout = cast_to_float32(self.backout_lambda) * cast_to_float32(middle)
        # Rounding the difference to 16 bits would add noise to the gradient of `backout_lambda`.
        normalized = self.apply_norm(cast_to_float32(inputs) - backout, "final_norm")
        return cast_to_dtype_of(normalized, inputs)

    def compute_output_shape(self, inputs_shape: tuple) -> tuple:
        return inputs_shape

    def get_head_kernel(self, hidden: Tensor) -> Tensor:
        """Returns the head's `[C, V]` kernel, with padding columns, in the dtype of `hidden`."""
        if self.head is None:
            return ops.transpose(self._compute_tied_table(hidden))
        check_quantization_mode(mode := self.head.quantization_mode)
        kernel = compute_float32_kernel(self.head) if mode else self.head.kernel
        return cast_to_dtype_of(kernel, hidden)

    def _compute_tied_table(self, hidden: Tensor) -> Tensor:
        """Returns the `[V, C]` token embedding table in the dtype of `hidden`."""
        table = self._get_table()
        check_quantization_mode(table.quantization_mode)
        if not table.quantization_mode:
            return cast_to_dtype_of(table.embeddings, hidden)
        scale = cast_to_float32(table.embeddings_scale)[:, None]
        return cast_to_dtype_of(cast_to_float32(table.embeddings) / scale, hidden)

    def _apply_head(self, hidden: Tensor, linear: Linear) -> Tensor:
        if self.head is not None:
            return linear(self.head, hidden)
        table = self._compute_tied_table(hidden)
        logits = backends.matmul.compute_matmul(flatten_tokens(hidden), table, transpose_right=True)
        return ops.reshape(logits, (*hidden.shape[:-1], table.shape[0]))

    def compute_logits(self, hidden: Tensor, linear: Linear = apply_linear) -> Tensor:
        """Returns soft-capped float32 logits, without padding columns."""
        return self.cap_logits(self._apply_head(hidden, linear))

    def cap_logits(self, raw_logits: Tensor) -> Tensor:
        """Removes the padding columns of the head's outputs, and applies the soft cap."""
        config = self.architecture
        logits = cast_to_float32(raw_logits)[..., : config.vocabulary_size]
        return config.logit_soft_cap * ops.tanh(logits / config.logit_soft_cap)


class NanochatLogits(NanochatLayer):
    """Applies the output head of a `NanochatExit`. It has no weights of its own."""

    def __init__(self, exit: NanochatExit, **kwargs: Any) -> None:
        super().__init__(exit.architecture, **kwargs)
        self._logits = exit.compute_logits

    def call(self, inputs: Tensor) -> Tensor:
        return self._logits(inputs)

    def compute_output_spec(self, inputs: Tensor) -> Tensor:
        return keras.KerasTensor((*inputs.shape[:-1], self.architecture.vocabulary_size), "float32")
