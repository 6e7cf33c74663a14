"""What the portability rules can ask about a project, and what they return."""

import ast
import re
from collections.abc import Iterator

from keras_nanochat.portability.source import operations
from keras_nanochat.portability.source.bindings import Trees
from keras_nanochat.portability.source.interpreter import Interpreter
from keras_nanochat.portability.source.steps import Steps
from keras_nanochat.portability.source.values import Kind, Value

# All arguments of the first group are sizes, and all but the first operand of the second.
SIZED_FACTORY = re.compile(r"zeros|ones|empty|full|eye|arange|linspace|rand|randn|randint|randperm")
SIZED_OPERATION = re.compile(
    r"view|reshape|expand|repeat|narrow|select|split|topk|pad|roll|tri[lu]|interpolate|one_hot"
    r"|new_(zeros|ones|empty|full)"
)
SIZE_KEYWORDS = ("size", "k", "pad", "end", "diagonal", "shifts", "num_classes", "length")
# A rule yields the lab experiment that documents each problem's fix, and a description.
type Problems = Iterator[tuple[str, str]]


class Program(Interpreter):
    """The syntax trees of a project, with the value of each expression and the code of a step."""

    def __init__(self, trees: Trees) -> None:
        super().__init__(trees)
        self.steps = Steps(self)

    def is_tensor(self, node: ast.AST) -> bool:
        """Returns whether the code shows `node` to be a tensor that can be on the device."""
        return self.get_value(node).is_tensor

    def may_be_tensor(self, node: ast.AST) -> bool:
        """Returns whether `node` is a device tensor, or is unknown in a file that uses torch."""
        value = self.get_value(node)
        return value.is_tensor or (value.is_unknown and self.uses_torch(node))

    def get_tensor_method(self, node: ast.AST) -> str:
        """Returns the method's name if `node` is a call on a possible tensor, or else ""."""
        match node:
            case ast.Call(func=ast.Attribute() as callee) if not self.resolve_name(callee):
                if self.may_be_tensor(callee.value) and not self.callees[node]:
                    return callee.attr
        return ""

    def get_operation(self, node: ast.AST) -> tuple[str, list[ast.expr]]:
        """Returns the name and the operands of a torch function or tensor method, or ("", [])."""
        if not isinstance(node, ast.Call):
            return "", []
        if (name := self.get_called_name(node)).startswith("torch."):
            name, receivers = operations.get_operation_name(name), []
        elif isinstance(node.func, ast.Attribute) and (name := self.get_tensor_method(node)):
            receivers = [node.func.value]
        else:
            return "", []
        return name.removesuffix("_"), [*receivers, *node.args, *(x.value for x in node.keywords)]


def list_sizes(program: Program, node: ast.AST) -> list[Value]:
    """Returns the arguments of the torch call `node` that determine the shape of its result."""
    name, operands = program.get_operation(node)
    is_factory = bool(SIZED_FACTORY.fullmatch(name))
    if not (isinstance(node, ast.Call) and (is_factory or SIZED_OPERATION.fullmatch(name))):
        return []
    sizes = operands[0 if is_factory else 1 : len(operands) - len(node.keywords)]
    sizes = sizes[: 1 if name in ("full", "new_full", "pad", "topk") else None]
    sizes += [x.value for x in node.keywords if x.arg in SIZE_KEYWORDS]
    return [leaf for size in sizes for leaf in program.get_value(size).list_leaves()]


def list_indices(node: ast.Subscript) -> tuple[list[ast.expr], list[ast.expr]]:
    """Returns the bounds of the slices in `node`, and its other indices."""
    indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    bounds = [b for x in indices if isinstance(x, ast.Slice) for b in (x.lower, x.upper) if b]
    return bounds, [x for x in indices if not isinstance(x, ast.Slice)]


def indexes_tensor(program: Program, node: ast.Subscript) -> bool:
    """Returns whether `node` indexes a device tensor, rather than a list or a host array."""
    value = program.get_value(node.value)
    is_array = isinstance(node.slice, ast.Tuple) or value.has_kind(Kind.CACHE)
    return value.is_tensor or (is_array and program.may_be_tensor(node.value))
