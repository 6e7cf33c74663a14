"""Everything that differs between JAX and torch. `protocol` documents the interface."""

import keras

from keras_nanochat.backends import protocol
from keras_nanochat.backends.common import Tensor as Tensor

# mypy checks each backend's modules against these types.
attention: protocol.Attention
devices: protocol.Devices
distributed: protocol.Distributed
gradients: protocol.Gradients
jit: protocol.Jit
kv_cache: protocol.KVCacheOps
matmul: protocol.Matmul
sharding: protocol.Sharding
train_step: protocol.TrainStep

# isort: off
if keras.backend.backend() == "jax":
    from keras_nanochat.backends.jax import attention
    from keras_nanochat.backends.jax import devices
    from keras_nanochat.backends.jax import distributed
    from keras_nanochat.backends.jax import gradients
    from keras_nanochat.backends.jax import jit
    from keras_nanochat.backends.jax import kv_cache, matmul, sharding, train_step
else:
    from keras_nanochat.backends.torch import attention  # noqa: F401
    from keras_nanochat.backends.torch import devices  # noqa: F401
    from keras_nanochat.backends.torch import distributed  # noqa: F401
    from keras_nanochat.backends.torch import gradients  # noqa: F401
    from keras_nanochat.backends.torch import jit  # noqa: F401
    from keras_nanochat.backends.torch import kv_cache, matmul, sharding, train_step, xla  # noqa: F401

    xla.register_device()
