"""Tracking what JAX compiles.

JAX announces each compilation and keeps no history. A listener records one from the import of the
package on, so that a report can name the shapes that a function had before the guarded block.
"""

import collections
import contextlib
import functools
import itertools
import os
import sys
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

import jax

from keras_nanochat.backends.common import CompilationCallback

# JAX sends this event even if the persistent cache has the result.
LOWERING_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"
JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep


class Compilation(NamedTuple):
    """One compilation, and its call stack."""

    compilation_index: int
    function: str  # its name, and where it is defined
    eager: bool  # one of JAX's own operations, called outside `jit`
    shapes: dict[str, str]  # of each argument, and of the result
    callers: tuple[tuple[CodeType, int], ...]  # functions and lines outside JAX, from the innermost


_history: collections.deque[Compilation] = collections.deque(maxlen=10_000)
_compilation_counter = itertools.count(1)


def _record_compilation(event: str, _: float, fun_name: str = "", **__: object) -> None:
    if event != LOWERING_EVENT:
        return
    stack = list(traceback.walk_stack(sys._getframe(1)))
    function, eager, shapes = fun_name, False, {}
    # The event has only a name. The jaxpr is a variable of the function that sent it.
    variables = (value for frame, _ in stack[:4] for value in frame.f_locals.values())
    if jaxpr := next((v for v in variables if type(v).__name__.endswith("Jaxpr")), None):
        source = getattr(jaxpr, "jaxpr", jaxpr).debug_info
        function = source.func_src_info
        eager = (source.func_filename or JAX_DIRECTORY).startswith(JAX_DIRECTORY)
        names = source.arg_names or ()
        for index, value in enumerate(jaxpr.in_avals):
            name = names[index] if index < len(names) and names[index] else f"argument {index}"
            shapes[name] = value.str_short() + " (weakly typed)" * getattr(value, "weak_type", 0)
        shapes["the result"] = ", ".join(value.str_short() for value in jaxpr.out_avals[:4])
    callers = ((frame.f_code, line) for frame, line in stack)
    user_callers = tuple(x for x in callers if not x[0].co_filename.startswith(JAX_DIRECTORY))
    _history.append(Compilation(next(_compilation_counter), function, eager, shapes, user_callers))


@functools.cache
def register_listener() -> None:
    """Starts recording compilations. Further calls change nothing."""
    jax.monitoring.register_scalar_listener(_record_compilation)


def get_compilation_count() -> int:
    """Returns how many functions this process has compiled."""
    return _history[-1].compilation_index if _history else 0


@contextlib.contextmanager
def track_compilations(report: CompilationCallback, block: CodeType) -> Iterator[None]:
    """Reports each compilation when the context ends. `block` is the function that holds it."""
    start = get_compilation_count()
    yield
    history = list(_history)
    for index, new in enumerate(history):
        if new.compilation_index > start:
            matches = (
                x for x in reversed(history[:index]) if _is_recompilation(new, x, start, block)
            )
            previous_shapes = next((old.shapes for old in matches), None)
            name = new.function
            if new.eager:
                code, line = new.callers[0]
                name = f"{name.split()[0]}, called outside jit at {code.co_filename}:{line},"
            report(name, previous_shapes, new.shapes)


def _is_recompilation(new: Compilation, old: Compilation, start: int, block: CodeType) -> bool:
    if new.function != old.function:
        return False
    if not new.eager:
        return True
    # `add` is compiled for every shape in a model. It repeats only if the same calls led to it.
    calls = tuple(itertools.takewhile(lambda caller: caller[0] is not block, new.callers))
    if not calls:
        return old.callers[0] == new.callers[0]
    return old.compilation_index <= start and old.callers[: len(calls)] == calls
