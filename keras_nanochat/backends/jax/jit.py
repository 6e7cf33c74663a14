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
    """Compiles a small function. The argument at index `donate` may be overwritten."""
    compiled = jax.jit(function, donate_argnums=donate, static_argnums=static)
    if sharding.get_mesh() is None or devices.get_platform() != "cpu":
        return compiled
    # CPU devices deadlock when dozens of calls with collectives are queued at once.
    return lambda *args: jax.block_until_ready(compiled(*args))


def jit_layers(function: Function, is_in_loop: bool = False) -> Function:
    """Compiles `function(weights, cache, *inputs)`, which returns a result and the cache."""
    # A nested `jit` is traced once for all the loops that call it.
    return jax.jit(function, inline=True) if is_in_loop else jit_function(function, donate=1)


def fuse_kernels(function: Function) -> Function:
    """Prepares a pure function for the step of `jit_loop`, as `is_in_loop` does for layers."""
    return function


def _can_branch() -> bool:
    """On a GPU, XLA reads the predicate of every loop and conditional on the host."""
    return devices.get_platform() != "gpu"


def prefers_merged_arrays() -> bool:
    """Returns whether decoding concatenates kernels and KV caches, to save kernel launches."""
    is_tensor_parallel = sharding.get_device_count() > sharding.get_replica_count()
    return devices.get_platform() == "gpu" and not is_tensor_parallel


def jit_loop(step: Function, condition: Function, max_steps: int) -> Function:
    """Compiles a loop of `state, cache = step(weights, cache, state, inputs, branch)`.

    The result takes those arguments and `step_count`, and returns the last state and the cache.
    `condition(state, inputs)` must be False after `step_count` steps. A device that cannot
    branch runs on for up to `max_steps` steps, and compiles each value of the integer `branch`.
    """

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
    """Returns `branches[index]()`, for an index that the host chose.

    A traced `index` compiles all branches together, so that a new value compiles nothing.
    """
    return branches[index]() if isinstance(index, int) else jax.lax.switch(index, branches)


def cond(predicate: Tensor, true_fn: Function, false_fn: Function) -> Any:
    """Like `ops.cond`, except that a device that cannot branch always calls `true_fn`."""
    return jax.lax.cond(predicate, true_fn, false_fn) if _can_branch() else true_fn()


def replicate_array(array: Tensor) -> Tensor:
    """Returns `array` replicated on every device, so that every process can read it."""
    if (mesh := sharding.get_mesh()) is None:
        return array
    return jax.lax.with_sharding_constraint(array, jax.NamedSharding(mesh, jax.P()))


def make_unchanged_check(variable: keras.Variable) -> Callable[[], bool]:
    """Returns a function that tells whether `variable` still has its current value."""
    value = weakref.ref(variable.value)
    return lambda: value() is variable.value
