"""Runs `port`'s worker in a subprocess, so that the user's code cannot affect this one."""

import os
from collections.abc import Callable
from typing import Any

from keras_nanochat.portability import workers

# A TPU host has no GPU. A function under `torch.compile` would hide its lines from the tracer.
WORKER_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "TORCH_COMPILE_DISABLE": "1"}


def port(
    function: str | Callable[[], tuple],
    *,
    tolerance: float | None = None,
    gradient_tolerance: float | None = None,
) -> dict[str, Any]:
    """Runs a PyTorch model eagerly and on XLA, and locates what stalls, recompiles or differs.

    It uses PyTorch/XLA where that is installed, and otherwise emulates XLA on the CPU. Each batch
    is one forward and backward pass, and fewer than four batches are repeated. Requires the
    `torch` extra.

    Args:
        function: A function without parameters, "file.py:function" or "module:function". It
            returns a `torch.nn.Module` on the CPU and a list of batches. A batch is a tensor, a
            tuple of arguments or a dictionary of keyword arguments. It is called once per pass.
        tolerance: float. The maximum relative error of a submodule's output. Defaults to 5e-2 with
            a TPU's precision or 16-bit weights, and to 1e-4 otherwise.
        gradient_tolerance: float. The same for gradients. Defaults to 2e-1 or 1e-3.

    Returns:
        A dict. `ok` is whether there are no `findings`, each of which has a `path`, `line`, `kind`,
        `problem`, `fix` and `experiment`. `runtime` names what the model ran on, `steps` has each
        step's `compilations` and `host_reads`, and `first_divergence` names a `module` or is None.

    Raises:
        ValueError: If `function` fails, or if its model fails in eager torch.

    Example:
    ```python
    def build_model():
        import torch

        return torch.nn.Linear(4, 2), [torch.ones(3, 4), torch.ones(5, 4)]


    for finding in kn.portability.port(build_model)["findings"]:
        print(finding["line"], finding["problem"], finding["fix"])
    ```
    """
    is_name = isinstance(function, str) and workers.FUNCTION_PATTERN.fullmatch(function)
    if not (is_name or (callable(function) and not hasattr(function, "state_dict"))):
        raise ValueError(
            f"function={function!r:.80} must be a function or FILE.py:FUNCTION. It returns a "
            "`torch.nn.Module` and a list of batches."
        )
    overrides = workers.check_tolerances(tolerance=tolerance, gradient_tolerance=gradient_tolerance)
    workers.check_installed("torch")
    with workers.start_worker(os.environ | WORKER_ENVIRONMENT, import_keras=False) as call_function:
        return call_function(f"{__package__}.worker:run_port", function, overrides)
