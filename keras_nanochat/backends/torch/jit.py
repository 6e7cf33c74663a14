"""Compilation of inference functions, and their replay from CUDA graphs."""

import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from torch.utils import _pytree as pytree

from keras_nanochat.backends.common import Function, Tensor
from keras_nanochat.backends.torch import compiler, devices, xla
from keras_nanochat.backends.verification import check_against_reference

MAX_GRAPHS = 8  # for each function and set of shapes
_LOCK = threading.RLock()  # Calls share the input buffers, and one capture may run at a time.
# Operators that a tensor has as methods of the same name and arguments.
TENSOR_METHODS = {"add", "sub", "mul", "mean", "rsqrt", "relu", "view", "transpose", "unsqueeze"}
_TRACE_LOCK = threading.RLock()  # torch.fx patches global state while it traces.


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


def _convert_to_tensor(value: Any) -> Any:
    return keras.ops.convert_to_tensor(value) if isinstance(value, np.ndarray) else value


def jit_function(
    function: Function, donate: int | None = None, static: int | None = None
) -> Function:
    """Runs `function` eagerly, since it has too few operations to repay tracing."""
    if xla.is_active():  # PyTorch/XLA cannot take views of inference tensors.
        return xla.wrap_step(torch.no_grad()(lambda *args: function(*xla.transfer_arrays(args))))
    return torch.inference_mode()(lambda *args: function(*map(_convert_to_tensor, args)))


def _optimize_graph(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Calls tensor methods in place of operators, which is cheaper for tiny operations."""
    module.graph.eliminate_dead_code()
    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            name = node.target.overloadpacket.__name__
            if name in TENSOR_METHODS:
                node.op, node.target = "call_method", name
    module.recompile()
    return module


def move_constants(module: torch.fx.GraphModule, device: torch.device) -> None:
    """A traced NumPy array stays on the host, from which a CUDA graph cannot copy it."""
    for node in module.graph.find_nodes(op="get_attr"):
        setattr(module, node.target, getattr(module, node.target).to(device))


def _get_shapes(args: tuple) -> tuple:
    return tuple(getattr(x, "shape", x) for x in pytree.tree_leaves(args))


def _trace_for_each_shape(function: Function, build_for_gpu: Function) -> Function:
    """Runs `function` from traced graphs. The shapes of `args[1:]` determine those of `args[0]`.

    On a GPU, `build_for_gpu(graph, args)` replaces a graph, as a function of the leaves of `args`.
    """
    graphs: dict[tuple, Function] = {}

    def call_traced(*args: Any) -> Any:
        leaves, structure = pytree.tree_flatten(args)
        if (key := _get_shapes(args[1:])) not in graphs:

            def call_with_leaves(*leaves: Tensor) -> Any:
                return function(*pytree.tree_unflatten(leaves, structure))

            call_with_leaves.__name__ = function.__name__
            with _TRACE_LOCK:
                graph = _optimize_graph(compiler.trace_graph(call_with_leaves, tuple(leaves)))
            move_constants(graph, leaves[0].device)
            is_on_gpu = supports_graphs(leaves[0])
            graphs[key] = build_for_gpu(graph, args) if is_on_gpu else graph
        return graphs[key](*leaves)

    return call_traced


def _compile_graph(graph: torch.fx.GraphModule, args: tuple) -> Function:
    """Compiles and checks a graph where Triton runs: on Linux, on GPUs from Ampere on."""
    if not devices.get_device_info().can_compile:
        return graph
    compiled, leaves = compiler.compile_function(graph), pytree.tree_leaves(args)
    check_against_reference("The compiled decode step", compiled(*leaves), graph(*leaves))
    return compiled


def jit_layers(function: Function, is_in_loop: bool = False) -> Function:
    """Traces `function`, which leaves Keras's Python out of each call.

    On a CPU the graph is not compiled, because `torch.compile` cannot take oneDNN's packed kernels.
    """
    if xla.is_active():
        return function if is_in_loop else jit_function(function)

    def compute_result(*args: Any) -> Any:
        return function(*args)[0]  # The cache is written in place.

    def capture_graph(graph: torch.fx.GraphModule, args: tuple) -> Function:
        return GraphedFunction(graph, args[2:])

    compute_result.__name__ = function.__name__
    traced = _trace_for_each_shape(compute_result, _compile_graph if is_in_loop else capture_graph)
    return jit_function(lambda weights, cache, *inputs: (traced(weights, cache, *inputs), cache))


def fuse_kernels(function: Function) -> Function:
    """Compiles `function` on a GPU. On a CPU it stays eager, so that `cond` can skip work."""
    compiled = _trace_for_each_shape(function, _compile_graph)
    return lambda *args: (compiled if supports_graphs(args[0]) else function)(*args)


def jit_loop(step: Function, condition: Function, max_steps: int) -> Function:
    """A GPU or an XLA device runs `step_count` steps, because reading `condition` would stall."""
    run_step = jit_function(step) if xla.is_active() else step
    graphs: dict[tuple, GraphedFunction] = {}

    def run_loop(
        weights: Any, cache: list, state: Any, inputs: tuple, branch: int, step_count: int
    ) -> tuple:
        state, inputs = pytree.tree_map(_convert_to_tensor, (state, inputs))
        if not supports_graphs(state[0]):
            for _ in range(step_count):
                state, cache = run_step(weights, cache, state, inputs, branch)
                if not xla.is_active() and not condition(state, inputs):
                    break
            return state, cache
        leaves, structure = pytree.tree_flatten((weights, cache, state, inputs))

        def run_step_in_place(*leaves: Tensor) -> Any:
            weights, cache, state, inputs = pytree.tree_unflatten(leaves, structure)
            for old, new in zip(state, step(weights, cache, state, inputs, branch)[0], strict=True):
                old.copy_(new)
            return state

        if (key := _get_shapes((cache, state, inputs, branch))) not in graphs:
            graphs[key] = GraphedFunction(run_step_in_place, [*state, *inputs])
        return graphs[key](*leaves, repeat_count=step_count), cache

    return jit_function(run_loop)


def prefers_merged_arrays() -> bool:
    return False


def switch_branch(index: Tensor, branches: Sequence[Function]) -> Tensor:
    """Branches in Python. A GPU has a CUDA graph for each `index`."""
    return branches[index]()


def cond(predicate: Tensor, true_fn: Function, false_fn: Function) -> Any:
    """Always calls `true_fn` in a CUDA graph or an XLA graph, which cannot branch."""
    is_static = xla.is_active() or supports_graphs(predicate)
    return true_fn() if is_static or predicate else false_fn()


def replicate_array(array: Tensor) -> Tensor:
    return array


def make_unchanged_check(variable: keras.Variable) -> Callable[[], bool]:
    def get_version() -> tuple[int, int]:
        return variable.value.data_ptr(), variable.value._version

    initial_version = get_version()
    return lambda: get_version() == initial_version
