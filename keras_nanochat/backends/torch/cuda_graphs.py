"""Replaying a function's GPU kernels from a CUDA graph, without Python between them."""

import collections
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from keras_nanochat.backends.common import Function, Tensor
from keras_nanochat.backends.verification import check_against_reference

MAX_GRAPHS = 8  # for each function and set of shapes
_LOCK = threading.RLock()  # Calls share the input buffers, and one capture may run at a time.


def supports_graphs(tensor: Tensor) -> bool:
    """Returns whether functions of `tensor` are replayed from CUDA graphs."""
    return tensor.is_cuda


class GraphedFunction:
    """Runs `function(*resident, *buffers)` for one set of shapes.

    A graph records addresses. Small inputs are copied into `buffers`. The large `resident` tensors,
    which are the weights and the KV cache, are used where they are, so each set of their addresses
    has its own graph. No graph keeps them alive. The allocator tends to reuse addresses, and
    capturing again costs about as much as two calls without a graph.
    """

    def __init__(self, function: Function, inputs: Sequence[Tensor]) -> None:
        self.function = function
        self.buffers = [torch.empty_like(x) for x in inputs]
        self._graphs: collections.OrderedDict[tuple, tuple] = collections.OrderedDict()
        self._stream = torch.cuda.Stream()

    def __call__(self, *tensors: Tensor, repeat_count: int = 1) -> Any:
        """Calls the function `repeat_count` times, and returns a copy of its last result."""
        resident, inputs = tensors[: -len(self.buffers)], tensors[-len(self.buffers) :]
        addresses = tuple(x.data_ptr() for x in resident)
        with _LOCK:
            if addresses not in self._graphs:
                self._graphs[addresses] = self._capture_graph(resident, inputs)
                if len(self._graphs) > MAX_GRAPHS:
                    self._graphs.popitem(last=False)
            self._graphs.move_to_end(addresses)
            graph, outputs = self._graphs[addresses]
            torch._foreach_copy_(self.buffers, list(inputs))
            for _ in range(repeat_count):
                graph.replay()
            return pytree.tree_map(torch.clone, outputs)

    def _capture_graph(self, resident: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple:
        """Returns a graph and its output tensors, after comparing a replay with a plain call.

        The plain call also does any compilation, which a capture cannot. Repeating a call is
        harmless, because it writes the same entries to the KV cache. `torch.cuda.graph` is not
        used, because it empties the allocator's cache, and so would move the next KV cache.
        """
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other, _ in self._graphs.values()), None)
        torch._foreach_copy_(self.buffers, list(inputs))
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            expected = pytree.tree_map(torch.clone, self.function(*resident, *self.buffers))
            torch.cuda.synchronize()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                outputs = self.function(*resident, *self.buffers)
            finally:
                graph.capture_end()
        torch._foreach_copy_(self.buffers, list(inputs))
        graph.replay()
        check_against_reference("A CUDA graph", outputs, expected)
        return graph, outputs
