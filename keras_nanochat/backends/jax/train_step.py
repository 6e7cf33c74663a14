"""Compiling code that reads and assigns Keras variables into one XLA computation."""

import ctypes
import functools
import platform as host
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_nanochat.backends import common, keras_compat
from keras_nanochat.backends.common import CallRegion, Function, Tensor, Variables, call_directly
from keras_nanochat.backends.jax import devices, sharding

# The report of an HBM overflow can mention vmem too, in its list of allocations.
VMEM_OVERFLOW = re.compile(r"VmemOom|out of memory in memory space vmem", re.IGNORECASE)


def adapt_step(step: Function) -> Function:
    """Gives `step(model, batch)` the signature of the backend's `keras.Model.train_step`."""

    def run_step(model: keras.Model, state: tuple, data: tuple) -> tuple:
        with keras.StatelessScope(_zip_variables_and_values(model, state)):
            return step(model, data), get_state(model, len(state))

    return run_step


def get_state_variables(model: keras.Model, training: bool) -> tuple[list[keras.Variable], ...]:
    """Returns the variables whose values Keras passes to a step, in its order."""
    optimizer = [model.optimizer.variables] if training else []
    weights = model.trainable_variables, model.non_trainable_variables
    return (*weights, *optimizer, model.metrics_variables)


def get_state(model: keras.Model, group_count: int = 4) -> tuple:
    """Returns the variables' values on JAX. On torch, a step changes the variables in place.

    Training has 4 groups of variables, evaluation 3 and prediction 2.
    """
    groups = get_state_variables(model, training=group_count == 4)[:group_count]
    return tuple([variable.value for variable in group] for group in groups)


def set_state(model: keras.Model, state: tuple) -> None:
    """Assigns the state that a compiled step returned to the variables."""
    for variable, value in _zip_variables_and_values(model, state):
        variable.assign(value)


def _zip_variables_and_values(model: keras.Model, state: tuple) -> list[tuple]:
    groups = zip(get_state_variables(model, training=len(state) == 4), state, strict=False)
    return [pair for group in groups for pair in zip(*group, strict=True)]


def jit_train_step(model: keras.Model, state: tuple) -> jax.stages.Wrapped:
    """Returns `model.train_step` under `jax.jit`, updating its state in place."""
    shardings = None
    if (mesh := sharding.get_mesh()) is not None:

        def get_sharding(value: Tensor) -> jax.sharding.Sharding:
            """An optimizer or a metric that was created before the mesh is on one device."""
            is_on_mesh = value.sharding.num_devices == mesh.size
            return value.sharding if is_on_mesh else jax.NamedSharding(mesh, jax.P())

        shardings = (None, jax.tree.map(get_sharding, state))
    # A new function object, because JAX would otherwise reuse a trace made with older settings.
    return jax.jit(functools.partial(model.train_step), donate_argnums=0, out_shardings=shardings)


def compile_train_step(model: keras.Model, state: tuple, data: tuple) -> jax.stages.Compiled:
    """Returns `compiled_step(state, data)`, which returns the logs and the new state.

    If the step exceeds device memory, JAX raises `StepMemoryError` here, and torch in the call.

    `state` and `data` may be `jax.ShapeDtypeStruct`s.
    """
    if not model.jit_compile:
        return model.train_step
    options: dict[str, bool | str] = {}
    if devices.get_platform() == "cpu":
        # Without this, XLA copies each AdamW slot before it updates it.
        options["xla_cpu_copy_insertion_use_region_analysis"] = True
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    options |= devices.get_compiler_options()
    try:
        compiled = jit_train_step(model, state).lower(state, data).compile(options)
    except jax.errors.JaxRuntimeError as error:  # The TPU's compiler checks the memory itself.
        if VMEM_OVERFLOW.search(str(error)):
            raise MemoryError(
                "A kernel exceeds the TPU's vector memory (VMEM), which does not depend on the "
                "batch size. Set a smaller attention_block_size, such as 256. XLA reported: "
                f"{str(error)[:500]}"
            ) from error
        if "RESOURCE_EXHAUSTED" in str(error):
            raise common.StepMemoryError("does not fit a device's memory") from error
        raise
    if host.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # glibc would keep 0.5 GB that the compiler freed.
    memory = devices.get_device_info().memory_bytes
    if memory is not None and (size := get_compiled_memory_bytes(compiled)) > memory:
        raise common.StepMemoryError(f"needs {size / 1e9:.3g} GB of a device's {memory / 1e9:.3g}")
    return compiled


