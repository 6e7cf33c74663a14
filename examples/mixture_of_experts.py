"""A mixture of experts in place of the MLP, with DeepSeek-V3's load balancing (arXiv:2412.19437).

    keras-nanochat pretrain --data corpus --out runs/moe \
        --backbone examples/mixture_of_experts.py:MixtureBackbone

`keras.ops` has no grouped matmul, so every expert runs on every token, and the router's weights
zero the unselected ones. The results are those of a sparse implementation, but not its speed.

Shapes: B batch size, T sequence length, C hidden dimension, E experts, F an expert's width.
"""

import functools

import keras
from keras import ops

import keras_nanochat as kn

BIAS_UPDATE_RATE = 1e-3


class Experts(keras.layers.Layer):
    """Routes each token to `active_count` of `expert_count` MLPs, and sums their outputs."""

    def __init__(self, expert_count, active_count, dropout_rate, **kwargs):
        super().__init__(autocast=False, **kwargs)  # Compute in the dtype of the inputs.
        self.expert_count, self.active_count = expert_count, active_count
        self.dropout = keras.layers.Dropout(dropout_rate, autocast=False) if dropout_rate else None

    def build(self, inputs_shape):
        dim, count = inputs_shape[-1], self.expert_count
        width = 4 * dim // self.active_count  # The active experts have the default MLP's size.
        normal = functools.partial(keras.initializers.RandomNormal, stddev=dim**-0.5)
        self.router = self.add_weight((dim, count), normal(), name="router")
        # Muon orthogonalizes each expert's matrix of these stacks.
        self.input_kernel = self.add_weight((count, dim, width), normal(), name="input_kernel")
        self.output_kernel = self.add_weight((count, width, dim), "zeros", name="output_kernel")
        # On a mesh, each replica updates the bias from its own tokens. The updates are averaged.
        self.bias = self.add_weight(
            (count,), "zeros", trainable=False, aggregation="mean", name="selection_bias"
        )
        self.max_load = keras.metrics.Mean(name=f"{self.path.split('/')[-2]}_max_load")
        # A parameter costs 6 FLOPs for each token that uses it, in the forward and backward pass.
        self.flops_per_token = 6 * (dim * count + self.active_count * 2 * dim * width)

    def call(self, inputs, training=False):
        router = ops.cast(self.router, "float32")
        scores = ops.sigmoid(ops.matmul(ops.cast(inputs, "float32"), router))  # [B, T, E]
        # The bias affects which experts are selected, but not their weights.
        _, indices = ops.top_k(scores + self.bias.value, self.active_count)
        is_selected = ops.sum(ops.one_hot(indices, self.expert_count), axis=-2)
        weights = scores * is_selected / ops.sum(scores * is_selected, axis=-1, keepdims=True)

        # The load is 1 for each expert if the routing is balanced.
        load = ops.mean(is_selected, axis=(0, 1)) * self.expert_count / self.active_count
        self.max_load.update_state(ops.max(load))
        if training:
            self.bias.assign_add(BIAS_UPDATE_RATE * ops.sign(1 - load))

        hidden = ops.einsum("btc,ecf->btef", inputs, ops.cast(self.input_kernel, inputs.dtype))
        hidden = ops.square(ops.relu(hidden)) * ops.cast(weights[..., None], inputs.dtype)
        if self.dropout is not None:
            hidden = self.dropout(hidden)
        return ops.einsum("btef,efc->btc", hidden, ops.cast(self.output_kernel, inputs.dtype))


class MixtureDecoder(kn.NanochatDecoder):
    """A transformer layer whose MLP is `Experts(**expert_options)`."""

    def __init__(self, *args, expert_options, **kwargs):
        super().__init__(*args, **kwargs)
        self.expert_options = expert_options

    def build_mlp(self):
        self.experts = Experts(**self.expert_options, name="experts")
        self.experts.build((None, None, self.architecture.hidden_dim))

    def apply_mlp(self, inputs, linear):
        return self.experts(inputs)


@keras.saving.register_keras_serializable(package="examples")
class MixtureBackbone(kn.NanochatBackbone):
    """The backbone with a mixture of experts in every layer."""

    def __init__(self, *args, expert_count=8, active_count=2, dropout_rate=0.0, **kwargs):
        options = {
            "expert_count": expert_count,
            "active_count": active_count,
            "dropout_rate": dropout_rate,
        }
        self.decoder_cls = functools.partial(MixtureDecoder, expert_options=options)
        super().__init__(*args, **kwargs)
        self.expert_options = options

    def get_config(self):
        return super().get_config() | dict(self.expert_options)
