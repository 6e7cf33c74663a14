"""Short hashes that detect changed inputs and changed code."""

import contextlib
import copyreg
import dis
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

UNIDENTIFIED = "unidentified"  # the prefix of the hash of code that cannot be hashed
PYTHON_TAG = sys.implementation.cache_tag  # the prefix of a hash that includes bytecode
SCALAR_TYPES = (type(None), bool, int, float, complex, str)


def compute_fingerprint(parts: Iterable[bytes], separator: bytes = b"\0") -> str:
    """Returns a short hash of `parts`. Checkpoints store it, so it must not change."""
    digest = hashlib.sha256()
    for index, part in enumerate(parts):
        digest.update(separator + part if index else part)
    return digest.hexdigest()[:16]


def compute_code_hash(value: object, ignored: Collection[object] = ()) -> str | None:
    """Returns a hash of what `value` computes, or None if `value` is None.

    It covers bytecode, defaults, closures, attributes, base classes and the globals that the code
    reads, recursively. Installed packages contribute only names. Comments, docstrings and file
    names have no effect, and neither has the state of the objects in `ignored`.
    """
    if value is None:
        return None
    digests = {id(item): (item, "ignored") for item in ignored}
    try:
        digest = _hash_value(value, digests)
    except Exception as error:  # An object's `__reduce__` or `get_config` may raise anything.
        return f"{UNIDENTIFIED} ({error!s:.100})"
    has_bytecode = any(isinstance(item, CodeType) for item, _ in digests.values())
    return f"{PYTHON_TAG}:{digest}" if has_bytecode else digest


def _hash_value(value: object, digests: dict[int, tuple[object, str]]) -> str:
    """Hashes each object of a graph once. `digests` holds them, so that no id is reused."""
    if type(value) in SCALAR_TYPES:
        return ascii(value)
    if type(value) is bytes:
        return compute_fingerprint([value])
    if id(value) not in digests:
        digests[id(value)] = value, "cycle"
        part_digests = [_hash_value(part, digests) for part in _list_parts(value)]
        if isinstance(value, Set):  # The order of a set differs between processes.
            part_digests.sort()
        digests[id(value)] = value, compute_fingerprint(map(str.encode, part_digests))
    return digests[id(value)][1]


def _is_user_module(name: str) -> bool:
    if name.partition(".")[0] in (*sys.stdlib_module_names, "keras_nanochat"):
        return False
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if name not in sys.modules:
        with contextlib.suppress(ValueError):
            spec = importlib.util.find_spec(name.partition(".")[0])
    directories = set(Path(getattr(spec, "origin", None) or "").parts)
    return name == "__main__" or directories.isdisjoint({"site-packages", "dist-packages"})


def _list_parts(value: Any) -> list:
    """Returns the values that determine the behavior of `value`."""
    import keras  # Argument parsing imports this package, and must not import Keras.

    if isinstance(value, ModuleType):
        is_user_code = _is_user_module(value.__name__)
        return [_select_members(vars(value)) if is_user_code else value.__name__]
    if isinstance(value, type):
        if _is_user_module(value.__module__):
            return [value.__bases__, _select_members(vars(value))]
        return [value.__module__.partition(".")[0], value.__qualname__]
    if isinstance(value, FunctionType):
        return _list_function_parts(value)
    if isinstance(value, CodeType):
        instructions = [(x.opname, x.argval) for x in dis.get_instructions(value)]
        return [value.co_varnames, value.co_exceptiontable, *instructions]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, keras.Layer | keras.Loss | keras.Metric | keras.Optimizer):
        return _list_keras_parts(value, is_layer=isinstance(value, keras.Layer))
    if isinstance(value, keras.Variable) or keras.ops.is_tensor(value):
        array = keras.ops.convert_to_numpy(value)
        return [array.shape, str(array.dtype), array.tobytes()]
    if hasattr(value, "__wrapped__"):  # such as a `staticmethod`, or the result of `jax.jit`
        return [type(value), value.__wrapped__]
    if not _is_user_module(type(value).__module__):
        if isinstance(value, Mapping):
            return ["mapping", getattr(value, "default_factory", None), *value.items()]
        if isinstance(value, list | tuple | Set):
            return ["collection", *value]
    # Pickle's protocol gives the class and the state of any other object.
    reduce = copyreg.dispatch_table.get(type(value))
    parts = reduce(value) if reduce else value.__reduce_ex__(4)
    return [type(value), *(list(x) if isinstance(x, Iterator) else x for x in parts)]


def _select_members(namespace: Mapping[str, object]) -> dict[str, object]:
    """Omits what Python adds to a class or a module, which depends on how it was created."""
    return {
        name: member
        for name, member in sorted(namespace.items())
        if not name.startswith(("__annotate", "_abc_"))
        and (isinstance(member, FunctionType) or not name.startswith("__"))
    }


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of `code` and of the functions that it defines."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _iterate_instructions(instruction.argval)


def _list_function_parts(function: FunctionType) -> list:
    module_name = function.__globals__.get("__name__", "__main__")
    inputs = [cell.cell_contents for cell in function.__closure__ or ()]
    defaults = function.__defaults__, function.__kwdefaults__
    if not _is_user_module(module_name):
        name = [module_name.partition(".")[0], function.__code__.co_qualname]
        if hasattr(function, "__wrapped__"):
            return [name, function.__wrapped__]
        return [name, defaults, inputs] if "<locals>" in name[1] else name
    instructions = list(_iterate_instructions(function.__code__))
    for instruction in instructions:
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            inputs.append(function.__globals__.get(instruction.argval))
        elif instruction.opname == "IMPORT_NAME" and _is_user_module(instruction.argval):
            with contextlib.suppress(ImportError, ValueError):
                inputs.append(importlib.import_module(instruction.argval))
    names = {x.argval for x in instructions if isinstance(x.argval, str)}
    for index, module in enumerate(inputs):  # Other members of a module do not matter.
        if isinstance(module, ModuleType) and _is_user_module(module.__name__):
            inputs[index] = {k: v for k, v in _select_members(vars(module)).items() if k in names}
    return [function.__code__, defaults, _select_members(vars(function)), inputs]


def _list_keras_parts(value: Any, is_layer: bool) -> list:
    """Omits automatic names and Keras's private state, which differ between equal objects."""
    user_classes = [cls for cls in type(value).__mro__ if _is_user_module(cls.__module__)]
    methods = [x for cls in user_classes for x in vars(cls).values() if hasattr(x, "__code__")]
    user_names = {name for method in methods for name in method.__code__.co_names} - {"name"}
    attributes = {
        name: attribute
        for name, attribute in sorted(vars(value).items())
        if name in user_names or (callable(attribute) and not is_layer)
    }
    config = value.get_config() | {"name": None}
    config = {name: entry for name, entry in config.items() if "class_name" not in str(entry)}
    return [type(value), config, attributes, value.weights if is_layer else None]
