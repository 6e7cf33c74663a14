"""The abstract results of operators, and of calls to torch, NumPy and Python's built-ins."""

import ast
import re
from collections.abc import Sequence
from typing import NamedTuple

from keras_nanochat.portability.operators import DYNAMIC_SHAPE_FUNCTIONS
from keras_nanochat.portability.source.values import (
    NO_KIND,
    PLACEMENT,
    PYTHON,
    TENSOR,
    UNKNOWN,
    VARIATION,
    Instance,
    Kind,
    Value,
    build_container,
    build_list,
    join_values,
    merge_kinds,
)


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


RANK = Kind.SCALAR | Kind.VECTOR | Kind.MATRIX
HOST_LIBRARIES = ("numpy", "pandas", "scipy", "sklearn", "cv2", "PIL")
RANDOM_NUMBERS = _split_words("random rand randn randint randrange uniform choice beta gauss")
FACTORIES = re.compile(
    r"rand|randn|randint|randperm|tensor|as_tensor|from_numpy|arange|linspace|zeros|ones|empty|full"
    r"|eye|\w+_window|tri[lu]_indices|\w*Tensor"
)
NON_TENSOR_FUNCTION = re.compile(
    r"torch\.((is|get|set|are|has|can)_\w+|[fi]info|numel|device|Size|Generator|load|equal|allclose"
    r"|\w+_(grad|mode)|(?!nn\.functional|nn\.utils\.rnn|linalg|fft|special)\w+\..+)"
)
WRAPPERS = re.compile(
    r"torch\.(.*\.)?(Variable|\w*DataParallel|compile|script|\w+_norm)|copy\.\w+|tqdm\..*"
    r"|functools\.partial"
)
# NumPy arrays have the first group of methods too. Only tensors have the second.
ARRAY_METHODS = _split_words(
    """any all sum max min mean std argmax argmin argsort reshape flatten squeeze transpose cumsum
    nonzero"""
)
TENSOR_METHODS = _split_words(
    """norm abs topk view view_as unsqueeze permute contiguous detach float long int bool byte half
    eq ne gt ge lt le softmax log_softmax sigmoid clamp masked_fill masked_fill_ masked_select clone
    type_as isnan isinf isfinite expand expand_as gather scatter scatter_ index_select pow exp t new
    new_zeros new_ones new_full new_empty new_tensor unbind chunk repeat_interleave cuda"""
)
METADATA_METHOD = re.compile(
    r"size|dim|ndimension|numel|nelement|stride|get_device|data_ptr|is_\w+|\w+_(size|offset)"
)
METADATA = _split_words("shape ndim dtype device requires_grad is_cuda")
TENSOR_ATTRIBUTES = _split_words("data T mT values indices grad real imag logits loss")
REDUCTIONS = _split_words("any all sum max min mean norm std prod argmax argmin count_nonzero")
MASK_OPERATION = re.compile(
    r"bool|byte|(Bool|Byte)Tensor|eq|ne|gt|ge|lt|le|is(nan|inf|finite|in|close)|logical_\w+|any|all"
)
INTEGER_OPERATIONS = _split_words(
    "long int nonzero argwhere argmax argmin argsort arange randperm randint multinomial LongTensor"
)
# These return the dtype of their first operand.
LAYOUT_OPERATIONS = _split_words(
    """view view_as reshape flatten squeeze unsqueeze expand expand_as repeat permute transpose t
    contiguous clone detach to cpu cuda cat concat stack gather scatter index_select roll flip triu
    tril pad split chunk unbind zeros_like ones_like new_zeros new_ones masked_fill fill zero
    repeat_interleave tensor as_tensor from_numpy numpy"""
)
VECTOR_OPERATIONS = _split_words("arange randperm linspace unique masked_select bincount")
RANK_PRESERVING_OPERATIONS = _split_words("sort argsort topk cumsum flip contiguous")
CASTS = _split_words("long int float to type clone detach abs clamp ceil floor round")
DTYPE_ARGUMENT = re.compile(r"|torch\.(?!device)\w+|.*\.dtype|bool|float|int")
SEQUENCE_BUILTINS = ("list", "tuple", "sorted", "reversed", "iter", "set")


class Arguments(NamedTuple):
    """A call, and the values of its arguments."""

    call: ast.Call
    positional: Sequence[Value]
    keywords: dict[str | None, Value]

    def get_first(self) -> Value:
        return self.positional[0] if self.positional else UNKNOWN

    def list_leaves(self) -> list[Value]:
        return [x for v in (*self.positional, *self.keywords.values()) for x in v.list_leaves()]


