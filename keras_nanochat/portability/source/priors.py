"""Infers values from names, annotations and usage, where data flow leaves them unknown."""

import ast
import re

from keras_nanochat.portability.source import operations, values
from keras_nanochat.portability.source.bindings import Bindings, Definitions, FunctionNode, Scope
from keras_nanochat.portability.source.values import Kind, Value

MASK_NAME = re.compile(
    r"(?!(n|num|use|is|has)_)(\w*_)?masks?(_(?!id|ind|tok|len|pos|size|ratio|prob|type|val)\w+|\d)?"
)
CACHE_NAME = re.compile(r"(?<!use_)cache(?!d)|(?<![a-z])past(?![a-z])", re.IGNORECASE)
POSITION_NAME = re.compile(r"(start|cur|prev)_pos|(past|cache)_\w*(pos|len)\w*")
INPUT_NAME = re.compile(r"(\w*_)?(masks?|labels?|targets?|lengths?|lens|ids|tokens|logits|x|y)")
LENGTHS_NAME = re.compile(r"(\w*_)?(lengths|lens)")
MODEL_CALLEE = re.compile(
    r"(.*\.)?(\w*model(\.(en|de)code\w*)?|\w*net\w?|network|classifier|criterion|loss_f\w+"
    r"|compute_loss)"
)


def apply_name(name: str, value: Value) -> Value:
    """Adds what the identifier `name` of a variable, an attribute or a key implies."""
    if value.has_kind(Kind.MODULE):
        return value
    if POSITION_NAME.fullmatch(name) and not value.is_tensor:
        return value.add_kinds(Kind.VARYING)
    if value.has_kind(Kind.PYTHON) and not value.is_tensor:
        return value
    if LENGTHS_NAME.fullmatch(name) and value.is_tensor:
        return value.add_kinds(Kind.VECTOR)
    if MASK_NAME.fullmatch(name) and not value.has_kind(Kind.INTEGER):
        return value.add_kinds(Kind.MASK)
    return value.add_kinds(Kind.CACHE) if CACHE_NAME.search(name) else value


def evaluate_annotation(annotation: ast.expr | None) -> Value:
    """Returns the value that a type annotation describes."""
    text = re.sub(r"Optional\[|typing\.| \| None|'", "", ast.unparse(annotation or ast.Pass()))
    if match := re.fullmatch(r"((?i:list|tuple|sequence)\[)?(torch\.)?(\w*)Tensor[]., ]*", text):
        tensor = (
            values.TENSOR.add_kinds(Kind.MASK) if match[3] in ("Bool", "Byte") else values.TENSOR
        )
        return values.build_list(tensor) if match[1] else tensor
    if re.fullmatch(r"(int|float|bool|str)]?", text):
        return values.PYTHON
    if re.fullmatch(r"((?i:list|tuple|sequence)\[)+(int|float|str)[]., ]*", text):
        return values.build_container([])
    return Value(Kind.HOST) if re.fullmatch(r"\w+\.ndarray]?", text) else values.UNKNOWN


def find_tensor_names(bindings: Definitions, scope: Scope) -> set[str]:
    """Returns the variables that `scope` uses in a way that only a tensor supports."""
    names, conditions = set(), set()
    attributes = {*operations.TENSOR_METHODS, "size", "dim", "numel"} - {"cuda"}
    if bindings.is_module_code(scope):  # An array in a module is rarely NumPy's.
        attributes |= {*operations.ARRAY_METHODS, "shape"}
    for node in bindings.scope_nodes[scope]:
        match node:
            case ast.Attribute(value=ast.Name(id=name), attr=attribute) if attribute in attributes:
                if attribute == "shape" or getattr(bindings.parents[node], "func", None) is node:
                    names.add(name)
            case ast.Call(args=[ast.Name(id=name), *_]) if _takes_tensor(bindings, node):
                names.add(name)
            case ast.Subscript(value=ast.Name(id=name), slice=ast.Tuple(elts=indices)):
                if ast.Slice in map(type, indices) and not uses_numpy(bindings, scope):
                    names.add(name)
            case ast.If(test=ast.Name(id=name)) | ast.IfExp(test=ast.Name(id=name)):
                conditions.add(name)
    if isinstance(scope, ast.FunctionDef) and scope.name == "forward":
        parameters = [x.arg for x in list_parameters(scope)]
        inputs = {*parameters[1:2], *filter(INPUT_NAME.fullmatch, parameters)}
        names |= inputs - conditions
    return names - {"self"}


def _takes_tensor(bindings: Bindings, call: ast.Call) -> bool:
    name = bindings.get_called_name(call)
    if not name.startswith("torch.") or operations.NON_TENSOR_FUNCTION.fullmatch(name):
        return False
    operation = operations.get_operation_name(name)
    takes_list = re.search(r"cat|stack|meshgrid|einsum|sequence", operation)
    return not (takes_list or operations.FACTORIES.fullmatch(operation))


def uses_numpy(bindings: Bindings, scope: Scope) -> bool:
    """Returns whether `scope` refers to NumPy or pandas, and not to torch."""
    names = (x for x in bindings.scope_nodes[scope] if isinstance(x, ast.Name))
    libraries = {bindings.resolve_name(x).partition(".")[0] for x in names}
    return "torch" not in libraries and not libraries.isdisjoint(("numpy", "pandas"))


def list_parameters(function: FunctionNode) -> list[ast.arg]:
    """Returns the parameters of `function`, except `*args` and `**kwargs`."""
    return [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]
