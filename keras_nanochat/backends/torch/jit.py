"""Compilation of inference functions: traced graphs, which a GPU replays as CUDA graphs."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from torch.utils import _pytree as pytree

from keras_nanochat.backends.common import Function, Tensor
from keras_nanochat.backends.torch import compiler, cuda_graphs, devices, xla
from keras_nanochat.backends.torch.cuda_graphs import GraphedFunction
from keras_nanochat.backends.verification import check_against_reference

# Operators that a tensor has as methods of the same name and arguments.
TENSOR_METHODS = {"add", "sub", "mul", "mean", "rsqrt", "relu", "view", "transpose", "unsqueeze"}
_TRACE_LOCK = threading.RLock()  # torch.fx patches global state while it traces.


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
            is_on_gpu = cuda_graphs.supports_graphs(leaves[0])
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
    return lambda *args: (compiled if cuda_graphs.supports_graphs(args[0]) else function)(*args)


def jit_loop(step: Function, condition: Function, max_steps: int) -> Function:
    """A GPU or an XLA device runs `step_count` steps, because reading `condition` would stall."""
    run_step = jit_function(step) if xla.is_active() else step
    graphs: dict[tuple, GraphedFunction] = {}

    def run_loop(
        weights: Any, cache: list, state: Any, inputs: tuple, branch: int, step_count: int
    ) -> tuple:
        state, inputs = pytree.tree_map(_convert_to_tensor, (state, inputs))
        if not cuda_graphs.supports_graphs(state[0]):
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
    is_static = xla.is_active() or cuda_graphs.supports_graphs(predicate)
    return true_fn() if is_static or predicate else false_fn()


def replicate_array(array: Tensor) -> Tensor:
    return array


def make_unchanged_check(variable: keras.Variable) -> Callable[[], bool]:
    def get_version() -> tuple[int, int]:
        return variable.value.data_ptr(), variable.value._version

    initial_version = get_version()
    return lambda: get_version() == initial_version
