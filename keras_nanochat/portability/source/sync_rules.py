"""Rules for code that converts a device tensor to a Python value, or branches on one."""

import ast
import re

from keras_nanochat.portability.source import analysis, operations
from keras_nanochat.portability.source.analysis import Problems, Program
from keras_nanochat.portability.source.priors import CACHE_NAME
from keras_nanochat.portability.source.steps import TORCHSCRIPT_COMPILERS
from keras_nanochat.portability.source.values import NONE, Kind

# The index and the name of each mask argument, and the keyword that skips its inspection.
CAUSAL_MASK_ARGUMENTS = {
    "TransformerEncoder": [(1, "mask", "is_causal")],
    "TransformerDecoder": [(2, "tgt_mask", "tgt_is_causal")],
    "Transformer": [(2, "src_mask", "src_is_causal"), (3, "tgt_mask", "tgt_is_causal")],
}
VALIDATION_PATTERN = re.compile("set_default_validate_args")


def _describe_python_call(program: Program, node: ast.Call) -> str:
    """Returns a description of `node` if it passes a tensor to a function of Python values."""
    name = getattr(node.func, "id", "") or program.get_called_name(node)
    values = [program.get_value(x) for x in node.args]
    has_tensor = any(x.is_tensor for x in values)
    has_elements = any(leaf.is_tensor for x in values[:1] if x.items for leaf in x.list_leaves())
    if name in ("int", "float", "bool", "range", "str", "round") or name.startswith("math."):
        return f"`{name}()` of a tensor" if has_tensor else ""
    if name in ("max", "min", "sorted", "any", "all") and not node.keywords:
        return f"Python's `{name}()` of tensors" if has_tensor or has_elements else ""
    if name == "print" or getattr(node.func, "attr", "") == "format":
        return "printing a tensor" if has_tensor else ""
    is_constructor = re.fullmatch(r"torch\.(tensor|as_tensor|(cuda\.)?\w*Tensor)", name)
    return f"`{name}` of a list of tensors" if is_constructor and has_elements else ""


def describe_host_read(program: Program, node: ast.AST) -> str:
    """Returns a description of `node` if it converts a device tensor to a Python value."""
    match node:
        case ast.Call(func=ast.Attribute(attr="item" | "tolist" | "cpu" as method), args=[]):
            return f"`.{method}()`" if program.get_tensor_method(node) else ""
        case ast.Call(func=ast.Attribute(attr="numpy", value=array)) if program.is_tensor(array):
            # In a script that runs on CUDA, this call shows its receiver to be on the host.
            return "`.numpy()`" if program.steps.is_in_forward(node) else ""
        case ast.Call():
            name, operands = program.get_operation(node)
            if operations.is_transfer_to_host(name, node) and program.is_tensor(operands[0]):
                return f"`.{name}()` to a CPU tensor"
            if name in ("equal", "allclose") and any(map(program.may_be_tensor, operands[:2])):
                return f"`{name}`"
            values = list(map(program.get_value, operands))
            if name == "clamp" and {x.is_tensor for x in values[1:] if x.kinds} == {True, False}:
                return "" if NONE in values else "`clamp` between a number and a tensor"
            fill_values = {"full": operands[1:2], "new_full": operands[2:3], "fill": operands[1:2]}
            if any(map(program.is_tensor, fill_values.get(name, ()))):
                return "a tensor as a fill value"
            if any(size.is_tensor for size in analysis.list_sizes(program, node)):
                return f"a tensor as a size in `{name}`"
            return _describe_python_call(program, node)
        case ast.Subscript():
            bounds, indices = analysis.list_indices(node)
            container = program.get_value(node.value)
            is_list = container.items is not None and not container.has_kind(Kind.DICTIONARY)
            statement = program.parents[node]
            if isinstance(statement, ast.Assign) and node in statement.targets:
                source = program.get_value(statement.value)
                if container.has_kind(Kind.CPU) and source.is_on_device:
                    return "copying into a CPU tensor"
            for index in filter(program.is_tensor, indices):
                value = program.get_value(index)
                is_scalar = value.has_kind(Kind.SCALAR) and not value.has_kind(Kind.MASK)
                if is_scalar or (is_list and not container.is_tensor):
                    return "a tensor as an integer index"
            # `check_dynamic_slice` reports the slices of tensors.
            is_read = any(map(program.is_tensor, bounds)) and not analysis.indexes_tensor(
                program, node
            )
            return "a tensor as a slice's bound" if is_read else ""
        case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[container]):
            is_key = isinstance(node.left, ast.Constant) and isinstance(node.left.value, str)
            is_search = program.is_tensor(container) and not program.get_value(container).items
            return "`in` on a tensor" if is_search and not is_key else ""
        case ast.BinOp(op=ast.Mult(), left=ast.List()) if program.is_tensor(node.right):
            return "a tensor as a list's length"
        case ast.FormattedValue() if program.is_tensor(node.value):
            return "formatting a tensor"
    return ""


