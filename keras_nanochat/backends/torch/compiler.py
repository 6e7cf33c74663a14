"""`torch.compile` for Keras code, one region at a time, and a record of what torch compiles.

Dynamo interprets Python, and cannot follow Keras's layers. So a function is traced on fake tensors,
as JAX would trace it, and only its operations are compiled. Regions with equal graphs, such as most
transformer layers, share one compiled function, so compile time barely grows with depth.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
import torch
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree

from keras_nanochat.backends.common import CompilationCallback, Function

# Each shape gets a new graph, so torch itself sees only first compilations.
_latest_shapes: dict[str, dict[str, str]] = {}  # the shapes of each function's last trace
_callbacks: list[CompilationCallback] = []


def make_fx(function: Function, label: str = "", **options: Any) -> Function:
    """Wraps torch's `make_fx`, and reports each trace. `label` tells closures of one code apart."""

    def trace_and_record(*args: Any) -> Any:
        code = function.__code__
        name = f"{function.__name__}{label} at {code.co_filename}:{code.co_firstlineno}"
        leaves = pytree.tree_leaves_with_path(args)
        shapes = {f"args{pytree.keystr(path)}": _format_shape(leaf) for path, leaf in leaves}
        graph = proxy_tensor.make_fx(function, **options)(*args)
        for report in _callbacks:
            report(name, _latest_shapes.get(name), shapes)
        _latest_shapes[name] = shapes
        return graph

    return trace_and_record


def _format_shape(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    return f"{str(value.dtype).removeprefix('torch.')}[{','.join(map(str, value.shape))}]"


@contextlib.contextmanager
def track_compilations(
    report: CompilationCallback, make_error: Callable[[str], Exception]
) -> Iterator[None]:
    """Reports each compilation. `torch.compile` raises at a recompilation, with `make_error`."""
    counts = torch._dynamo.utils.counters
    start = counts["stats"]["unique_graphs"]
    _callbacks.append(report)
    try:
        with torch._dynamo.config.patch(error_on_recompile=True):
            yield
    except torch._dynamo.exc.RecompileError as error:
        raise make_error(str(error)) from error
    finally:
        _callbacks.remove(report)
    if counts["stats"]["unique_graphs"] > start:
        report("A function under torch.compile", None, {})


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
