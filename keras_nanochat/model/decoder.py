"""The transformer layer."""

import functools
from typing import Any

from keras import Variable, ops
from keras.layers import Dense

from keras_nanochat import backends
from keras_nanochat.backends import Tensor
from keras_nanochat.config.architecture import Architecture
from keras_nanochat.model.attention import Attend, NanochatAttention
from keras_nanochat.model.ops import (
    Linear,
    NanochatLayer,
    add_residual,
    apply_linear,
    cast_to_dtype_of,
    cast_to_float32,
    make_uniform_initializer,
)

# Upstream's initial values. Each pair is (first layer, last layer), interpolated linearly.
RESIDUAL_LAMBDA = (1.15, 1.05)
X0_LAMBDA = (0.20, 0.05)
MLP_INIT_GAIN = 0.4


class NanochatDecoder(NanochatLayer):
    """A transformer layer: attention, then an MLP.

    A subclass may override `build_mlp` and `apply_mlp`, override `build_norm` and `apply_norm`,
    or set `attention_cls`. `NanochatBackbone.decoder_cls` selects it.

    Args:
        architecture: The model's `Architecture`.
        index: The index of the layer.
        **kwargs: The arguments of `keras.layers.Layer`.

    Example:
    ```python
    import keras

    class SiluDecoder(kn.NanochatDecoder):
        def apply_mlp(self, inputs, linear):
            hidden = keras.ops.silu(linear(self.feedforward_input, inputs))
            return linear(self.feedforward_output, hidden)

    class SiluBackbone(kn.NanochatBackbone):
        decoder_cls = SiluDecoder

    backbone = SiluBackbone(500, num_layers=1, num_query_heads=2, hidden_dim=32)
    ```
    """

    attention_cls: type[NanochatAttention] = NanochatAttention

    def __init__(self, architecture: Architecture, index: int, **kwargs: Any) -> None:
        super().__init__(architecture, **kwargs)
        self.index = index

    def build(self, inputs_shape: tuple) -> None:
        config = self.architecture
        if config.use_residual_scalars:
            self.residual_lambda = self._add_depth_scalar("residual_lambda", *RESIDUAL_LAMBDA)
            self.x0_lambda = self._add_depth_scalar("x0_lambda", *X0_LAMBDA)
        options = {"dtype": self.dtype_policy, "initialize_weights": self.initialize_weights}
        self.attention = self.attention_cls(config, self.index, name="attention", **options)
        self.attention.build(inputs_shape)
        self.build_norm("attention_norm")
        self.build_norm("feedforward_norm")
        self.build_mlp()

    def build_mlp(self) -> None:
        """Creates the MLP's layers with `add_dense`."""
        config = self.architecture
        dim, mlp_dim = config.hidden_dim, config.intermediate_dim

        def add_input_dense(name: str) -> Dense:
            initializer = make_uniform_initializer(MLP_INIT_GAIN * dim**-0.5)
            return self.add_dense(name, dim, mlp_dim, initializer)

        self.feedforward_input = add_input_dense("feedforward_input")
        if config.mlp_activation == "swiglu":
            self.feedforward_gate = add_input_dense("feedforward_gate")
        self.feedforward_output = self.add_dense("feedforward_output", mlp_dim, dim, "zeros")

    def apply_mlp(self, inputs: Tensor, linear: Linear) -> Tensor:
        """Maps normalized `[B, T, C]` inputs to the update of the residual stream.

        Apply each `Dense` as `linear(dense, x)`, which selects the matmul for training or decoding.
        """
        activation = self.architecture.mlp_activation
        hidden = linear(self.feedforward_input, inputs)
        if activation == "swiglu":
            hidden = ops.silu(linear(self.feedforward_gate, inputs)) * hidden
        elif activation == "gelu":
            hidden = ops.gelu(hidden, approximate=False)
        else:
            hidden = ops.relu(hidden)
            hidden = hidden * hidden
        return linear(self.feedforward_output, hidden)

    def _add_depth_scalar(self, name: str, first: float, last: float) -> Variable:
        offset = (last - first) * self.index / max(self.architecture.num_layers - 1, 1)
        return self.add_scalar(name, first + offset)

    def call(
        self,
        inputs: Tensor,
        x0: Tensor,
        rotary: Tensor,
        value_embedding: Tensor = None,
        document_ids: Tensor = None,
        attend: Attend | None = None,
        linear: Linear = apply_linear,
    ) -> Tensor:
        x, attend = inputs, attend or backends.attention.compute_attention
        if document_ids is not None:
            attend = functools.partial(attend, document_ids=document_ids)
        if self.architecture.use_residual_scalars:
            residual = cast_to_float32(self.residual_lambda) * cast_to_float32(x)
            x0_term = cast_to_float32(self.x0_lambda) * cast_to_float32(x0)
            x = backends.matmul.materialize_tensor(cast_to_dtype_of(residual + x0_term, x))
        normalized = self.apply_norm(x, "attention_norm")
        update = self.attention(normalized, rotary, value_embedding, attend=attend, linear=linear)
        x = add_residual(x, update)
        return add_residual(x, self.apply_mlp(self.apply_norm(x, "feedforward_norm"), linear))

    def compute_output_shape(self, inputs_shape: tuple) -> tuple:
        return inputs_shape