def check_host_read(program: Program, node: ast.expr) -> Problems:
    if not (cause := describe_host_read(program, node)):
        return
    text = ast.unparse(node) if cause == "`.item()`" else ""
    # A training loop whose loss is computed in another function.
    reads_loss = "loss" in text and _iterates_over_steps(loop := program.find_loop(node))
    if program.steps.is_in_step(node) or (reads_loss and not program.steps.is_rare(node, loop)):
        yield "item_in_loop", f"{cause} forces a device sync every step"
    elif CACHE_NAME.search(text):
        yield "item_in_loop", "`.item()` on a cache forces a device sync every token"


def _iterates_over_steps(loop: ast.For | ast.While | None) -> bool:
    """Returns whether `loop` iterates over steps or batches, rather than epochs or results."""
    if not isinstance(loop, ast.For):
        return loop is not None
    header = f"{ast.unparse(loop.target)} {ast.unparse(loop.iter)}"
    return bool(re.search(r"loader|batch|step|range\(", header)) and "epoch" not in header


def _is_condition(program: Program, node: ast.AST) -> bool:
    """Returns whether Python takes the truth value of `node`."""
    match parent := program.parents.get(node):
        case ast.If() | ast.IfExp() | ast.While() | ast.Assert():
            return node is parent.test
        case ast.BoolOp():
            return node is not parent.values[-1] or _is_condition(program, parent)
        case ast.comprehension():
            return node in parent.ifs
    return isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not)


def check_data_branch(program: Program, node: ast.expr) -> Problems:
    value = program.get_value(node)
    if not value.is_tensor or isinstance(node, ast.BoolOp) or not _is_condition(program, node):
        return
    # Any other tensor has no truth value, so the variable holds something else here.
    is_single = value.has_kind(Kind.MASK | Kind.SCALAR) or isinstance(node, ast.Subscript)
    if not (is_single and value.items is None and program.steps.is_repeated(node)):
        return
    if program.steps.compilers[program.get_scope(node)] & set(TORCHSCRIPT_COMPILERS):
        yield "script_control_flow", "TorchScript reads this condition on the host"
    else:
        yield "data_branch", "a branch on a tensor forces a device sync, and fails on JAX"


def check_distribution(program: Program, node: ast.Call) -> Problems:
    match node.func:
        case ast.Attribute(attr="log_prob" | "cdf", value=receiver):
            classes = program.get_value(receiver).list_library_classes()
        case _:  # a constructor, which validates only its tensors on the device
            has_tensor = any(map(program.may_be_tensor, program.get_operation(node)[1]))
            classes = program.get_value(node).list_library_classes() if has_tensor else []
    is_distribution = any(x.startswith("torch.distributions.") for x in classes)
    if not (is_distribution and program.steps.is_in_step(node)):
        return
    if not program.file_mentions(program.get_path(node), VALIDATION_PATTERN):
        text = "a distribution branches on its arguments, which syncs, unless `validate_args=False`"
        yield "data_branch", text


def check_causal_mask(program: Program, node: ast.Call) -> Problems:
    for name in program.get_value(node.func).list_library_classes():
        for index, keyword, hint in CAUSAL_MASK_ARGUMENTS.get(name.rpartition(".")[2], ()):
            keywords = {x.arg: x.value for x in node.keywords}
            mask = keywords.get(keyword, node.args[index] if index < len(node.args) else None)
            is_inspected = mask and program.may_be_tensor(mask) and hint not in keywords
            if is_inspected and program.steps.is_in_step(node):
                text = f"without `{hint}`, the layer syncs to test whether `{keyword}` is causal"
                yield "data_branch", text


def _controls_computation(program: Program, header: ast.AST) -> bool:
    """Returns whether the condition or iterable `header` decides if a tensor operation runs."""
    region = program.parents[header]
    if isinstance(region, ast.comprehension):
        region = program.parents[region]
    if any(isinstance(x, ast.Return | ast.Break | ast.Continue) for x in ast.walk(region)):
        region = program.find_loop(header) or program.find_function(header) or region
    nodes = set(ast.walk(region)) - set(ast.walk(header))
    computations = (x for x in nodes if isinstance(x, ast.Call | ast.BinOp | ast.Subscript))
    return any(program.is_tensor(x) and not program.steps.is_rare(x) for x in computations)


def check_python_branch(program: Program, node: ast.expr) -> Problems:
    parent = program.parents.get(node)
    if isinstance(parent, ast.For | ast.comprehension) and node is parent.iter:
        is_range = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "range"
        operands, subject = getattr(node, "args", []) if is_range else [], "iteration count"
    elif isinstance(parent, ast.If | ast.IfExp | ast.While) and node is parent.test:
        operands, subject = [node], "branch"
    else:
        return
    values = [x for x in map(program.get_value, operands) if not x.is_tensor and x.items is None]
    is_random = any(x.has_kind(Kind.RANDOM) for x in values)
    # A read within the condition has its own finding.
    is_read = any(x.has_kind(Kind.READ) for x in values)
    is_read = is_read and not any(describe_host_read(program, x) for x in ast.walk(node))
    if not ((is_random or is_read) and program.steps.is_in_step_function(node)):
        return
    if _controls_computation(program, node):
        cause = f"a {'random' if is_random else 'data-dependent'} {subject}"
        yield "python_branch", f"{cause} changes the graph, and each graph recompiles"
