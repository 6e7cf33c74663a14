"""Rules for operators that fail on XLA, or that fall back to the CPU."""

import ast

from keras_nanochat.portability.operators import (
    FALLBACK_FUNCTIONS,
    FALLBACK_LAYERS,
    PACKING_FUNCTIONS,
    SINGLE_DEVICE_FUNCTIONS,
)
from keras_nanochat.portability.source.analysis import Program
from keras_nanochat.portability.source.arguments import list_indices
from keras_nanochat.portability.source.cuda_guards import is_cuda_guarded
from keras_nanochat.portability.source.problem import Problem
from keras_nanochat.portability.source.values import Kind


def check_cpu_fallback(program: Program, node: ast.AST) -> Problem | None:
    if not (isinstance(node, ast.Call) and program.is_tensor(node)):
        return None
    classes = (x.rpartition(".")[2] for x in program.get_value(node.func).list_library_classes())
    names = [program.get_operation(node)[0], *(FALLBACK_LAYERS.get(x) for x in classes)]
    name = next((x for x in names if x in FALLBACK_FUNCTIONS), None)
    if name and program.steps.is_in_step(node):
        return Problem("cpu_fallback", f"`{name}` or its gradient falls back to the CPU")
    return None


def check_packed_sequence(program: Program, node: ast.AST) -> Problem | None:
    if not isinstance(node, ast.Call):
        return None
    name = program.get_operation(node)[0]
    is_packed = any(program.get_value(x).has_kind(Kind.PACKED) for x in node.args[:1])
    is_consumer = is_packed and not program.list_callees(node) and program.is_tensor(node)
    if (name in PACKING_FUNCTIONS or is_consumer) and program.steps.is_repeated(node):
        return Problem("packed_sequence", "PyTorch/XLA cannot run on a packed sequence")
    return None


def check_host_operand(program: Program, node: ast.AST) -> Problem | None:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        name, operands = "matmul", [node.left, node.right]
    elif isinstance(node, ast.Call) and program.get_value(node.func).list_library_classes():
        classes = program.get_value(node.func).list_library_classes()
        name, operands = " ".join(classes).rpartition(".")[2].lower(), [node, *node.args]
    elif isinstance(node, ast.Subscript) and program.get_value(node.value).has_kind(Kind.CPU):
        # Other rules report masks and scalars.
        indices = list_indices(node)[1]
        indices = [x for x in indices if not program.get_value(x).has_kind(Kind.MASK | Kind.SCALAR)]
        name, operands = "index_select", [node.value, *indices]
    else:
        name, operands = program.get_operation(node)
    if name not in SINGLE_DEVICE_FUNCTIONS:
        return None
    operands = [x for operand in operands for x in getattr(operand, "elts", [operand])]
    values = [leaf for x in operands for leaf in program.get_value(x).list_leaves()]
    on_host = any(x.has_kind(Kind.CPU) and not x.has_kind(Kind.SCALAR) for x in values)
    on_device = any(x.is_tensor and not x.has_kind(Kind.CPU) for x in values)
    if on_host and on_device and program.steps.is_in_step_function(node):
        subject = "indexing" if isinstance(node, ast.Subscript) else f"`{name}`"
        text = f"{subject} fails, because one operand is created on the CPU and another is on XLA"
        return None if is_cuda_guarded(program, node) else Problem("host_operand", text)
    return None


RULES = (check_cpu_fallback, check_packed_sequence, check_host_operand)
