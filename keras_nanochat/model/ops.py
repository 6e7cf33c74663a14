"""The base class, initializers and operations that all layers share.

Shape legend: B batch size, T sequence length, C hidden dimension, H query heads, K key/value heads,
D head dimension, V vocabulary size, S KV cache slots.
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops
from keras.layers import Dense

from keras_nanochat import backends
from keras_nanochat.backends import Tensor
from keras_nanochat.config.architecture import NORM_EPSILON, Architecture

type Linear = Callable[[Dense, Tensor], Tensor]  # the signature of `apply_linear`


class NanochatLayer(keras.layers.Layer):
    """A layer that computes in the dtype of its input, as upstream's do.

    This lets `fit` run float32 weights in bfloat16 without changing the dtype policy.

    Args:
        architecture: The model's `Architecture`.
        initialize_weights: If False, `add_dense` creates zeros, for weights that will be loaded.
        **kwargs: The arguments of `keras.layers.Layer`.

    Example:
    ```python
    layer = kn.from_preset().backbone.transformer_layers[0]
    print(layer.architecture.hidden_dim)
    ```
    """

    def __init__(
        self, architecture: Architecture, initialize_weights: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.architecture, self.initialize_weights = architecture, initialize_weights
        self.norm_scales: dict[str, keras.Variable] = {}

    def add_dense(
        self, name: str, input_dim: int, units: int, initializer: keras.Initializer | str
    ) -> Dense:
        """Returns a built `Dense` for `apply_linear`. Keras's `quantize` would skip a subclass."""
        options = {"kernel_initializer": initializer if self.initialize_weights else "zeros"}
        dense = Dense(units, use_bias=False, dtype=self.dtype_policy, name=name, **options)
        dense.build((None, input_dim))
        dense.starts_at_zero = initializer == "zeros"
        return dense

    def add_scalar(self, name: str, value: float) -> keras.Variable:
        """Creates a trainable scalar that mixed precision does not cast."""
        initializer = keras.initializers.Constant(value)
        return self.add_weight(name=name, shape=(), initializer=initializer, autocast=False)

    def build_norm(self, name: str) -> None:
        """Creates the weights of the norm `name`, such as "attention_norm"."""
        if weight_name := self.architecture.norm_scale_names.get(name):
            shape = (self.architecture.hidden_dim,)
            self.norm_scales[name] = self.add_weight(
                name=weight_name, shape=shape, initializer="ones", autocast=False
            )

    def apply_norm(self, inputs: Tensor, name: str) -> Tensor:
        """Applies the norm `name` to `[B, T, C]` inputs, and returns their dtype."""
        epsilon = self.architecture.norm_epsilon
        if name not in self.norm_scales:
            return apply_rms_norm(inputs, epsilon=epsilon)
        normalized = apply_rms_norm(cast_to_float32(inputs), epsilon=epsilon)
        return cast_to_dtype_of(normalized * cast_to_float32(self.norm_scales[name]), inputs)


def make_uniform_initializer(stddev: float) -> keras.Initializer:
    """Returns a uniform initializer with standard deviation `stddev`, which avoids outliers.

    An initializer has its own seed, so layers must not share one.
    """
    return keras.initializers.RandomUniform(-(3**0.5) * stddev, 3**0.5 * stddev)


def make_gate_initializer() -> keras.Initializer:
    """Returns an initializer of small positive values, so a gate starts just above its midpoint."""
    return keras.initializers.RandomUniform(0.0, 0.02)


def apply_linear(dense: Dense, inputs: Tensor) -> Tensor:
    """Applies `dense`, including any LoRA adapter, with the backend's fastest matmul."""
    if dense.quantization_mode:
        return cast_to_dtype_of(dense(inputs), inputs)
    return backends.matmul.compute_linear(inputs, cast_to_dtype_of(dense.kernel, inputs))


def get_stored_kernel(dense: Dense) -> keras.Variable:
    """Returns the kernel's variable. `dense.kernel` would add the LoRA adapter."""
    return next(weight for weight in dense.weights if weight.name == "kernel")


def compute_float32_kernel(dense: Dense) -> Tensor:
    """Returns the kernel, dequantized and with any LoRA adapter merged.

    `dense.kernel` adds an adapter to unscaled int8 values, and rounds the sum to the compute dtype.
    """
    kernel = cast_to_float32(get_stored_kernel(dense))
    if dense.quantization_mode:
        kernel = kernel / cast_to_float32(dense.kernel_scale)
    if dense.lora_enabled:
        left, right = cast_to_float32(dense.lora_kernel_a), cast_to_float32(dense.lora_kernel_b)
        kernel = kernel + (dense.lora_alpha / dense.lora_rank) * ops.matmul(left, right)
    return kernel


def gather_embeddings(table: keras.layers.Embedding, token_ids: Tensor, dtype: str) -> Tensor:
    """Looks up `token_ids`. Under mixed precision, calling `table` would cast all of its rows."""
    if table.quantization_mode or table.lora_enabled:
        return ops.cast(table(token_ids), dtype)
    return ops.cast(table.embeddings.value[token_ids], dtype)


def cast_to_dtype_of(value: Tensor, reference: Tensor) -> Tensor:
    """Casts `value` to the dtype of `reference`."""
    return ops.cast(value, reference.dtype)


def cast_to_float32(value: Tensor) -> Tensor:
    """Casts `value` to float32."""
    return ops.cast(value, "float32")


def apply_rms_norm(inputs: Tensor, scale: float = 1.0, epsilon: float = NORM_EPSILON) -> Tensor:
    """Applies RMSNorm without a learned weight over the last axis, computing in float32."""
    x = cast_to_float32(inputs)
    factor = ops.rsqrt(ops.mean(x * x, axis=-1, keepdims=True) + epsilon)
    return cast_to_dtype_of(x * (factor if scale == 1 else factor * scale), inputs)
