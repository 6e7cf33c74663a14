"""Imports a user's function, and calls code in a worker process that cannot affect this one."""

import contextlib
import importlib.util
import os
import pkgutil
import re
import runpy
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

FUNCTION_PATTERN = re.compile(r"(.+\.py|[\w.]+):\w+")


def import_function(name: str) -> Callable[[], object]:
    """Returns the function that "file.py:function" or "module:function" names."""
    module, _, function = name.rpartition(":")
    is_file = module.endswith(".py")
    module = os.path.expanduser(module)
    if not (os.path.isfile(module) if is_file else importlib.util.find_spec(module.split(".")[0])):
        raise ValueError(f"Module {module} was not found. Run in its directory, or pass its path.")
    if is_file:
        sys.path.insert(0, os.path.dirname(module))  # for imports of sibling modules
    names = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    if not callable(names.get(function)):
        raise ValueError(f"{module} has no function {function!r}. Pass one that returns a model.")
    return names[function]


@contextlib.contextmanager
def start_worker(environment: Mapping[str, str], import_keras: bool) -> Iterator[Callable]:
    """Starts a process, and yields a function that makes one call in it and returns the result.

    The callee is named "module:function", so that only the worker imports its backend.
    """
    from keras_nanochat.utils.processes import Worker

    def call_function(name: str, *args: object) -> Any:
        worker.submit(lambda: pkgutil.resolve_name(name)(*args))
        result, error, _ = worker.wait_for_outcome()
        if isinstance(error, ChildProcessError):
            log.seek(0)
            last_line = (log.read().strip() or "none").splitlines()[-1]
            advice = "If it ran out of memory, use a smaller model or batch."
            raise OSError(f"{error} {advice} Last log line: {last_line}")
        if error:
            raise error
        return result

    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        Worker("The worker process", environment, log, import_keras) as worker,
    ):
        yield call_function


def check_installed(backend: str) -> None:
    """Raises ImportError, which names the extra to install, unless `backend` is installed."""
    if not importlib.util.find_spec(backend):
        extra = "`xla` extra on Python 3.12 or 3.13" if backend == "torch_xla" else "`torch` extra"
        raise ImportError(f"{backend} is not installed. Install this package's {extra}.")


def check_tolerances(**tolerances: float | None) -> dict[str, float]:
    """Validates the tolerance parameters, and returns those that are set by what they limit."""
    kinds = {"tolerance": "outputs", "gradient_tolerance": "gradients", "step_tolerance": "steps"}
    for name, value in tolerances.items():
        if value is not None and not value >= 0:
            raise ValueError(f"{name}={value} must be at least 0.")
    return {kinds[name]: value for name, value in tolerances.items() if value is not None}
