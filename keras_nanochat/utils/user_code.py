"""Importing a Python file that the user names."""

import importlib
import sys
from pathlib import Path
from types import ModuleType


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
