"""Traces a PyTorch module to a graph of ATen operators, and evaluates the graph on JAX.

The trace runs on fake tensors, which have shapes and no values. So views, in-place updates, type
promotion and autocast keep torch's semantics, and torchax only translates single operators.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchax
from torch import fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._subclasses import fake_tensor
from torch.fx.experimental import proxy_tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules import transformer
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torchax.interop import call_torch
from torchax.ops import mappings

from keras_nanochat.portability.conversion import attention
from keras_nanochat.portability.experiments.registry import find_experiment
from keras_nanochat.portability.tracing.passes import call_module
from keras_nanochat.portability.tracing.tracer import Location, Locator, list_tensors

aten = torch.ops.aten
# torch's own formulas keep statistics in float32, and update batch normalization's buffers.
NORMALIZATIONS = [aten.native_batch_norm, aten.native_layer_norm, aten.native_group_norm]
DECOMPOSITIONS = {**core_aten_decompositions(), **get_decompositions(NORMALIZATIONS)}
DECOMPOSITIONS.pop(aten.detach.default, None)  # Its decomposition would pass gradients through.

type Tensors = dict[str, torch.Tensor]
# These have no meaning on JAX. With a `device`, torchax would copy the result to torch.
IGNORED_KEYWORDS = ("device", "layout", "pin_memory", "memory_format", "non_blocking")
FLOAT32_OPERATORS = (aten._softmax.default, aten._log_softmax.default)  # as inside torch's kernels


class Results(NamedTuple):
    """What one call of a module computes, as torch tensors or as JAX arrays."""

    outputs: Any
    buffers: dict[str, Any]  # the values after the call
    activations: dict[str, Any]  # each submodule's outputs in execution order, if recorded


class Graph(NamedTuple):
    """A trace. It takes the tensors of `get_tensors`, and then the leaves of the inputs."""

    module: fx.GraphModule
    structure: pytree.TreeSpec  # of the `Results`
    attention_calls: list[dict[str, Any]]
    ignore_index: int  # the target that the module's cross-entropy skips


def get_tensors(module: torch.nn.Module) -> Tensors:
    """Returns the parameters and buffers by name. A tied tensor has only its first name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def create_locator(module: torch.nn.Module) -> Locator:
    """Returns a locator for the lines of the code that defines `module`."""
    locator = Locator(Location(type(module).__name__, 1))
    locator.add_model(module)
    return locator


@contextlib.contextmanager
def borrow_module(module: torch.nn.Module, training: bool, dtype: str) -> Iterator[None]:
    """Sets autocast and the mode of `module`, and afterwards restores all its attributes."""
    # Early nanochat has bfloat16 embeddings and float32 matrices, which need autocast.
    is_mixed = {torch.bfloat16, torch.float32} <= {x.dtype for x in module.parameters()}
    with contextlib.ExitStack() as stack:
        for submodule in module.modules():
            tables = {key: dict(vars(submodule)[key]) for key in ("_parameters", "_buffers")}
            stack.enter_context(mock.patch.dict(vars(submodule), tables))
        if module.training != training:  # Otherwise, a submodule in evaluation mode stays so.
            module.train(training)
        # FlashAttention's own function needs CUDA. A module may have imported it by name.
        namespaces = [getattr(x.forward, "__globals__", {}) for x in module.modules()]
        namespaces += [vars(x) for k, x in list(sys.modules.items()) if x and "flash_attn" in k]
        for names in namespaces:
            if "flash_attn" in getattr(function := names.get("flash_attn_func"), "__module__", ""):
                stack.callback(names.update, flash_attn_func=function)
                names.update(flash_attn_func=attention.flash_attn_func)
        stack.enter_context(torch.autocast("cpu", enabled=is_mixed or dtype == "bfloat16"))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def run_module(module: torch.nn.Module, tensors: Tensors, inputs: Any, record: bool) -> Results:
    """Calls a borrowed `module` with `tensors` as its own. `tensors` and `inputs` do not change."""
    buffer_names = [name for name, _ in module.named_buffers() if name in tensors]
    tensors = tensors | {name: tensors[name].clone() for name in buffer_names}
    replacements = {id(x): tensors.get(name, x) for name, x in get_tensors(module).items()}
    activations: Tensors = {}

    def record_output(name: str, submodule: object, args: object, result: object) -> None:
        for tensor in filter(torch.is_floating_point, list_tensors(result)):
            activations[f"{name}:{len(activations)}"] = tensor.clone()

    with contextlib.ExitStack() as stack:
        for name, submodule in module.named_modules():
            for table in (submodule._parameters, submodule._buffers):
                table.update({k: replacements.get(id(x), x) for k, x in table.items()})
            if record:
                hook = functools.partial(record_output, name)
                stack.enter_context(submodule.register_forward_hook(hook))
        outputs = call_module(module, pytree.tree_map_only(torch.Tensor, torch.clone, inputs))
    buffers = {name: module.get_buffer(name) for name in buffer_names}
    return Results(_keep_tensors(outputs), buffers, activations)


