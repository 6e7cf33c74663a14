"""Runs each side of a comparison in a subprocess with its own backend."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from keras_nanochat.portability import workers
from keras_nanochat.portability.comparison import errors
from keras_nanochat.utils.integers import check_range

if TYPE_CHECKING:
    import keras

type ModelSource = "str | os.PathLike | keras.Model | Callable[[], keras.Model | tuple]"

# The environment variables that select each backend.
BACKENDS = {
    "torch": {"KERAS_BACKEND": "torch"},
    "jax": {"KERAS_BACKEND": "jax"},
    "torch_xla": {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": "xla"},
}
DTYPES = ("float32", "bfloat16", "float16")


def diff(
    model: ModelSource,
    x: Any = None,
    y: Any = None,
    *,
    backends: Sequence[str] | None = None,
    dtypes: Sequence[str] = ("float32", "float32"),
    steps: int = 3,
    batch_size: int = 2,
    length: int = 64,
    num_layers: int | None = None,
    tolerance: float | None = None,
    gradient_tolerance: float | None = None,
    step_tolerance: float | None = None,
) -> dict[str, Any]:
    """Compares a model's outputs, gradients and training steps between two backends or dtypes.

    Each side, a backend with a dtype, runs in a subprocess with the same weights and batch. An
    error is the norm of the difference divided by the norm on the first side. The keyword
    arguments match the flags of `keras-nanochat diff`.

    Args:
        model: A preset name or path, a `keras.Model`, or a function that returns a model,
            `(model, x)` or `(model, x, y)`. "module:function" and "file.py:function" name a
            function.
        x: NumPy array or nested structure of arrays. The inputs. Defaults to random values.
        y: NumPy array or nested structure of arrays. The targets for the model's loss.
        backends: Two of "torch", "jax" and "torch_xla". Defaults to the first two, or to the active
            backend twice if the `dtypes` differ.
        dtypes: Two of "float32", "bfloat16" and "float16". The compute dtype of each side.
        steps: int. The number of training steps to compare.
        batch_size: int. The batch size of the random inputs.
        length: int. The sequence length, and any other unknown dimension, of the random inputs.
        num_layers: int. Builds a preset with this many layers and randomly initialized weights.
        tolerance: float. The maximum error of outputs and losses. Defaults to 1e-4, or to 5e-2
            with a 16-bit dtype.
        gradient_tolerance: float. The maximum error of gradients. Defaults to 1e-3, or to 2e-1
            with a 16-bit dtype.
        step_tolerance: float. The maximum error of weight updates. Defaults to 1e-2, or to no
            limit with a 16-bit dtype.

    Returns:
        A dict with the keys `ok`, `first_divergence`, `sides`, `notes`, `outputs`, `gradients`
        and `steps`. The last three are lists of dicts with `name`, `error`, `tolerance` and `ok`.

    Example:
    ```python
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    report = kn.portability.diff(model, dtypes=("float32", "bfloat16"), steps=0)
    print(report["ok"], report["outputs"])
    ```
    """
    sides = _resolve_sides(backends, dtypes)
    model = os.fspath(model) if isinstance(model, os.PathLike) else model
    is_preset = isinstance(model, str) and not workers.FUNCTION_PATTERN.fullmatch(model)
    if num_layers is not None and not is_preset:
        raise ValueError(f"num_layers={num_layers} requires model to be a preset. Omit num_layers.")
    overrides = workers.check_tolerances(
        tolerance=tolerance, gradient_tolerance=gradient_tolerance, step_tolerance=step_tolerance
    )
    sizes = {"steps": steps, "batch_size": batch_size, "length": length, "num_layers": num_layers}
    for name, size in sizes.items():
        if size is not None:
            check_range(name, size, 0 if name == "steps" else 1)
    is_float32 = set(dtypes) == {"float32"}
    defaults = errors.FLOAT32_TOLERANCES if is_float32 else errors.HALF_PRECISION_TOLERANCES
    job = {"model": model, "is_preset": is_preset, "x": x, "y": y, **sizes}
    first, second = _run_sides(job, sides)
    report = errors.compare_records(first, second, defaults._replace(**overrides))
    return report | {"sides": sides, "notes": first["notes"]}


def assert_same(model: ModelSource, x: Any = None, y: Any = None, **options: Any) -> None:
    """Runs `diff`, and raises an `AssertionError` that names the first divergence, if any.

    Args:
        model: The preset, `keras.Model` or function to compare, as in `diff`.
        x: NumPy array or nested structure of arrays. The inputs. Defaults to random values.
        y: NumPy array or nested structure of arrays. The targets for the model's loss.
        **options: Keyword arguments of `diff`, such as `dtypes` and `tolerance`.

    Example:
    ```python
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    kn.portability.assert_same(model, dtypes=("float32", "bfloat16"), steps=0)
    ```
    """
    report = diff(model, x, y, **options)
    if not report["ok"]:
        conclusion = errors.format_conclusion(report)
        raise AssertionError(f"{conclusion}\n\n{errors.format_report(report)}")


def _resolve_sides(backends: Sequence[str] | None, dtypes: Sequence[str]) -> list[dict[str, str]]:
    if backends is None:
        active_backend = os.environ.get("KERAS_BACKEND") or "jax"
        if active_backend == "torch" and _is_xla_selected():
            active_backend = "torch_xla"
        backends = ["torch", "jax"] if len(set(dtypes)) == 1 else [active_backend] * 2
    for name, pair, supported in (("backends", backends, BACKENDS), ("dtypes", dtypes, DTYPES)):
        if len(pair) != 2 or not set(pair) <= set(supported):
            raise ValueError(f"{name}={pair!r} must be two of {', '.join(supported)}.")
    sides = [{"backend": b, "dtype": d} for b, d in zip(backends, dtypes, strict=True)]
    if sides[0] == sides[1]:
        raise ValueError(f"Both sides are the same: {backends=}, {dtypes=}. One pair must differ.")
    for backend in backends:
        workers.check_installed(backend)
    return sides


def _is_xla_selected() -> bool:
    return os.environ.get("KERAS_TORCH_DEVICE", "").startswith("xla")


def _run_sides(job: dict[str, Any], sides: list[dict[str, str]]) -> list[dict]:
    """Starts both workers concurrently, and runs them sequentially so they can share a TPU."""
    records, callee = [], f"{__package__}.recorder:record_model"
    environment = dict(os.environ)
    if _is_xla_selected():  # The backend "torch" is never on XLA.
        del environment["KERAS_TORCH_DEVICE"]
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        contexts = [workers.start_worker(environment | BACKENDS[x["backend"]], True) for x in sides]
        for side, call in zip(sides, list(map(stack.enter_context, contexts)), strict=True):
            try:
                records.append(call(callee, job, side["dtype"], os.path.join(directory, "shared")))
            except Exception as error:
                cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
                raise ValueError(f"On {side['backend']} in {side['dtype']}: {cause}") from error
    return records