def get_compiled_memory_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns a compiled function's memory on each device, by XLA's own analysis."""
    usage = compiled.memory_analysis()
    outputs = usage.output_size_in_bytes - usage.alias_size_in_bytes
    return usage.argument_size_in_bytes + usage.temp_size_in_bytes + outputs


def call_predict_function(model: keras.Model, function: Function, data: Any) -> Any:
    """Returns the outputs of Keras's `predict_function` for one batch."""
    outputs, state = function(get_state(model, 2), iter([data]))
    set_state(model, state)
    return outputs


def make_test_function(model: keras.Model) -> Function:
    """Returns the function that Keras's `evaluate` calls for each batch.

    Unlike Keras's function, this does not donate the weights, and returns only the metrics.
    """

    def run_test_step(trainable_paths: tuple, state: tuple, data: tuple) -> tuple:
        logs, state = model.test_step(state, data)
        return logs, state[-1]

    # The trainable paths decide which group of the state holds each weight.
    jit = functools.partial(jax.jit, compiler_options=devices.get_compiler_options())
    compiled = jit(run_test_step, static_argnums=0) if model.jit_compile else run_test_step

    def run_test_batch(_: tuple, iterator: Iterator) -> tuple:
        paths = keras_compat.get_trainable_paths(model)
        logs, metrics = compiled(paths, get_state(model, 3), next(iterator))
        for variable, value in zip(model.metrics_variables, metrics, strict=True):
            variable.assign(value)
        return logs, ([], [], [])

    return run_test_batch


def is_concrete(value: object) -> bool:
    """Returns whether `value` can be read now, and so is not being traced."""
    is_symbolic = isinstance(value, jax.core.Tracer | keras.KerasTensor)
    return not is_symbolic and getattr(value, "is_fully_addressable", True)


def create_region_compiler() -> CallRegion:
    """Returns a `call_region` that compiles nothing, because XLA compiles the whole step."""
    return call_directly


def apply_gradients_if(
    condition: Tensor, optimizer: keras.Optimizer, gradients: list, weights: list, call: CallRegion
) -> None:
    """Updates the weights and the optimizer if `condition` holds, and otherwise neither."""
    variables = [*weights, *optimizer.variables]
    previous_values = [v.value for v in variables]
    optimizer.apply(gradients, weights)
    for variable, old in zip(variables, previous_values, strict=True):
        variable.assign(jnp.where(condition, variable.value, old))


def scan_prefix(step_count: Tensor, function: Function, carry: Any, inputs: list) -> tuple:
    """Like `ops.scan`, for steps that give zeros after the first `step_count` (None: all)."""
    # With tensor parallelism the loop has collectives, so every device takes each step.
    if step_count is None or sharding.get_device_count() > sharding.get_replica_count():
        return jax.lax.scan(function, carry, inputs)
    function = jax.jit(function)  # so that it is traced once
    _, output_spec = jax.eval_shape(function, carry, [x[0] for x in inputs])

    def run_iteration(index: Tensor, state: tuple) -> tuple:
        carry, output = function(state[0], [x[index] for x in inputs])
        return carry, jax.lax.dynamic_update_index_in_dim(state[1], output, index, 0)

    outputs = jnp.zeros((len(inputs[0]), *output_spec.shape), output_spec.dtype)
    return jax.lax.fori_loop(0, step_count, run_iteration, (carry, outputs))


def compile_stateless(function: Function, variables: Variables) -> Function:
    """Compiles a function that reads `variables`. New values for them compile nothing."""

    @functools.partial(jax.jit, compiler_options=devices.get_compiler_options())
    def call_stateless(values: list[Tensor], *args: Any) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(*args)

    return lambda *args: call_stateless([v.value for v in variables], *args)


def sync_model_state(model: keras.Model) -> None:
    """Brings the variables of `model` up to date during one of Keras's own loops."""
    model.jax_state_sync()
