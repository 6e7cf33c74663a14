"""Emulates an XLA device on the CPU with torch's dispatch modes, where torch_xla is absent."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from keras_nanochat.portability import operators
from keras_nanochat.portability.tracing.tracer import Cost, Issue, Locator, Tracer, list_tensors

# Tensors on the emulated device report this device. The index tells it from the host's "cpu".
DEVICE = torch.device("cpu", 0)
HOST_READ_FUNCTIONS = ("cpu", "numpy", "tolist", "__array__", "__repr__", "__format__")
RECURRENT_FUNCTIONS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
MOVING_FUNCTIONS = ("to", "type_as")
# The positions of the operands that a TPU rounds to bfloat16.
MATMUL_OPERANDS = {
    "mm": (0, 1),
    "bmm": (0, 1),
    "addmm": (1, 2),
    "baddbmm": (1, 2),
    "convolution": (0, 1),
}
DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _OperatorMode(TorchDispatchMode):
    """Sees the operators inside one torch call, and whether one needs a device tensor's values."""

    def __init__(self, tracer: "EmulatedTracer", composite_name: str | None = None) -> None:
        """`composite_name` is that of the call, if it allocates its temporaries on the device."""
        super().__init__()
        self.tracer, self.composite_name, self.reads_host = tracer, composite_name, False

    def __torch_dispatch__(
        self, operator: Any, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, inputs = operator.overloadpacket.__name__, list_tensors((args, kwargs))
        if not any(map(self.tracer.is_on_device, inputs)):
            result = operator(*args, **kwargs or {})
            if not inputs and self.composite_name not in (None, name):
                self.tracer.mark_tensors(result)
            return result
        if torch.is_inference_mode_enabled():  # Autograd, which decomposes operators, is off.
            with self:
                if (result := operator.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
        is_copy_to_host = name == "copy_" and not self.tracer.is_on_device(args[0])
        if name in ("index", "index_put", "index_put_"):
            self.reads_host |= self.tracer.has_device_mask(args[1])
        else:
            self.reads_host |= is_copy_to_host or not DATA_DEPENDENT_TAGS.isdisjoint(operator.tags)
        args = tuple(
            x.bfloat16().float()
            if index in MATMUL_OPERANDS.get(name, ()) and x.dtype == torch.float32
            else x
            for index, x in enumerate(args)
        )
        result = operator(*args, **kwargs or {})
        if not is_copy_to_host:
            self.tracer.mark_tensors(result)
        return result


class EmulatedTracer(Tracer):
    """Tracks which tensors would be on the device, and applies XLA's rules to them."""

    rounds_matmuls = True

    def __init__(self, locator: Locator) -> None:
        super().__init__(locator)
        self._device_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        description = (
            f"an emulation of XLA in the dispatch modes of torch {torch.__version__}, on the CPU"
        )
        info = {"name": "emulation", "platform": "cpu", "versions": {"torch": torch.__version__}}
        self.runtime_info = info | {"description": description}

    def is_on_device(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._device_storages

    def has_device_mask(self, index: object) -> bool:
        """Returns whether `index` contains a boolean tensor that is on the device."""
        masks = (x for x in list_tensors(index) if x.dtype in (torch.bool, torch.uint8))
        return any(map(self.is_on_device, masks))

    def mark_tensors(self, tree: object) -> None:
        """Records that the tensors in `tree`, and their views, are on the device."""
        for tensor in list_tensors(tree):
            if tensor.layout != torch.strided:
                raise NotImplementedError(f"XLA has no tensors with layout {tensor.layout}")
            self._device_storages.add(tensor.untyped_storage())

    def transfer_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        self.mark_tensors(copy := tensor.clone())
        return copy

    def run_call(self, function: Callable, args: tuple, kwargs: dict) -> tuple[Any, Cost]:
        name, tensors = getattr(function, "__name__", ""), list_tensors((args, kwargs))
        device_inputs = [x for x in tensors if self.is_on_device(x)]
        if name == "__get__":
            result = function(*args, **kwargs)
            return DEVICE if device_inputs and isinstance(result, torch.device) else result, Cost()
        takes_list = name in ("tensor", "as_tensor") and args and isinstance(args[0], list | tuple)
        if takes_list and device_inputs:
            # Each tensor in a list becomes a Python number.
            numbers = pytree.tree_map_only(torch.Tensor, torch.clone, args)
            return self.run_call(function, numbers, kwargs)[0], Cost(reads_host=True)
        if name in MOVING_FUNCTIONS or kwargs.get("device") is not None:
            result, cost = self._run_transfer(function, args, kwargs)
            if cost is not None:
                return result, cost
        # A class such as `torch.FloatTensor` names the CPU as well as a dtype.
        is_cpu_cast = name == "type" and any(isinstance(x, type) for x in args[1:])
        if (name in HOST_READ_FUNCTIONS or is_cpu_cast) and device_inputs:
            return function(args[0].clone(), *args[1:], **kwargs), Cost(reads_host=True)
        has_host_operand = any(x.ndim and not self.is_on_device(x) for x in tensors)
        if name in operators.SINGLE_DEVICE_FUNCTIONS and device_inputs and has_host_operand:
            self.record_host_operand(name)
        has_device_index = any(x.ndim and x.dtype == torch.long for x in device_inputs)
        if name == "__getitem__" and has_device_index and not self.is_on_device(args[0]):
            self.record_host_operand(name)
        if name == "__setitem__" and self.has_device_mask(args[1]):
            return function(*args), Cost(reads_host=True)  # On a CPU it becomes `masked_fill_`.
        with _OperatorMode(self, name if device_inputs else None) as mode:
            result = function(*args, **kwargs)
        if device_inputs and _uses_packed_sequence(name, args):
            problem = "PyTorch/XLA cannot run on a packed sequence"
            issue = Issue(self.locator.locate_caller(), "unsupported", "packed_sequence", problem)
            self.steps[-1].issues.append(issue)
            is_unpacked = name == "_pad_packed_sequence"  # Its lengths belong on the host.
            return (result[0], result[1].clone()) if is_unpacked else result, Cost()
        if name == "fill_" and any(map(self.is_on_device, list_tensors(args[1:]))):
            return result, Cost(reads_host=True)
        if name in ("new", "new_tensor") and self.is_on_device(args[0]):
            self.mark_tensors(result)
        if name in operators.FALLBACK_FUNCTIONS and device_inputs:
            return result, Cost(True, [name])
        # Only the CPU's `one_hot` validates the indices when it has `num_classes`.
        is_validation = name == "one_hot" and len(args) + len(kwargs) > 1
        return result, Cost(mode.reads_host and not is_validation)

    def _run_transfer(self, function: Callable, args: tuple, kwargs: dict) -> tuple[Any, Any]:
        """Runs a call that names its result's device. The cost is None if it names only a dtype."""
        is_move = function.__name__ in MOVING_FUNCTIONS
        target = kwargs.get("device") or (args[1] if is_move and len(args) > 1 else None)
        if isinstance(target, torch.Tensor):
            target = DEVICE if self.is_on_device(target) else "cpu"
        if not isinstance(target, str | torch.device):
            return None, None
        with _OperatorMode(self) as mode:  # A size or a fill value can be a device tensor.
            result = function(*args, **kwargs)
        to_device = torch.device(target) == DEVICE
        from_device = any(map(self.is_on_device, list_tensors(args[:1])))
        if isinstance(result, torch.Tensor) and self.is_on_device(result) != to_device:
            result = self.transfer_tensor(result) if to_device else result.clone()
        return result, Cost(mode.reads_host or (is_move and from_device and not to_device))

    def finish_step(self, loss: torch.Tensor | None) -> None:
        if loss is not None:
            loss.backward(retain_graph=True)
        *earlier_steps, step = self.steps
        step.compilations = int(all(step.calls != other.calls for other in earlier_steps))


def _uses_packed_sequence(name: str, args: tuple) -> bool:
    """For a packed sequence, the second argument of a recurrent function is its batch sizes."""
    if name in RECURRENT_FUNCTIONS:
        return getattr(args[1], "dtype", None) == torch.long
    return name.removeprefix("_") in operators.PACKING_FUNCTIONS
