"""Both backends have every function that the rest of the package calls."""

import ast
import re
from pathlib import Path

import pytest

import keras_nanochat as kn

ROOT = Path(kn.__file__).parent
MODULES = [
    "attention",
    "devices",
    "distributed",
    "gradients",
    "jit",
    "kv_cache",
    "matmul",
    "sharding",
    "train_step",
]


def read_parameters(path):
    """Returns the parameter names of each function in `path`, and None for each other name."""
    parameters = {}
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef):
            parameters[node.name] = [x.arg for x in (*node.args.args, *node.args.kwonlyargs)]
        elif isinstance(node, ast.ImportFrom):
            parameters |= dict.fromkeys(alias.name for alias in node.names)
        elif isinstance(node, ast.Assign):
            parameters |= dict.fromkeys(ast.unparse(target) for target in node.targets)
    return parameters


@pytest.mark.one_backend
@pytest.mark.parametrize("module", MODULES)
def test_torch_has_the_signatures_of_jax(module):
    excluded = {"backends", "experiments", "conversion"}  # The last two import JAX's modules.
    paths = (path for path in ROOT.rglob("*.py") if not excluded & {*path.relative_to(ROOT).parts})
    sources = (path.read_text() for path in paths)
    used_names = set(re.findall(rf"\b{module}\.(\w+)", "".join(sources)))
    jax, torch = (read_parameters(ROOT / "backends" / x / f"{module}.py") for x in ("jax", "torch"))
    names = used_names & jax.keys()
    assert names and names <= torch.keys()
    for name in names:
        assert jax[name] == torch[name] or None in (jax[name], torch[name]), name
