"""Compilation of inference functions: traced graphs, which a GPU replays as CUDA graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from torch.utils import _pytree as pytree

from keras_nanochat.backends.common import Function, Tensor
from keras_nanochat.backends.torch import compiler, cuda_graphs, devices, xla
from keras_nanochat.backends.torch.cuda_graphs import GraphedFunction
from keras_nanochat.backends.torch.verification import check_against_reference

# Operators that a tensor has as methods of the same name and arguments.
TENSOR_METHODS = {"add", "sub", "mul", "mean", "rsqrt", "relu", "view", "transpose", "unsqueeze"}


def _convert_to_tensor(value: Any) -> Any:
    return keras.ops.convert_to_tensor(value) if isinstance(value, np.ndarray) else value


def jit_function(
    function: Function, donate: int | None = None, static: int | None = None
) -> Function:
    """Does not compile: torch runs a small function fast enough as it is."""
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


def _trace_flat(function: Function, args: tuple) -> torch.fx.GraphModule:
    """Returns the graph of `function` as a function of the leaves of `args`."""
    leaves, structure = pytree.tree_flatten(args)

    def call_with_leaves(*leaves: Tensor) -> Any:
        return function(*pytree.tree_unflatten(leaves, structure))

    call_with_leaves.__name__ = function.__name__
    return compiler.trace_graph(call_with_leaves, tuple(leaves))


def _get_shapes(*args: Any) -> tuple:
    return tuple(x.shape for x in pytree.tree_leaves(args))


def jit_layers(function: Function) -> Function:
    """Traces `function`, which leaves Keras's Python out of each call.

    The graph is not compiled, because `torch.compile` cannot take oneDNN's packed kernels.
    """
    if xla.is_active():
        return jit_function(function)
    graphs: dict[tuple, Function] = {}

    def compute_result(*args: Any) -> Any:
        return function(*args)[0]

    compute_result.__name__ = function.__name__

    @torch.inference_mode()
    def call_traced(weights: Any, state: Any, *inputs: Any) -> Any:
        inputs = tuple(map(_convert_to_tensor, inputs))
        uses_cuda_graph = cuda_graphs.supports_graphs(inputs[0])
        if (key := _get_shapes(state, inputs)) not in graphs:
            graph = _optimize_graph(_trace_flat(compute_result, (weights, state, *inputs)))
            graphs[key] = GraphedFunction(graph, inputs) if uses_cuda_graph else graph
        resident = pytree.tree_leaves((weights, state))
        if uses_cuda_graph:
            return graphs[key](resident, inputs), state
        return graphs[key](*resident, *inputs), state

    return call_traced


def jit_decode_loop(forward: Function, advance: Function, condition: Function) -> Function:
    """On a GPU, replays one step's CUDA graph `max_steps` times: `condition` would stall it."""
    if xla.is_active():
        return _build_xla_decode_loop(forward, advance)
    traced_logits = jit_layers(forward)
    forward_functions: dict[tuple, tuple[Callable, torch.Size]] = {}
    graphs: dict[tuple, GraphedFunction] = {}

    def build_step(weights: Any, cache: list, state: Any, inputs: tuple, strategy: int) -> Callable:
        def compute_step_logits(weights: Any, cache: list, *inputs: Tensor) -> Tensor:
            return forward(weights, cache, inputs[0][:, None], inputs[1])[0]

        def update_state(logits: Tensor, state: Any, inputs: tuple) -> None:
            for old, new in zip(state, advance(logits, state, inputs, strategy), strict=True):
                old.copy_(new)

        args = weights, cache, state.token_ids, state.positions
        if (key := _get_shapes(cache)) not in forward_functions:
            graph = _trace_flat(compute_step_logits, args)
            fused, leaves = _fuse_kernels(graph), pytree.tree_leaves(args)
            logits = fused(*leaves)
            check_against_reference("The compiled decode step", logits, graph(*leaves))
            forward_functions[key] = fused, logits.shape
        compute_logits, logits_shape = forward_functions[key]
        logits = torch.empty(logits_shape, device=state.step.device)
        update = _fuse_kernels(_trace_flat(update_state, (logits, state, inputs)))
        buffer_count, state_type = len(state) + len(inputs), type(state)

        def run_step(*leaves: Tensor) -> Tensor:
            resident, buffers = leaves[:-buffer_count], leaves[-buffer_count:]
            state = state_type(*buffers[: len(state_type._fields)])
            update(compute_logits(*resident, state.token_ids, state.positions), *buffers)
            return state.output_ids

        return run_step

    @torch.inference_mode()
    def decode_tokens(
        weights: Any, cache: list, state: Any, inputs: tuple, strategy: int, max_steps: int
    ) -> tuple:
        state, inputs = pytree.tree_map(_convert_to_tensor, (state, inputs))
        if not cuda_graphs.supports_graphs(state.step):
            while condition(state, inputs):
                logits, _ = traced_logits(weights, cache, state.token_ids[:, None], state.positions)
                state = advance(logits, state, inputs, strategy)
            return state.output_ids, cache
        if (key := (strategy, *_get_shapes(cache, inputs))) not in graphs:
            step = build_step(weights, cache, state, inputs, strategy)
            graphs[key] = GraphedFunction(step, [*state, *inputs])
        resident = pytree.tree_leaves((weights, cache))
        return graphs[key](resident, [*state, *inputs], max_steps), cache

    return decode_tokens


def _build_xla_decode_loop(forward: Function, advance: Function) -> Function:
    """Launches one step's graph `max_steps` times, with no host read between them."""

    @jit_function
    def decode_token(weights: Any, cache: list, state: Any, inputs: tuple, strategy: int) -> tuple:
        logits, cache = forward(weights, cache, state.token_ids[:, None], state.positions)
        return advance(logits, state, inputs, strategy), cache

    def decode_tokens(
        weights: Any, cache: list, state: Any, inputs: tuple, strategy: int, max_steps: int
    ) -> tuple:
        state, inputs = xla.transfer_arrays((state, inputs))
        for _ in range(max_steps):
            state, cache = decode_token(weights, cache, state, inputs, strategy)
        return state.output_ids, cache

    return decode_tokens


def _fuse_kernels(graph: torch.fx.GraphModule) -> Function:
    """Compiles a graph where Triton runs: on Linux, on GPUs from Ampere on."""
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return compiler.compile_function(graph) if devices.get_device_info().can_compile else graph


def switch_branch(index: Tensor, branches: Sequence[Function]) -> Tensor:
    """Branches in Python. A GPU has a CUDA graph for each `index`."""
    return branches[index]()


def select_branch(condition: Tensor, general: Function, shortcut: Function) -> Tensor:
    """Never takes the shortcut in a CUDA graph or an XLA graph, which cannot branch."""
    is_static = xla.is_active() or cuda_graphs.supports_graphs(condition)
    return general() if is_static or condition else shortcut()


def replicate_array(array: Tensor) -> Tensor:
    return array


def make_unchanged_check(variable: keras.Variable) -> Callable[[], bool]:

    def get_version() -> tuple[int, int]:
        return variable.value.data_ptr(), variable.value._version

    initial_version = get_version()
    return lambda: get_version() == initial_version
