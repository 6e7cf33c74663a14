"""The base class and operations that all layers share, and support for padding masks.

Shape legend: B batch size, T sequence length, C hidden dimension, H query heads, K key/value heads,
D head dimension, V vocabulary size, S KV cache slots.

Padding is moved to the end of each sequence, where the causal mask hides it. So positions, windows
and the smear count only real tokens, and no attention kernel needs a padding mask.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops
from keras.layers import Dense

from keras_nanochat import backends
from keras_nanochat.backends import Tensor
from keras_nanochat.config.architecture import NORM_EPSILON, Architecture

type Linear = Callable[[Dense, Tensor], Tensor]  # the signature of `apply_linear`
INPUT_NAMES = ("token_ids", "padding_mask")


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
        outputs = apply_rms_norm(inputs, self.architecture.norm_epsilon)
        if name in self.norm_scales:
            outputs = outputs * cast_to_float32(self.norm_scales[name])
        return cast_to_dtype_of(outputs, inputs)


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


def flatten_tokens(values: Tensor) -> Tensor:
    """Returns `[..., C]` values as an `[N, C]` matrix."""
    return ops.reshape(values, (-1, values.shape[-1]))


def add_residual(stream: Tensor, update: Tensor) -> Tensor:
    """Adds as matrices, so that the matmul of `update` can add `stream` without a copy of it."""
    return ops.reshape(flatten_tokens(stream) + flatten_tokens(update), stream.shape)


def apply_rms_norm(inputs: Tensor, epsilon: float = NORM_EPSILON) -> Tensor:
    """Applies RMSNorm without a learned weight over the last axis, and returns float32."""
    return _define_rms_norm(epsilon)(inputs)


@functools.cache
def _define_rms_norm(epsilon: float) -> Callable[[Tensor], Tensor]:
    """Its gradient is one pass over the inputs. Autodiff would store float32 intermediates."""

    def compute_forward(inputs: Tensor) -> tuple[Tensor, tuple]:
        x = cast_to_float32(inputs)
        return x * ops.rsqrt(ops.mean(x * x, axis=-1, keepdims=True) + epsilon), (inputs,)

    def compute_backward(residuals: tuple, d_outputs: Tensor) -> tuple[Tensor]:
        x = backends.matmul.materialize_tensor(flatten_tokens(residuals[0]))
        x = cast_to_float32(ops.reshape(x, d_outputs.shape))
        inverse_square = 1 / (backends.matmul.compute_row_mean(x * x) + epsilon)
        # The outputs do not depend on the length of x, so the gradient has no component along x.
        radial = backends.matmul.compute_row_mean(d_outputs * x) * inverse_square
        d_inputs = (d_outputs - x * radial) * ops.sqrt(inverse_square)
        return (cast_to_dtype_of(d_inputs, residuals[0]),)

    return backends.gradients.define_gradient(compute_forward, compute_backward)


def compute_padding_permutation(padding_mask: Tensor) -> Tensor:
    """Returns the indices that put each sequence's real tokens before its padding."""
    length = padding_mask.shape[1]
    positions = ops.arange(length, dtype="int32")
    return ops.argsort(ops.where(ops.cast(padding_mask, "bool"), positions, positions + length))


def reorder_ids(token_ids: Tensor, padding_mask: Tensor, order: Tensor) -> Tensor:
    """Returns `token_ids` permuted by `order`, with padding of any value replaced by id 0."""
    token_ids = ops.where(ops.cast(padding_mask, "bool"), ops.cast(token_ids, "int32"), 0)
    return ops.take_along_axis(token_ids, order, axis=1)


class MovePaddingLast(keras.layers.Layer):
    """Returns the permuted token ids and the permutation."""

    def call(self, token_ids: Tensor, padding_mask: Tensor) -> tuple[Tensor, Tensor]:
        order = compute_padding_permutation(padding_mask)
        return reorder_ids(token_ids, padding_mask, order), order

    def compute_output_spec(self, token_ids: Tensor, padding_mask: Tensor) -> tuple:
        return tuple(keras.KerasTensor(token_ids.shape, "int32") for _ in range(2))


class MovePaddingBack(keras.layers.Layer):
    """Applies the inverse of the permutation `order` to `[B, T, C]` inputs."""

    def call(self, inputs: Tensor, order: Tensor) -> Tensor:
        return ops.take_along_axis(inputs, ops.argsort(order)[..., None], axis=1)

    def compute_output_shape(self, inputs_shape: tuple) -> tuple:
        return inputs_shape