def _keep_tensors(value: Any) -> Any:
    """Returns the tensors in dictionaries and tuples. Other objects, such as caches, are None."""
    if isinstance(value, list | tuple):
        return tuple(map(_keep_tensors, value))
    if isinstance(value, Mapping) or hasattr(value, "__dataclass_fields__"):
        items = value.items() if isinstance(value, Mapping) else vars(value).items()
        return {key: _keep_tensors(item) for key, item in items if list_tensors(item)}
    return value if isinstance(value, torch.Tensor) else None


class _TracingMode(TorchFunctionMode):
    """Adds to the graph what ATen operators do not show: `no_grad`, attention and source lines."""

    def __init__(self, locator: Locator) -> None:
        super().__init__()
        self.locator, self.ignore_index = locator, -100

    def __torch_function__(
        self, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.multi_head_attention_forward:  # Its call of SDPA must be seen.
            with self, mock.patch.object(functional, "has_torch_function", lambda tensors: False):
                return function(*args, **kwargs)
        # An `autograd.Function` also disables forward-mode AD. JAX differentiates its `forward`.
        if not torch.is_grad_enabled() and torch.autograd.forward_ad._is_fwd_grad_enabled():
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.detach, (args, kwargs))
        self.ignore_index = kwargs.get("ignore_index", self.ignore_index)
        result = function(*args, **kwargs)
        if function is functional.scaled_dot_product_attention:
            result = attention.mark_call(result, *args, **kwargs)
        proxy_mode = proxy_tensor.get_proxy_mode()  # None inside an operator
        for node in reversed(proxy_mode.tracer.graph.nodes if proxy_mode else ()):
            if node.stack_trace or node.op == "placeholder":
                break
            node.stack_trace = str(self.locator.locate_caller())
        return result


def trace_module(
    module: torch.nn.Module,
    inputs: Any,
    training: bool,
    replace_attention: bool,
    dtype: str = "float32",
    record: bool = False,
) -> Graph:
    """Returns the graph of `module` for the shapes of `inputs`, under autocast to `dtype`."""
    locator, tensors = create_locator(module), get_tensors(module)
    mode, structure = _TracingMode(locator), pytree.tree_structure(None)

    def run_flat(*values: torch.Tensor) -> list:
        nonlocal structure
        remaining = iter(values)
        fakes = pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), (tensors, inputs))
        with mode:
            results = run_module(module, fakes[0], fakes[1], record)
        flat_results, structure = pytree.tree_flatten(results)
        return flat_results

    with (
        borrow_module(module, training, dtype),
        # `nn.TransformerEncoder` would read its mask's values, only to pass a hint to SDPA.
        mock.patch.object(transformer, "_detect_is_causal_mask", lambda _, hint, size: bool(hint)),
        mock.patch.object(torch._dynamo.config, "error_on_nested_fx_trace", False),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        fake_tensor.FakeTensorMode(allow_non_fake_inputs=True),
    ):
        values = [torch.empty(x.shape, dtype=x.dtype) for x in list_tensors((tensors, inputs))]
        try:
            graph = proxy_tensor.make_fx(run_flat, DECOMPOSITIONS)(*values)
        except Exception as error:
            raise ValueError(f"{locator.locate_error(error)}: {_describe_error(error)}") from error
        updates = list(filter(_is_in_place, graph.graph.nodes))
        if updates and not any(map(_updates_attribute, updates)):
            run_graph = torch.func.functionalize(fx.Interpreter(graph).run)
            with fx.traceback.preserve_node_meta(), torch.autocast("cpu", enabled=False):
                graph = proxy_tensor.make_fx(run_graph, DECOMPOSITIONS)(*values)
    if node := next(filter(_updates_attribute, graph.graph.nodes), None):
        raise ValueError(
            f"{node.stack_trace or locator.default}: the module changes a parameter or a tensor "
            "attribute in place. Register that tensor with `register_buffer`."
        )
    attention_calls = attention.replace_calls(graph, replace_attention)
    graph.graph.eliminate_dead_code()
    return Graph(graph, structure, attention_calls, mode.ignore_index)


def _is_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _updates_attribute(node: fx.Node) -> bool:
    """Buffers and inputs are cloned, so any other argument or constant is one of the module's."""
    return _is_in_place(node) and node.all_input_nodes[0].op in ("placeholder", "get_attr")


