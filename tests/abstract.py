"""A full-size training step on abstract arrays."""

import jax
import keras
import numpy as np

import keras_nanochat as kn
from keras_nanochat.backends.jax import train_step


def build_abstract_step(model, batch_size, precision="bfloat16", **compile_options):
    """Returns a model without allocated weights, and the abstract state and batch of its step.

    `model` is an `Architecture`, or an existing backbone.
    """
    with keras.StatelessScope(initialize_variables=False):
        is_built = isinstance(model, kn.NanochatBackbone)
        backbone = model if is_built else kn.NanochatBackbone(**vars(model))
    lm = kn.NanochatCausalLM(backbone, compile=False)
    lm.compile(precision=precision, **compile_options)
    with keras.StatelessScope(initialize_variables=False):
        lm.optimizer.build(lm.trainable_variables)
    lm.optimizer.start(kn.Schedule(), matmul_dtype=precision)
    # Keras would allocate them all when the next scope ends.
    keras.src.backend.common.global_state.set_global_attribute("uninitialized_variables", [])
    distribution = keras.distribution.distribution()

    def make_abstract_variable(variable):
        layout = distribution and distribution.get_variable_layout(variable).backend_layout
        return jax.ShapeDtypeStruct(variable.shape, variable.dtype, sharding=layout)

    def make_abstract_array(dtype):
        shape = (batch_size, backbone.architecture.max_sequence_length)
        layout = distribution and distribution.get_data_layout(shape).backend_layout
        return jax.ShapeDtypeStruct(shape, np.dtype(dtype), sharding=layout)

    state = tuple(
        [make_abstract_variable(v) for v in group]
        for group in train_step.get_state_variables(lm, True)
    )
    inputs = {
        "token_ids": make_abstract_array("int32"),
        "padding_mask": make_abstract_array("bool"),
    }
    return lm, state, (inputs, make_abstract_array("int32"), make_abstract_array("float32"))
