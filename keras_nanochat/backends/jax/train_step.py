"""Compiling code that reads and assigns Keras variables into one XLA computation."""

import contextlib
import ctypes
import platform as host
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_nanochat.backends.common import (
    CallRegion,
    Function,
    ReduceMemoryCallback,
    Tensor,
    Variables,
    call_directly,
)
from keras_nanochat.backends.jax import devices, sharding

# The report of an HBM overflow can mention vmem too, in its list of allocations.
VMEM_OVERFLOW = re.compile(r"VmemOom|out of memory in memory space vmem", re.IGNORECASE)


def run_step(model: keras.Model, step: Function, *args: Any) -> tuple:
    state, data = args
    with keras.StatelessScope(_zip_variables_and_values(model, state)) as scope:
        logs = step(data)
    groups = get_state_variables(model, training=len(state) == 4)
    return logs, tuple([scope.get_current_value(v) for v in group] for group in groups)


def get_state_variables(model: keras.Model, training: bool) -> tuple[list[keras.Variable], ...]:
    """Returns the variables whose values Keras passes to a step, in its order."""
    optimizer = [model.optimizer.variables] if training else []
    weights = model.trainable_variables, model.non_trainable_variables
    return (*weights, *optimizer, model.metrics_variables)


def _zip_variables_and_values(model: keras.Model, state: tuple) -> list[tuple]:
    groups = zip(get_state_variables(model, training=len(state) == 4), state, strict=True)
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
    return jax.jit(lambda *args: model.train_step(*args), donate_argnums=0, out_shardings=shardings)


def compile_train_step(model: keras.Model, state: tuple, data: tuple) -> jax.stages.Compiled:
    """Returns the compiled step. `state` and `data` may be `jax.ShapeDtypeStruct`s."""
    options: dict[str, bool | str] = {}
    if devices.get_platform() == "cpu":
        # Without this, XLA copies each AdamW slot before it updates it.
        options["xla_cpu_copy_insertion_use_region_analysis"] = True
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    options |= devices.get_compiler_options()
    compiled = jit_train_step(model, state).lower(state, data).compile(options)
    if host.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # It would keep half a gigabyte that the compiler freed.
    return compiled


def get_compiled_memory_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns a compiled function's memory on each device, by XLA's own analysis."""
    usage = compiled.memory_analysis()
    outputs = usage.output_size_in_bytes - usage.alias_size_in_bytes
    return usage.argument_size_in_bytes + usage.temp_size_in_bytes + outputs


def _compile_within_memory(
    model: keras.Model, state: tuple, data: tuple, reduce_memory: ReduceMemoryCallback
) -> jax.stages.Compiled:
    memory = devices.get_device_info().memory_bytes
    while True:
        try:
            compiled = compile_train_step(model, state, data)
            if memory is None or (required_bytes := get_compiled_memory_bytes(compiled)) <= memory:
                return compiled
            problem = f"needs {required_bytes / 1e9:.3g} GB of a device's {memory / 1e9:.3g}"
        except jax.errors.JaxRuntimeError as error:  # The TPU's compiler does its own check.
            if VMEM_OVERFLOW.search(str(error)):
                raise MemoryError(
                    "A kernel exceeds the TPU's vector memory (VMEM), which does not depend on the "
                    "batch size. Set a smaller attention_block_size, such as 256. XLA reported: "
                    f"{str(error)[:500]}"
                ) from error
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            problem = "does not fit a device's memory"
        reduce_memory(data[1].shape, problem)


def make_train_function(
    model: keras.Model, supervise: Function, reduce_memory: ReduceMemoryCallback
) -> Function:
    compiled_steps: dict[tuple, Function] = {}

    def get_step_function(state: tuple, data: tuple) -> Function:
        if not model.jit_compile:
            return _restore_on_error(model, state)(model.train_step)
        shapes = tuple(x.shape for x in jax.tree.leaves(data))
        if shapes not in compiled_steps:
            with _restore_on_error(model, state):
                compiled_steps[shapes] = _compile_within_memory(model, state, data, reduce_memory)
        return compiled_steps[shapes]

    def run_train_batch(state: tuple, iterator: Iterator) -> tuple:
        with _restore_on_error(model, state):
            inputs, *labels = next(iterator)

        def attempt_step(extra_inputs: dict) -> dict:
            nonlocal state
            data = inputs | extra_inputs, *labels
            logs, state = get_step_function(state, data)(state, data)
            return logs

        logs = supervise(attempt_step)
        return logs, state

    return run_train_batch


def make_test_function(model: keras.Model) -> Function:

    def run_test_step(state: tuple, data: tuple) -> tuple:
        logs, state = model.test_step(state, data)
        return logs, state[-1]

    compiled = jax.jit(run_test_step) if model.jit_compile else run_test_step

    def run_test_batch(state: tuple, iterator: Iterator) -> tuple:
        # Keras's own version donates the weights, and an error or Ctrl-C then loses them.
        with _restore_on_error(model, state):
            logs, metrics = compiled(state, next(iterator))
        return logs, (*state[:-1], metrics)

    return run_test_batch


@contextlib.contextmanager
def _restore_on_error(model: keras.Model, state: tuple) -> Iterator[None]:
    """Puts `state` back into the variables, of which Keras keeps no copy before a first step."""
    try:
        yield
    except BaseException:
        for variable, value in _zip_variables_and_values(model, state):
            variable.assign(value)
        raise


def is_concrete(value: object) -> bool:
    is_symbolic = isinstance(value, jax.core.Tracer | keras.KerasTensor)
    return not is_symbolic and getattr(value, "is_fully_addressable", True)


def create_region_compiler() -> CallRegion:
    """Returns `call_directly`, because XLA compiles the whole step."""
    return call_directly


def apply_gradients_if(
    condition: Tensor, optimizer: keras.Optimizer, gradients: list, weights: list, call: CallRegion
) -> None:
    variables = [*weights, *optimizer.variables]
    previous_values = [v.value for v in variables]
    optimizer.apply(gradients, weights)
    for variable, old in zip(variables, previous_values, strict=True):
        variable.assign(jnp.where(condition, variable.value, old))


def scan_prefix(step_count: Tensor, function: Function, carry: Any, inputs: list) -> tuple:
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

    @jax.jit
    def call_stateless(values: list[Tensor], *args: Any) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(*args)

    return lambda *args: call_stateless([v.value for v in variables], *args)


def sync_model_state(model: keras.Model) -> None:
    model.jax_state_sync()
