"""A user's file, with a custom MLP, attention and norm."""

from keras import ops

import keras_nanochat as kn

NORM_GAIN = 0.5


class GatedAttention(kn.NanochatAttention):
    def build(self, input_shape):
        super().build(input_shape)
        dim = self.architecture.hidden_dim
        self.output_gate = self.add_dense("output_gate", dim, dim, "glorot_uniform")

    def call(self, inputs, rotary, value_embedding, attend, linear):
        outputs = super().call(inputs, rotary, value_embedding, attend, linear)
        return outputs * ops.sigmoid(linear(self.output_gate, inputs))


class TanhNorm:
    def build_norm(self, name):
        shape = (self.architecture.hidden_dim,)
        setattr(self, name, self.add_weight(shape, "ones", name=f"{name}_gain"))

    def apply_norm(self, inputs, name):
        return ops.tanh(NORM_GAIN * inputs) * ops.cast(getattr(self, name), inputs.dtype)


class CustomDecoder(TanhNorm, kn.NanochatDecoder):
    attention_cls = GatedAttention

    def build_mlp(self):
        dim = self.architecture.hidden_dim
        self.up = self.add_dense("up", dim, 2 * dim, "glorot_uniform")
        self.down = self.add_dense("down", 2 * dim, dim, "zeros")

    def apply_mlp(self, inputs, linear):
        return linear(self.down, ops.silu(linear(self.up, inputs)))


class CustomExit(TanhNorm, kn.NanochatExit):
    pass


class CustomBackbone(kn.NanochatBackbone):
    decoder_cls = CustomDecoder
    exit_cls = CustomExit
