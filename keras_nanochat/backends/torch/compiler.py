"""`torch.compile` for code written in Keras, one region at a time.

Dynamo interprets Python, and cannot follow Keras's layers. So a function is traced on fake tensors,
as JAX would trace it, and only its operations are compiled. Regions with equal graphs, such as most
transformer layers, share one compiled function, so compile time barely grows with depth.
"""

from collections.abc import Hashable
from typing import Any

import keras
import torch

from keras_nanochat.backends.common import Function
from keras_nanochat.backends.torch.compile_tracker import make_fx


class RegionCompiler:
    """Compiles pure functions of tensors, with their backward passes, for each set of shapes."""

    def __init__(self) -> None:
        self._functions_by_key: dict[Hashable, Function] = {}
        self._functions_by_graph: dict[Hashable, Function] = {}

    def __call__(self, key: Hashable, function: Function, *args: Any) -> Any:
        """Returns `function(*args)`. For one `key`, it must depend on nothing but `args`."""
        tensors = [x for x in keras.tree.flatten(args) if x is not None]
        needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        signature = tuple((x.shape, x.dtype, needs_gradient and x.requires_grad) for x in tensors)
        if (key, signature) not in self._functions_by_key:
            with torch.no_grad():
                graph = trace_graph(function, args, label=f"[{key}]")
            identity = compute_graph_identity(graph), signature
            if identity not in self._functions_by_graph:
                # A forward graph has lost custom gradients, so autograd traces `function` itself.
                target = _hide_from_dynamo(function) if needs_gradient else graph
                self._functions_by_graph[identity] = compile_function(target)
            self._functions_by_key[key, signature] = self._functions_by_graph[identity]
        with torch.set_grad_enabled(needs_gradient):
            return self._functions_by_key[key, signature](*args)


def trace_graph(function: Function, args: tuple, label: str = "") -> torch.fx.GraphModule:
    """Returns the graph of `function` for arguments of these shapes."""
    return make_fx(function, label, tracing_mode="fake", _allow_non_fake_inputs=True)(*args)


def compute_graph_identity(graph: torch.fx.GraphModule) -> Hashable:
    """Returns a value that is equal for graphs with equal operations and constants."""
    constants = (getattr(graph, node.target) for node in graph.graph.find_nodes(op="get_attr"))
    return graph.code, *((x.dtype, x.shape, x.double().cpu().numpy().tobytes()) for x in constants)


def _hide_from_dynamo(function: Function) -> Function:
    """Returns a function that Dynamo records as one call, which AOTAutograd then traces."""
    opaque_function = torch.compiler.allow_in_graph(lambda *args: function(*args))

    def call_region(*args: Any) -> Any:
        return opaque_function(*args)

    # Dynamo caches by code object, and would count each further region as a recompilation.
    call_region.__code__ = call_region.__code__.replace()
    return call_region


def compile_function(function: Function) -> Function:
    """Returns `torch.compile(function)` for static shapes, with a clear error if that fails."""
    compiled = torch.compile(function, dynamic=False)

    def call_compiled(*args: Any) -> Any:
        try:
            return compiled(*args)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise OSError(
                f"torch.compile failed: {str(error).splitlines()[0]}\nIt needs a C++ compiler. "
                "Install one, or set TORCH_COMPILE_DISABLE=1 to run more slowly without."
            ) from error

    return call_compiled
