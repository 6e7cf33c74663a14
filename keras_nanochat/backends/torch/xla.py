"""torch on an XLA device: PyTorch/XLA with `KERAS_TORCH_DEVICE=xla`, or torch-tpu with `tpu`.

Both compile a graph for each set of shapes, and stall on every host read. So where `is_active()`,
the backend keeps shapes static and selects with `where`. PyTorch/XLA also defers all operations
until `end_step`. torch-tpu needs no step boundary, and registers its device when torch is imported.
"""

import functools
import gc
import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch
from torch.utils import _pytree as pytree

from keras_nanochat.backends import keras_compat
from keras_nanochat.backends.common import DeviceInfo, Function, Tensor, cpu_has_bfloat16

DEVICE_TYPE = keras_compat.get_default_torch_device().partition(":")[0]


def is_active() -> bool:
    """Returns whether Keras computes on an XLA device."""
    return DEVICE_TYPE in ("xla", "tpu")


def is_lazy() -> bool:
    """Returns whether operations are deferred until `end_step`."""
    return DEVICE_TYPE == "xla"


def register_device() -> None:
    """Imports torch_xla if Keras is set to its device. This does not open the accelerator yet."""
    if not is_lazy():
        return
    if not importlib.util.find_spec("torch_xla"):
        raise ImportError(
            "KERAS_TORCH_DEVICE is xla, and torch_xla is not installed. Install this package's "
            "`xla` extra on Python 3.12 or 3.13, or use KERAS_BACKEND=jax."
        )
    with warnings.catch_warnings():  # The conflict is over the TPU, which TensorFlow never opens.
        warnings.filterwarnings("ignore", "`tensorflow` can conflict")
        importlib.import_module("torch_xla")
    keras_compat.use_cpu_generators()  # torch_xla accepts no other `torch.Generator`.


@functools.cache
def get_device_info() -> DeviceInfo:
    """Returns the properties of the one XLA device that this process uses."""
    if not is_lazy():
        properties = torch.tpu.get_device_properties()
        # torch-tpu 0.2.0, which Colab has, only has `total_memory`.
        memory_bytes = getattr(properties, "hbm_bytes_per_device", None) or properties.total_memory
        return DeviceInfo("tpu", properties.name, 1, memory_bytes, True)
    from torch_xla import runtime
    from torch_xla.core import xla_model

    if (platform := runtime.device_type().lower()) == "cpu":
        return DeviceInfo("cpu", "cpu through PyTorch/XLA", 1, None, cpu_has_bfloat16())
    memory_bytes = xla_model.get_memory_info()["bytes_limit"]
    return DeviceInfo(platform, xla_model.xla_device_kind(), 1, memory_bytes, True)


def end_step() -> None:
    """Launches the deferred operations as one graph, without waiting. Other devices have none."""
    if is_lazy():
        import torch_xla

        gc.collect(0)  # Every live tensor is an output of the graph, even in a garbage cycle.
        torch_xla.sync()


def wrap_step(function: Function) -> Function:
    """Returns a function that runs `function` as one graph, without any earlier operations."""
    if not is_lazy():
        return function

    def run_step(*args: Any) -> Any:
        end_step()
        was_enabled = gc.isenabled()
        gc.disable()  # The timing of collections would vary the graph's outputs, and recompile.
        try:
            # Autograd's worker thread would release its tensors at some time after it returns.
            with torch.autograd.set_multithreading_enabled(False):
                result = function(*args)
            end_step()
        finally:
            if was_enabled:
                gc.enable()
        return result

    return run_step


def transfer_arrays(tree: Any) -> Any:
    """Copies NumPy arrays to the device. Scalars are reshaped: XLA makes 0 and 1 constants."""
    return pytree.tree_map_only(
        np.ndarray, lambda x: keras.ops.convert_to_tensor(np.atleast_1d(x)).reshape(x.shape), tree
    )


def apply_gradients_if(
    condition: Tensor, optimizer: keras.Optimizer, gradients: list, weights: Sequence
) -> None:
    """Always updates, and reverts unless `condition`. Branching on it would stall the device."""
    with torch.no_grad():
        values = [variable.value for variable in (*weights, *optimizer.variables)]
        old_values = [value.clone() for value in values]
        optimizer.apply(gradients, weights)
        for value, old_value in zip(values, old_values, strict=True):
            value.copy_(torch.where(condition, value, old_value))


class _Checkpoint(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, function: Function, *inputs: Tensor) -> Tensor:
        context.function = function
        context.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple:
        from torch_xla.core import xla_model

        inputs: list[Tensor] = [
            x if x is None else x.detach().clone() for x in context.saved_tensors
        ]
        output_gradient = output_gradient.clone()
        xla_model.optimization_barrier_([x for x in (*inputs, output_gradient) if x is not None])
        needs_gradient = context.needs_input_grad[1:]
        sources = [x.requires_grad_() for x, n in zip(inputs, needs_gradient, strict=True) if n]
        with torch.enable_grad():
            output = context.function(*inputs)
        gradients = iter(torch.autograd.grad(output, sources, output_gradient, allow_unused=True))
        return None, *(next(gradients) if needed else None for needed in needs_gradient)


def checkpoint_activations(function: Function) -> Function:
    """Recomputes behind a barrier. Without one, XLA would reuse the forward pass's activations."""

    def call_checkpointed(*args: Any) -> Tensor:
        leaves, structure = pytree.tree_flatten(args)
        return _Checkpoint.apply(lambda *x: function(*pytree.tree_unflatten(x, structure)), *leaves)

    return call_checkpointed