def get_operation_name(qualified_name: str) -> str:
    """Returns the `__name__` of a torch function, such as "linalg_qr" for "torch.linalg.qr"."""
    name = re.sub(r"^torch\.(nn\.functional\.|nn\.utils\.rnn\.)?", "", qualified_name)
    return name.replace(".", "_")


def has_dynamic_shape(operation: str, operands: Sequence[Value]) -> bool:
    """Returns whether the shape of the result depends on the values of `operands`."""
    if operation == "repeat_interleave":
        return any(x.is_tensor for x in operands[1:2])
    if operation in ("where", "one_hot"):
        return len(operands) == 1
    return operation in DYNAMIC_SHAPE_FUNCTIONS


def apply_operator(operands: Sequence[Value]) -> Value:
    """Returns the result of elementwise arithmetic on `operands`."""
    kinds = merge_kinds(operands)
    if not kinds & PLACEMENT:
        is_python = all(x.has_kind(Kind.PYTHON) for x in operands) or kinds & VARIATION
        return Value(kinds & (VARIATION | Kind.PYTHON) if is_python else NO_KIND)
    arrays = [x for x in operands if x.has_kind(PLACEMENT)]
    if any(x.is_on_device for x in arrays):
        kinds &= ~(Kind.HOST | Kind.CPU | VARIATION)
    if not all(x.has_kind(Kind.SCALAR) for x in arrays):
        kinds &= ~Kind.SCALAR
    if not all(x.has_kind(Kind.SCALAR | Kind.VECTOR) for x in arrays):
        kinds &= ~Kind.VECTOR
    return Value(kinds & (PLACEMENT | VARIATION | Kind.SCALAR | Kind.VECTOR | Kind.DYNAMIC))


def apply_binary_operator(operator: ast.operator, left: Value, right: Value) -> Value:
    """Returns the result of `left operator right`."""
    if sequences := [x for x in (left, right) if x.items is not None and not x.is_tensor]:
        return build_list(join_values(x.get_item() for x in sequences if x.items))
    result, is_mask = apply_operator([left, right]), [x.has_kind(Kind.MASK) for x in (left, right)]
    is_logical = isinstance(operator, ast.BitAnd | ast.BitOr | ast.BitXor)
    # Older code combines masks with `*` and `+`, and inverts them with `1 - mask`.
    is_inverted = isinstance(operator, ast.Sub) and left == PYTHON and is_mask[1]
    if any(is_mask) if is_logical else all(is_mask) or is_inverted:
        return result.add_kinds(Kind.MASK)
    return result


def apply_index(container: Value, index: Value) -> Value:
    """Returns the result of indexing an array, or a value of unknown type, with `index`."""
    if index.has_kind(Kind.PYTHON) and index.items is None and container.has_kind(RANK):
        return get_element(container)
    leaves = index.list_leaves()
    result = container.get_item()
    result = result._replace(kinds=result.kinds & ~(Kind.SCALAR if len(leaves) == 1 else RANK))
    if any(x.has_kind(Kind.MASK | Kind.DYNAMIC) and not x.has_kind(Kind.PYTHON) for x in leaves):
        result = result.add_kinds(Kind.DYNAMIC)
        is_tensor = container.is_unknown and any(x.is_tensor for x in leaves)
        return result.add_kinds(Kind.TENSOR) if is_tensor else result
    return result


def get_metadata(array: Value) -> Value:
    """Returns the shape of `array`, or one of its sizes."""
    return PYTHON.add_kinds(Kind.VARYING) if array.has_kind(Kind.DYNAMIC | Kind.CACHE) else PYTHON


def _read_number(value: Value) -> Value:
    if value.is_tensor:
        return Value(Kind.PYTHON | Kind.VARYING | Kind.READ)
    return Value(Kind.PYTHON | value.kinds & VARIATION)


