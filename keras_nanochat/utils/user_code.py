"""Importing a Python file that the user names, and hashing the classes that it defines."""

import importlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType

from keras_nanochat.utils.hashing import compute_fingerprint


def import_file(path: str | Path) -> ModuleType:
    """Imports a `.py` file under its own name, so that it can import the files beside it."""
    path = Path(path).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        raise FileNotFoundError(f"{path} is not a Python file. Pass the path of a .py file.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that it shadows no installed package
    importlib.invalidate_caches()
    module = None if "." in path.stem else importlib.import_module(path.stem)
    if module is None or Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise ImportError(f"{path} has a dot in its name, or another module's name. Rename it.")
    return module


def import_class[T](reference: str, base_class: type[T]) -> type[T]:
    """Returns the subclass of `base_class` that "FILE.py:NAME" or "MODULE:NAME" refers to."""
    source, _, name = reference.rpartition(":")
    if not source:
        raise ValueError(f"{reference!r} must be FILE.py:CLASS or MODULE:CLASS.")
    module = import_file(source) if source.endswith(".py") else importlib.import_module(source)
    classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base_class)
    }
    if name not in classes:
        raise ValueError(
            f"{source} defines no subclass of {base_class.__name__} named {name!r}. It has "
            f"{sorted(classes) or 'none'}."
        )
    return classes[name]


def compute_code_fingerprint(cls: type) -> str:
    """Returns a hash of the bytecode and constants of `cls`, which is specific to a Python version.

    It follows base classes, attributes and the globals that methods use, except into installed
    packages. Comments do not affect it.
    """
    return compute_fingerprint(text.encode() for text in _describe_value(cls, set()))


def _is_user_code(value: object) -> bool:
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_library = package in (*sys.stdlib_module_names, "keras_nanochat")
    return not (is_library or {"site-packages", "dist-packages"} & set(Path(path).parts))


def _describe_value(value: object, visited: set[object]) -> Iterator[str]:
    value = getattr(value, "__func__", None) or getattr(value, "fget", None) or value
    if value is None or isinstance(value, int | float | str):
        yield repr(value)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _describe_value(item, visited)
    elif isinstance(value, CodeType):
        yield from (value.co_code.hex(), *value.co_names)
        yield from _describe_value(value.co_consts, visited)
    elif inspect.isfunction(value) or isinstance(value, type):
        yield value.__name__
        if value not in visited and _is_user_code(value):
            visited.add(value)
            yield from _describe_value(_list_dependencies(value), visited)


def _list_dependencies(value: object) -> list[object]:
    if isinstance(value, type):
        members = [(k, v) for k, v in sorted(vars(value).items()) if callable(v) or k[0] != "_"]
        return [*value.__bases__, *members]
    assert inspect.isfunction(value)
    variables = inspect.getclosurevars(value)
    referenced = [*sorted(variables.globals.items()), *sorted(variables.nonlocals.items())]
    return [value.__code__, value.__defaults__, referenced]
