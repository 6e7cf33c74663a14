"""Compilation of inference functions with XLA."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np

from keras_nanochat.backends.common import Function, Tensor
from keras_nanochat.backends.jax import devices, sharding


def jit_function(
    function: Function, donate: int | None = None, static: int | None = None
) -> Function:
    compiled = jax.jit(function, donate_argnums=donate, static_argnums=static)
    if sharding.get_mesh() is None or devices.get_platform() != "cpu":
        return compiled
    # CPU devices deadlock when dozens of calls with collectives are queued at once.
    return lambda *args: jax.block_until_ready(compiled(*args))


def jit_layers(function: Function) -> Function:
    return jit_function(function, donate=1)


def jit_decode_loop(forward: Function, advance: Function, condition: Function) -> Function:
    def decode_tokens(
        weights: Any, cache: list, state: Any, inputs: tuple, strategy: Tensor
    ) -> tuple:
        def run_step(carry: tuple) -> tuple:
            cache, state = carry
            logits, cache = forward(weights, cache, state.token_ids[:, None], state.positions)
            return cache, advance(logits, state, inputs, strategy)

        cache, state = jax.lax.while_loop(
            lambda x: condition(x[1], inputs), run_step, (cache, state)
        )
        return replicate_array(state.output_ids), cache

    compiled = jit_layers(decode_tokens)
    return lambda weights, cache, state, inputs, strategy, max_steps: compiled(
        weights, cache, state, inputs, np.int32(strategy)
    )


def switch_branch(index: Tensor, branches: Sequence[Function]) -> Tensor:
    """Compiles all branches together, so that a new `index` compiles nothing."""
    return jax.lax.switch(index, branches)


def select_branch(condition: Tensor, general: Function, shortcut: Function) -> Tensor:
    return jax.lax.cond(condition, general, shortcut)


def replicate_array(array: Tensor) -> Tensor:
    if (mesh := sharding.get_mesh()) is None:
        return array
    return jax.lax.with_sharding_constraint(array, jax.NamedSharding(mesh, jax.P()))


def make_unchanged_check(variable: keras.Variable) -> Callable[[], bool]:
    value = weakref.ref(variable.value)
    return lambda: value() is variable.value