def apply_builtin(name: str, arguments: Arguments) -> Value:
    """Returns the result of the built-in function `name`."""
    first, values = arguments.get_first(), arguments.positional
    match name:
        case "int" | "float" | "bool" | "round":
            return _read_number(first)
        case "len":
            return get_metadata(first.select_kinds(Kind.DYNAMIC))
        case "range":
            return build_list(PYTHON)
        case "isinstance" | "hasattr" | "str":
            return PYTHON
        case "enumerate":
            return build_list(build_container([(0, PYTHON), (1, get_element(first))]))
        case "zip" if not any(isinstance(x, ast.Starred) for x in arguments.call.args):
            return build_list(build_container(enumerate(map(get_element, values))))
        case "next":
            return get_element(first)
        case "dict":
            return build_container(arguments.keywords.items(), Kind.DICTIONARY)
        case "max" | "min" | "sum" if len(values) == 1:
            return apply_operator([get_element(first)])
        case "max" | "min" | "abs":
            return apply_operator(values)
    if name in SEQUENCE_BUILTINS:
        return build_list(get_element(first)) if values else build_container([])
    return UNKNOWN


def get_element(iterable: Value) -> Value:
    """Returns the value of the variable in `for variable in iterable`."""
    if iterable.has_kind(Kind.VECTOR | Kind.MATRIX):
        rank = Kind.SCALAR if iterable.has_kind(Kind.VECTOR) else Kind.VECTOR
        return Value(iterable.kinds & ~(RANK | Kind.DYNAMIC) | rank)
    return UNKNOWN if iterable.has_kind(Kind.DICTIONARY) else iterable.get_item()


def apply_library_function(name: str, arguments: Arguments) -> Value:
    """Returns the result of the imported function with the qualified `name`."""
    library, function = name.partition(".")[0], name.rpartition(".")[2]
    kinds = merge_kinds(arguments.list_leaves())
    if re.match(r"(numpy\.)?random\.", name):
        if function in RANDOM_NUMBERS and "size" not in arguments.keywords:
            return Value(Kind.PYTHON | Kind.VARYING | Kind.RANDOM)
        return Value(Kind.HOST | Kind.RANDOM)
    if library == "math":
        return _read_number(Value(kinds))
    if library in HOST_LIBRARIES:
        is_dynamic = has_dynamic_shape(function, arguments.positional)
        return Value(Kind.HOST | kinds & VARIATION | (Kind.DYNAMIC if is_dynamic else NO_KIND))
    if WRAPPERS.fullmatch(name) and not name.startswith("torch.nn.functional"):
        return arguments.get_first()
    if library == "einops" and function.islower():
        return apply_operator([arguments.get_first()]).add_kinds(kinds & Kind.MASK)
    if library != "torch":
        return UNKNOWN
    if function == "Parameter":
        return Value(Kind.TENSOR | Kind.PARAMETER)
    if re.fullmatch(r"(Module|Parameter)(List|Dict)", function):
        return build_list(arguments.get_first().get_item())
    if "validate_args" in arguments.keywords:
        return UNKNOWN  # a distribution that need not validate its arguments
    if function[0].isupper() and name.startswith(("torch.nn.", "torch.distributions.")):
        layers = join_values(x for x in arguments.list_leaves() if x.has_kind(Kind.MODULE))
        kind = Kind.MODULE if name.startswith("torch.nn.") else NO_KIND
        return Value(kind, (Instance(name), *layers.references))
    if name.startswith("torch.cuda.") and function.endswith("Tensor"):
        return TENSOR
    if NON_TENSOR_FUNCTION.fullmatch(name):
        return UNKNOWN
    return _apply_operation(get_operation_name(name), arguments.positional, arguments)


def apply_method(name: str, receiver: Value, arguments: Arguments) -> Value:
    """Returns the result of the method `name` of a tensor or an array."""
    if METADATA_METHOD.fullmatch(name) or (name == "type" and not arguments.list_leaves()):
        return get_metadata(receiver) if name in ("size", "numel", "nelement") else PYTHON
    if name in ("item", "tolist"):
        number = _read_number(TENSOR if receiver.is_unknown else receiver)
        return number if name == "item" else number._replace(items=build_list(number).items)
    result = _apply_operation(name, [receiver, *arguments.positional], arguments)
    placement = receiver.kinds & PLACEMENT
    if name in ("cpu", "numpy") or is_transfer_to_host(name, arguments.call):
        is_read = receiver.is_tensor or receiver.is_unknown
        placement = Kind.HOST | (Kind.VARYING | Kind.READ if is_read else NO_KIND)
    elif is_transfer_to_device(name, arguments.call):
        return Value(result.kinds & ~(PLACEMENT | VARIATION) | Kind.TENSOR)
    elif not placement:
        return result
    return Value(result.kinds & ~PLACEMENT | placement)


