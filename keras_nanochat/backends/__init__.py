"""Everything that differs between JAX and torch.

Both backends have these modules, with the same functions. The JAX ones hold the documentation.
Shape letters: B batch, T tokens, H query heads, K key-value heads, D head size, S cache slots.
"""

from typing import TYPE_CHECKING

import keras

from keras_nanochat.backends.common import Tensor as Tensor

# isort: off
if TYPE_CHECKING or keras.backend.backend() == "jax":
    from keras_nanochat.backends.jax import attention
    from keras_nanochat.backends.jax import devices
    from keras_nanochat.backends.jax import distributed
    from keras_nanochat.backends.jax import gradients
    from keras_nanochat.backends.jax import jit
    from keras_nanochat.backends.jax import kv_cache, matmul, sharding, train_step
else:
    from keras_nanochat.backends.torch import attention, devices, distributed, gradients, jit  # noqa: F401
    from keras_nanochat.backends.torch import kv_cache, matmul, sharding, train_step, xla  # noqa: F401

    xla.register_device()
