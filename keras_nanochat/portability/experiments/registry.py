"""The `Experiment` class and the registry of experiments."""

import ast
import dataclasses
import importlib
import inspect
import re
from collections.abc import Callable
from typing import Any, cast

# Maps each experiment module of this package to its group's label in reports.
GROUPS = {
    "claimed_portable": "Said to carry over",
    "claimed_unsupported": "Said to break",
    "claimed_caveats": "Said to need care",
    "pytorch_idioms": "PyTorch idioms",
    "nanochat_patterns": "From nanochat",
    "backend_differences": "The same Keras code",
}
_registry: list["Experiment"] = []


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A function of a runtime. Its docstring has a title, then `Cause:`, `Portable:` and `Here:`.

    Attributes:
        function: Takes a `Runtime` and returns the value to compare.
        tests_claim: Whether this tests its group's claim. A workaround, for example, does not.
        expects_error: Whether the code is deliberately invalid, so that it should raise.
        expected: The reference value. Defaults to torch's result.
        tolerance: The maximum absolute difference, relative to the largest reference magnitude.
        needs_own_process: Whether it permanently changes process state on PyTorch/XLA.
    """

    function: Callable[..., object]
    tests_claim: bool = True
    expects_error: bool = False
    expected: object = None
    tolerance: float = 1e-5
    needs_own_process: bool = False

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def group(self) -> str:
        return self.function.__module__.rpartition(".")[2]

    @property
    def notes(self) -> dict[str, str]:
        """The docstring's title, cause, portable form, and that form's location in this package."""
        parts = re.split(r"\n(?:Cause|Portable|Here): ", inspect.getdoc(self.function) or "")
        names = ("title", "cause", "portable", "here")
        return {name: " ".join(part.split()) for name, part in zip(names, parts, strict=True)}

    @property
    def code(self) -> str:
        """The function's source, without its decorator and docstring."""
        source = inspect.getsource(self.function)
        definition = cast(ast.FunctionDef, ast.parse(source).body[0])
        lines = source.splitlines()
        return "\n".join([lines[definition.lineno - 1], *lines[definition.body[0].end_lineno :]])


def experiment(**options: Any) -> Callable:
    """Returns a decorator that registers an experiment. `options` are `Experiment` fields."""

    def register(function: Callable[..., object]) -> Callable[..., object]:
        _registry.append(Experiment(function, **options))
        return function

    return register


def load_experiments() -> dict[str, Experiment]:
    """Returns all experiments by name, in `GROUPS` order."""
    for group in GROUPS:
        importlib.import_module(f"{__package__}.{group}")
    return {entry.name: entry for group in GROUPS for entry in _registry if entry.group == group}


def find_experiment(name: str) -> Experiment:
    """Returns the experiment called `name`, or raises `ValueError`."""
    experiments = load_experiments()
    if entry := experiments.get(name.replace("-", "_")):
        return entry
    raise ValueError(f"Unknown experiment {name!r}. Valid names: {', '.join(experiments)}.")