def _format_target(call: ast.Call) -> str:
    targets = [*call.args[:1], *(x.value for x in call.keywords if x.arg == "device")]
    return ast.unparse(targets[0]) if targets else ""


def is_transfer_to_host(method: str, call: ast.Call) -> bool:
    """Returns whether `call` is like `x.to("cpu")` or `x.type(torch.FloatTensor)`."""
    pattern = r"(torch\.device\()?'cpu'\)?|torch\.\w+Tensor"
    return method in ("to", "type") and bool(re.fullmatch(pattern, _format_target(call)))


def is_transfer_to_device(method: str, call: ast.Call) -> bool:
    """Returns whether the method `call` can move its receiver to the device."""
    if method not in ("to", "type"):
        return method in ("cuda", "type_as")
    target = _format_target(call)
    is_cast = DTYPE_ARGUMENT.fullmatch(target) or (method, target) == ("to", "dtype")
    return not (is_cast or is_transfer_to_host(method, call))


def _returns_vector(name: str, first: Value, call: ast.Call) -> bool:
    if name in ("view", "reshape", "flatten"):
        return list(map(ast.unparse, call.args)) == ([] if name == "flatten" else ["-1"])
    is_preserved = name in RANK_PRESERVING_OPERATIONS and first.has_kind(Kind.VECTOR)
    return is_preserved or name in VECTOR_OPERATIONS or (name == "where" and len(call.args) == 1)


def _apply_operation(name: str, operands: Sequence[Value], arguments: Arguments) -> Value:
    name, first = name.removesuffix("_"), operands[0] if operands else UNKNOWN
    leaves = [x for operand in operands for x in operand.list_leaves()]
    kinds = apply_operator(leaves).kinds & ~(Kind.PYTHON | RANK)
    if FACTORIES.fullmatch(name) or name.startswith("new"):
        takes_data = name in ("tensor", "as_tensor", "from_numpy", "new_tensor") or "Tensor" in name
        if not takes_data:
            kinds = Kind.DYNAMIC if merge_kinds(leaves) & Kind.VARYING else NO_KIND
        if name.startswith("new") or (name == "as_tensor" and first.is_tensor):
            kinds |= first.kinds & PLACEMENT
        else:
            kinds = kinds & ~PLACEMENT | Kind.HOST | Kind.CPU
            kinds |= Kind.VARYING | Kind.RANDOM if name.startswith("rand") else NO_KIND
            if name in ("tensor", "as_tensor") and first.items is None:
                kinds |= NO_KIND if first.has_kind(PLACEMENT) else Kind.SCALAR
    keywords = {x.arg: ast.unparse(x.value) for x in arguments.call.keywords if x.arg != "dim"}
    if keywords.get("device", "'cpu'") != "'cpu'" or None in keywords or not kinds & PLACEMENT:
        kinds = kinds & ~(PLACEMENT | VARIATION) | Kind.TENSOR
    casts = [ast.unparse(x) for x in arguments.call.args[:1] if name in ("to", "type")]
    dtype = keywords.get("dtype") or "".join(x for x in casts if "device" not in x)
    if MASK_OPERATION.fullmatch(name) or re.search(r"bool|uint8|Bool|Byte", dtype):
        kinds |= Kind.MASK
    elif name in LAYOUT_OPERATIONS and not dtype:
        kinds |= merge_kinds(first.list_leaves()) & (Kind.MASK | Kind.INTEGER)
    elif name in INTEGER_OPERATIONS or (name == "where" and len(operands) == 1):
        kinds |= Kind.INTEGER
    all_operands = [*operands, *arguments.keywords.values()]
    if name in ("pack_padded_sequence", "pack_sequence"):
        kinds |= Kind.PACKED
    elif has_dynamic_shape(name, all_operands):
        is_matrix = name in ("nonzero", "argwhere") and "as_tuple" not in keywords
        kinds |= Kind.DYNAMIC | (Kind.MATRIX if is_matrix else NO_KIND)
    elif name in REDUCTIONS and len(all_operands) == 1:
        kinds = kinds & ~Kind.DYNAMIC | Kind.SCALAR
    elif name in CASTS:
        kinds |= first.kinds & RANK
    if _returns_vector(name, first, arguments.call):
        vector = Value(kinds | Kind.VECTOR)
        is_tuple = name in ("sort", "topk", "where")
        return build_list(vector) if is_tuple else vector
    if name in LAYOUT_OPERATIONS and name not in ("cat", "concat"):
        kinds |= first.kinds & Kind.CACHE
    return Value(kinds)
