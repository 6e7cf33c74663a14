"""A context manager that detects recompilation."""

import contextlib
import sys
import textwrap
from collections.abc import Iterator
from types import CodeType

MAX_DESCRIPTION_LENGTH = 400  # A training step has an argument for each weight.


class RecompileError(AssertionError):
    """Raised when a function is recompiled inside a `no_recompiles` block.

    Args:
        *args: The message, which names each recompiled function and the shapes that changed.

    Example:
    ```python
    import jax
    import numpy as np

    double = jax.jit(lambda x: 2 * x)
    try:
        with kn.portability.no_recompiles():
            double(np.ones(3))
            double(np.ones(5))
    except kn.portability.RecompileError as error:
        print(error)
    ```
    """


def no_recompiles(strict: bool = False) -> contextlib.AbstractContextManager[None]:
    """Creates a context manager that raises `RecompileError` if a function is recompiled.

    It tracks JAX, `torch.compile`, and the functions that this package traces on torch. A
    function's first compilation may occur before or inside the block. Functions are identified by
    their source location, so a function that is recreated for each call counts as recompiled. So
    does a second model's first training step, which must therefore run before the block.
    PyTorch/XLA's graphs have no identity, so each one that it compiles in the block counts.

    Args:
        strict: bool. Whether to also raise on first compilations, for code that is warmed up.

    Returns:
        A context manager. Its `RecompileError` names the argument shapes that changed.

    Example:
    ```python
    import jax
    import numpy as np

    double = jax.jit(lambda x: 2 * x)
    double(np.ones(3))
    with kn.portability.no_recompiles(strict=True):
        double(np.zeros(3))
    ```
    """
    return _guard_compilations(strict, sys._getframe(1).f_code)


@contextlib.contextmanager
def _guard_compilations(strict: bool, caller: CodeType) -> Iterator[None]:
    from keras_nanochat.backends.jax import compile_tracker as jax_tracker

    messages: list[str] = []

    def record_compilation(function: str, before: dict | None, after: dict) -> None:
        if before is not None:
            message = f"{function} compiled again: {_describe_changes(before, after)}."
        else:
            shapes = "; ".join(f"{name} is {shape}" for name, shape in after.items())
            message = f"{function} compiled for the first time: {shapes or 'no known shapes'}."
        if strict or before is not None:
            messages.append(textwrap.shorten(message, MAX_DESCRIPTION_LENGTH))

    with contextlib.ExitStack() as stack:
        stack.enter_context(jax_tracker.track_compilations(record_compilation, caller))
        # Tracking imports Triton. After TensorFlow, their two copies of LLVM can abort the process.
        can_load_dynamo = sys.modules.get("torch") and not sys.modules.get("tensorflow")
        if can_load_dynamo or sys.modules.get("torch._dynamo"):
            from keras_nanochat.backends.torch import compiler as torch_tracker

            stack.enter_context(torch_tracker.track_compilations(record_compilation, _make_error))
        initial_graph_count = _count_xla_graphs()
        yield
    if graph_count := _count_xla_graphs() - initial_graph_count:
        messages.append(f"New graphs that PyTorch/XLA compiled: {graph_count}.")
    if messages:
        raise _make_error("\n".join(messages))


def _count_xla_graphs() -> int:
    if not sys.modules.get("torch_xla"):
        return 0
    from torch_xla.debug import metrics

    return metrics.counter_value("UncachedCompile") or 0


def _make_error(reason: str) -> RecompileError:
    return RecompileError(
        f"{reason}\nPad inputs to a few fixed shapes, pass varying scalars as tensors, and run "
        "each shape once before the block."
    )


def _describe_changes(before: dict[str, str], after: dict[str, str]) -> str:
    changed = [
        f"{name} was {before.get(name, 'absent')} and is now {after.get(name, 'absent')}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]
    return "; ".join(changed) or (
        "no shape changed, so the function was recreated, or a static argument or sharding changed"
    )
