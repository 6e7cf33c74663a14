"""Compilation of inference functions with XLA."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras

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


def jit_layers(function: Function, is_in_loop: bool = False) -> Function:
    # A nested `jit` is traced once for all the loops that call it.
    return jax.jit(function, inline=True) if is_in_loop else jit_function(function, donate=1)


def fuse_kernels(function: Function) -> Function:
    return function


def _can_branch() -> bool:
    """On a GPU, XLA reads the predicate of every loop and conditional on the host."""
    return devices.get_platform() != "gpu"


def prefers_merged_arrays() -> bool:
    is_tensor_parallel = sharding.get_device_count() > sharding.get_replica_count()
    return devices.get_platform() == "gpu" and not is_tensor_parallel


def jit_loop(step: Function, condition: Function, max_steps: int) -> Function:
    def decode_tokens(
        weights: Any, cache: list, state: Any, inputs: tuple, branch: Tensor, step_count: int
    ) -> tuple:
        def run_step(carry: tuple) -> tuple:
            return step(weights, carry[1], carry[0], inputs, branch)

        carry = state, cache
        if _can_branch():
            state, cache = jax.lax.while_loop(lambda x: condition(x[0], inputs), run_step, carry)
        else:
            state, cache = jax.lax.fori_loop(0, max_steps, lambda _, x: run_step(x), carry)
        return jax.tree.map(replicate_array, state), cache

    return jit_function(decode_tokens, donate=1, static=None if _can_branch() else 4)


def switch_branch(index: Tensor, branches: Sequence[Function]) -> Tensor:
    """A traced `index` compiles all branches together, so that a new value compiles nothing."""
    return branches[index]() if isinstance(index, int) else jax.lax.switch(index, branches)


def cond(predicate: Tensor, true_fn: Function, false_fn: Function) -> Any:
    return jax.lax.cond(predicate, true_fn, false_fn) if _can_branch() else true_fn()


def replicate_array(array: Tensor) -> Tensor:
    if (mesh := sharding.get_mesh()) is None:
        return array
    return jax.lax.with_sharding_constraint(array, jax.NamedSharding(mesh, jax.P()))


def make_unchanged_check(variable: keras.Variable) -> Callable[[], bool]:
    value = weakref.ref(variable.value)
    return lambda: value() is variable.value
