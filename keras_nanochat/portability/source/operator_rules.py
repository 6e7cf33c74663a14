"""Rules for operators that recompile for new shapes, fall back to the CPU, or fail on XLA."""

import ast

from keras_nanochat.portability import operators
from keras_nanochat.portability.source import analysis, operations
from keras_nanochat.portability.source.analysis import Problems, Program
from keras_nanochat.portability.source.priors import CACHE_NAME
from keras_nanochat.portability.source.values import Kind

CONCATENATIONS = ("cat", "concat", "concatenate")


def _is_device_mask(program: Program, array: ast.expr, index: ast.expr) -> bool:
    mask, value = program.get_value(index), program.get_value(array)
    if not mask.has_kind(Kind.MASK) or (value.items is not None and not value.is_tensor):
        return False
    if mask.is_tensor:
        return not value.is_on_host or value.has_kind(Kind.CPU)
    if mask.has_kind(Kind.HOST):  # It selects a varying number of elements without a read.
        return value.is_tensor and mask.has_kind(Kind.READ | Kind.RANDOM)
    return mask.is_unknown and program.may_be_tensor(array)


def check_dynamic_shape(program: Program, node: ast.Subscript | ast.Call) -> Problems:
    if isinstance(node, ast.Subscript):
        indices = analysis.list_indices(node)[1]
        is_dynamic = any(_is_device_mask(program, node.value, x) for x in indices)
        cause = "a boolean mask"
    else:
        name, operands = program.get_operation(node)
        is_dynamic = operations.has_dynamic_shape(name, list(map(program.get_value, operands)))
        is_dynamic = is_dynamic and any(map(program.may_be_tensor, operands[:1]))
        cause = f"`{name}`"
    if is_dynamic and program.steps.is_repeated(node):
        yield "boolean_mask", f"{cause} has a data-dependent shape, which recompiles"


def check_dynamic_size(program: Program, node: ast.Call) -> Problems:
    if not (program.is_tensor(node) and program.steps.is_in_step(node)):
        return
    sizes = [x for x in analysis.list_sizes(program, node) if x.has_kind(Kind.VARYING)]
    name = program.get_operation(node)[0]
    # A size that follows from another tensor's shape has its finding where that shape arises.
    is_cause = any(x.has_kind(Kind.READ | Kind.RANDOM) for x in sizes)
    if is_cause or (sizes and name in ("arange", "narrow", "pad", "triu", "tril", "roll")):
        yield "dynamic_slice", "a size varies, and each value recompiles"
    elif _is_varying_transfer(program, node):
        text = "the shape of the transferred tensor varies, and each shape recompiles"
        yield "dynamic_slice", text


def _is_varying_transfer(program: Program, node: ast.Call) -> bool:
    match node.func:
        case ast.Attribute(attr=name) if operations.is_transfer_to_device(name, node):
            source = program.get_value(node.func.value)
        case _ if program.get_operation(node)[0] in ("tensor", "as_tensor") and node.args:
            source = program.get_value(node.args[0])
        case _:
            return False
    return source.is_on_host and source.has_kind(Kind.DYNAMIC)


def check_dynamic_slice(program: Program, node: ast.Subscript) -> Problems:
    if not analysis.indexes_tensor(program, node):
        return
    bounds, indices = (list(map(program.get_value, x)) for x in analysis.list_indices(node))
    if any(x.is_tensor or x.has_kind(Kind.VARYING) for x in bounds):
        subject = "the slice's bound"
    elif any(x.has_kind(Kind.VARYING) and not (x.has_kind(Kind.HOST) or x.items) for x in indices):
        subject = "the index"
    else:
        return
    if program.steps.is_in_step(node) or CACHE_NAME.search(ast.unparse(node.value)):
        yield "dynamic_slice", f"{subject} varies, and each value recompiles"


def check_growing_tensor(program: Program, node: ast.Call) -> Problems:
    name, operands = program.get_operation(node)
    if name not in CONCATENATIONS or not (parts := operands and getattr(operands[0], "elts", [])):
        return
    first, loop = parts[0], program.find_loop(node)
    operand = ast.unparse(first)
    grows = operand in map(ast.unparse, getattr(program.parents[node], "targets", ()))
    if program.steps.is_in_forward(node) or not loop:  # Each call reinitializes local variables.
        grows &= operand.startswith("self.")
    else:  # A variable that the loop assigns twice is also reinitialized.
        grows &= loop in program.steps.loops
        stores = (n for n in ast.walk(loop) if isinstance(getattr(n, "ctx", None), ast.Store))
        grows &= list(map(ast.unparse, stores)).count(operand) == 1
    in_method = getattr(program.find_function(node), "name", "__init__") != "__init__"
    is_cache = program.get_value(first).has_kind(Kind.CACHE) and (in_method or loop)
    if program.is_tensor(node) and (is_cache or (grows and program.steps.is_in_step(node))):
        yield "growing_cache", f"`{operand}` grows every step, and each size recompiles"


def check_cpu_fallback(program: Program, node: ast.Call) -> Problems:
    classes = (x.rpartition(".")[2] for x in program.get_value(node.func).list_library_classes())
    names = [program.get_operation(node)[0], *(operators.FALLBACK_LAYERS.get(x) for x in classes)]
    name = next((x for x in names if x in operators.FALLBACK_FUNCTIONS), None)
    if name and program.is_tensor(node) and program.steps.is_in_step(node):
        yield "cpu_fallback", f"`{name}` or its gradient falls back to the CPU"


def check_packed_sequence(program: Program, node: ast.Call) -> Problems:
    name = program.get_operation(node)[0]
    is_packed = any(program.get_value(x).has_kind(Kind.PACKED) for x in node.args[:1])
    is_consumer = is_packed and not program.callees[node] and program.is_tensor(node)
    if (name in operators.PACKING_FUNCTIONS or is_consumer) and program.steps.is_repeated(node):
        yield "packed_sequence", "PyTorch/XLA cannot run on a packed sequence"


def check_host_operand(program: Program, node: ast.expr) -> Problems:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        name, operands = "matmul", [node.left, node.right]
    elif isinstance(node, ast.Call) and program.get_value(node.func).list_library_classes():
        classes = program.get_value(node.func).list_library_classes()
        name, operands = " ".join(classes).rpartition(".")[2].lower(), [node, *node.args]
    elif isinstance(node, ast.Subscript) and program.get_value(node.value).has_kind(Kind.CPU):
        # Other rules report masks and scalars.
        indices = analysis.list_indices(node)[1]
        indices = [x for x in indices if not program.get_value(x).has_kind(Kind.MASK | Kind.SCALAR)]
        name, operands = "index_select", [node.value, *indices]
    else:
        name, operands = program.get_operation(node)
    if name not in operators.SINGLE_DEVICE_FUNCTIONS:
        return
    operands = [x for operand in operands for x in getattr(operand, "elts", [operand])]
    values = [leaf for x in operands for leaf in program.get_value(x).list_leaves()]
    on_host = any(x.has_kind(Kind.CPU) and not x.has_kind(Kind.SCALAR) for x in values)
    on_device = any(x.is_on_device for x in values)
    if on_host and on_device and program.steps.is_in_step_function(node):
        subject = "indexing" if isinstance(node, ast.Subscript) else f"`{name}`"
        text = f"{subject} fails, because one operand is created on the CPU and another is on XLA"
        yield "host_operand", text
