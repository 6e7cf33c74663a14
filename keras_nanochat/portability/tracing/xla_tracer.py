"""Runs on PyTorch/XLA, and reads each call's cost from its metrics."""

import gc
import importlib.metadata
from collections.abc import Callable
from typing import Any

import torch
import torch_xla
from torch.utils import _pytree as pytree
from torch_xla.debug import metrics

from keras_nanochat.portability.tracing.tracer import Cost, Location, Locator, Tracer, list_tensors


def _get_metric_count(name: str) -> int:
    return (metrics.metric_data(name) or (0,))[0]


class XlaTracer(Tracer):
    """The tracer for the device that `PJRT_DEVICE` names."""

    def __init__(self, locator: Locator) -> None:
        super().__init__(locator)
        self._backward_call: tuple[Location, str] | None = locator.default, "backward"
        platform = torch_xla.runtime.device_type().lower()
        self.rounds_matmuls = platform == "tpu"
        versions = {name: importlib.metadata.version(name) for name in ("torch", "torch_xla")}
        description = f"PyTorch/XLA {versions['torch_xla']} on the {platform.upper()}"
        info = {"name": "torch_xla", "platform": platform, "versions": versions}
        self.runtime_info = info | {"description": description}

    def is_on_device(self, tensor: torch.Tensor) -> bool:
        return tensor.is_xla

    def transfer_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("xla")

    def begin_step(self, batch: object) -> None:
        torch_xla.sync()
        metrics.clear_all()
        super().begin_step(batch)

    def run_call(self, function: Callable, args: tuple, kwargs: dict) -> tuple[Any, Cost]:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return function(*args, **kwargs), Cost()
        try:
            result = function(*args, **kwargs)
        except RuntimeError:
            if len({x.is_xla for x in list_tensors((args, kwargs))}) < 2:
                raise
            args, kwargs = pytree.tree_map_only(torch.Tensor, self.transfer_tensor, (args, kwargs))
            result = function(*args, **kwargs)
            self.record_host_operand(name)
        cost = self._collect_cost()
        self._watch_backward(result, name, is_reported=any(cost))
        return result, cost

    def finish_step(self, loss: torch.Tensor | None) -> None:
        if loss is not None:
            # A worker thread would release its tensors at varying times, which varies the graph.
            with torch.autograd.set_multithreading_enabled(False):
                loss.backward(retain_graph=True)
            self._switch_backward_call(None)
        gc.collect()  # Tensors in garbage cycles would be outputs of the graph.
        torch_xla.sync()
        self._collect_cost()

    def _collect_cost(self) -> Cost:
        """Returns the cost since the previous collection, and counts the compilations."""
        self.steps[-1].compilations += _get_metric_count("CompileTime")
        names = (name for name in metrics.counter_names() if name.startswith("aten::"))
        operators = [name for name in names if name != "aten::_local_scalar_dense"]
        cost = Cost(_get_metric_count("TransferFromDeviceTime") > 0, operators)
        metrics.clear_all()
        return cost

    def _watch_backward(self, result: object, name: str, is_reported: bool) -> None:
        """Attributes the cost of the result's gradient to the current line, once."""
        if nodes := [x.grad_fn for x in list_tensors(result) if x.grad_fn]:
            call = None if is_reported else (self.locator.locate_caller(), name)
            for node in nodes:
                node.register_prehook(lambda _: self._switch_backward_call(call))

    def _switch_backward_call(self, call: tuple[Location, str] | None) -> None:
        cost = self._collect_cost()
        if self._backward_call and any(cost):
            self.record_cost(*self._backward_call, cost, is_dynamic=False)
        self._backward_call = call