def _describe_error(error: Exception) -> str:
    if isinstance(error, fake_tensor.DynamicOutputShapeException):
        problem, experiment = "a shape that depends on a tensor's values", "boolean_mask"
    elif isinstance(error, fake_tensor.DataDependentOutputException):
        problem, experiment = "a branch on a tensor, or a read of its value,", "data_branch"
    else:
        return f"tracing the module failed with {type(error).__name__}: {error}"
    fix = find_experiment(experiment).notes["portable"]
    return f"{problem} cannot be traced. Fix: {fix} See: keras-nanochat lab {experiment}"


def convert_to_array(tensor: torch.Tensor) -> np.ndarray:
    """Returns a copy of `tensor`, with 32 bits for every float and for int64."""
    array = (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def run_graph(
    graph: Graph,
    arguments: Sequence[jax.Array],
    key: jax.Array | None,
    dtype: str = "float32",
    activations: Mapping[str, jax.Array] = {},
) -> Results:
    """Evaluates `graph`. Without a random `key`, torch's generator draws the random numbers.

    `activations` replace the values of the recorded ones, through which gradients still pass.
    """
    values: dict[fx.Node, Any] = {}
    remaining_arguments, (*nodes, output) = iter(arguments), graph.module.graph.nodes
    clones = graph.structure.unflatten(output.args[0]).activations
    overrides = {clones[name].args[0]: x for name, x in activations.items() if name in clones}
    # By default, TPUs and GPUs round the operands of a float32 matmul to fewer bits.
    with (
        jax.default_matmul_precision("highest" if dtype == "float32" else None),
        torchax.default_env().override_property(prng=key),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Explicitly requested dtype")  # JAX has 32-bit indices.
        for node in nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                result = next(remaining_arguments)
            elif node.op == "get_attr":
                result = convert_to_array(getattr(graph.module, node.target))
            elif key is None and attention.is_random(node):
                result = _draw_with_torch(node)
            else:
                result = _call_operator(node, args, kwargs)
            if node in overrides:
                zeros = jnp.where(jnp.isfinite(result), result - jax.lax.stop_gradient(result), 0)
                result = overrides[node] + zeros
            values[node] = _cast_like(result, node.meta.get("val"))
    return graph.structure.unflatten(fx.map_arg(output.args[0], values.__getitem__))


def _call_operator(node: fx.Node, args: tuple, kwargs: dict) -> Any:
    if node.target is aten.detach.default:  # torchax's passes gradients through.
        return jax.lax.stop_gradient(*args)
    if str(node.target) == "aten._grouped_mm.default" and [x.ndim for x in args] == [2, 3, 1]:
        return jax.lax.ragged_dot(*args[:2], jnp.diff(args[2], prepend=0))  # a mixture of experts
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.target(*args)
    # The gradient of a broadcast is a sum, whose partial sums XLA would round to 16 bits.
    shapes = {x.shape for x in args if isinstance(x, jax.Array)}
    is_broadcast = torch.Tag.pointwise in node.target.tags and len(shapes) > 1
    if is_broadcast or node.target in FLOAT32_OPERATORS:
        args = tuple(x.astype("float32") if _is_half(x) else x for x in args)
    kwargs = {name: value for name, value in kwargs.items() if name not in IGNORED_KEYWORDS}
    try:
        return call_torch(node.target, *args, **kwargs)
    except Exception as error:
        raise ValueError(
            f"{node.stack_trace}: torchax cannot run `{node.target}` ({type(error).__name__}: "
            f"{error}). Fix: Express it with other operators, or compute it in the data loader."
        ) from error


def _is_half(value: object) -> bool:
    return isinstance(value, jax.Array) and value.dtype.name.endswith("float16")


def _draw_with_torch(node: fx.Node) -> np.ndarray:
    """Returns the numbers that eager torch draws for `node` from the same generator state."""

    def allocate_operand(operand: fx.Node) -> torch.Tensor:
        fake = operand.meta["val"]
        return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype)

    args, kwargs = fx.map_arg((node.args, node.kwargs), allocate_operand)
    # Dropout fills a mask in its input's memory order, which only the in-place operator keeps.
    operator = aten.bernoulli_.float if node.target is aten.bernoulli.p else node.target
    return convert_to_array(operator(*args, **kwargs))


def _cast_like(result: Any, fake: Any) -> Any:
    """Gives `result` the dtypes that torch computed, because JAX promotes types differently."""
    if isinstance(fake, list | tuple):
        return [_cast_like(*pair) for pair in zip(result, fake, strict=False)]
    if not isinstance(fake, torch.Tensor):
        return result
    return jnp.asarray(result, jax.dtypes.canonicalize_dtype(mappings.t2j_dtype(fake.dtype)))
