"""`convert` and its command. Importing this module needs neither torch nor Keras."""

import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_nanochat.portability import workers
from keras_nanochat.utils.logging import logger

if TYPE_CHECKING:
    import keras
    import torch

    from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer


def convert(
    module: "torch.nn.Module",
    example_inputs: Any,
    *,
    dtype: str | None = None,
    layout_map: "keras.distribution.LayoutMap | None" = None,
    tokenizer: "NanochatTokenizer | None" = None,
    replace_attention: bool = True,
    tolerance: float | None = None,
    gradient_tolerance: float | None = None,
) -> "keras.Model":
    """Converts a PyTorch module to a Keras model on JAX, and verifies it against eager torch.

    The model is called with one batch in the structure of `example_inputs`, and returns the
    module's outputs. Its variables are copies of the parameters and buffers under their PyTorch
    names, and `copy_to_torch(module)` writes them back. Requires the `convert` extra.

    Args:
        module: A `torch.nn.Module` that runs on the CPU. It is not modified.
        example_inputs: One small batch: a tensor, a tuple of arguments or a dictionary of keyword
            arguments. Later batches may have other shapes.
        dtype: The compute dtype, "float32" or "bfloat16", which is torch's autocast. Defaults to
            bfloat16 on an accelerator that has it, and otherwise to Keras's global policy.
        layout_map: Layouts by PyTorch name. They replace the FSDP rule of `kn.distribute()`.
        tokenizer: The `NanochatTokenizer` with which `kn.data.pretraining` reads text.
        replace_attention: Whether causal attention runs in this package's kernels.
        tolerance: float. The maximum relative error of outputs and buffers. Defaults to 1e-4, or
            to 5e-2 if the module has 16-bit weights.
        gradient_tolerance: float. The same for gradients. Defaults to 1e-3 or 2e-1.

    Returns:
        A `keras.Model`. Its `report` has the errors of `outputs` and `gradients`, and each
        `attention` call's `location`, and `window` or the `reason` why it was not replaced.

    Raises:
        ValueError: If a line cannot be traced, or a submodule differs from eager torch.

    Example:
    ```python
    import torch

    module, x = torch.nn.Linear(4, 2), torch.randn(8, 4)
    model = kn.portability.convert(module, x)
    model.compile("adam", "mse")
    model.fit(x, torch.ones(8, 2), verbose=0)
    model.copy_to_torch(module)
    ```
    """
    overrides = workers.check_tolerances(tolerance=tolerance, gradient_tolerance=gradient_tolerance)
    _prepare_imports()
    import keras
    import torch
    from torch.utils import _pytree as pytree

    from keras_nanochat import backends
    from keras_nanochat.portability.conversion import model, verification
    from keras_nanochat.tokenizer.preprocessor import NanochatCausalLMPreprocessor

    if not isinstance(module, torch.nn.Module):
        raise ValueError(f"module must be a `torch.nn.Module`, and is a {type(module).__name__}.")
    inputs = dict(example_inputs) if isinstance(example_inputs, Mapping) else example_inputs
    array_types = np.ndarray, torch.Tensor
    inputs = pytree.tree_map_only(array_types, lambda x: torch.as_tensor(x).cpu(), inputs)
    if not (tensors := list(filter(torch.is_tensor, pytree.tree_leaves(inputs)))):
        raise ValueError("example_inputs must be a tensor, or a tuple or dictionary with one.")
    device = backends.devices.get_device_info()
    if dtype is None and device.platform != "cpu" and device.has_bfloat16:
        dtype = "bfloat16"
    dtype = keras.dtype_policies.get(dtype).compute_dtype
    if dtype not in ("float32", "bfloat16"):
        raise ValueError(f'dtype={dtype!r} must be "float32" or "bfloat16".')
    report, graph = verification.verify_module(module, inputs, replace_attention, overrides)
    logger.info(format_report(report))
    length = tensors[0].shape[-1]
    return model.ConvertedModel(
        module,
        dtype,
        layout_map,
        example_inputs=inputs,
        example_graph=graph,
        report=report,
        replace_attention=replace_attention,
        tokenizer=tokenizer,
        preprocessor=tokenizer and NanochatCausalLMPreprocessor(tokenizer, length),
    )


def _prepare_imports() -> None:
    if not (importlib.util.find_spec("torch") and importlib.util.find_spec("torchax")):
        raise ImportError("`convert` requires torch and torchax. Install the `convert` extra.")
    if importlib.import_module("keras").backend.backend() != "jax":
        raise ValueError("`convert` builds a model on JAX. Set KERAS_BACKEND=jax, and restart.")
    # Tracing imports Triton. After TensorFlow, their two copies of LLVM can abort the process.
    if sys.modules.get("tensorflow"):
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]


def load_function(name: str) -> tuple["torch.nn.Module", list]:
    """Returns the module and the batches of "FILE.py:FUNCTION", which may import FlashAttention."""
    _prepare_imports()
    from keras_nanochat.portability.conversion import attention
    from keras_nanochat.portability.tracing.passes import call_user_function

    for package in ("flash_attn", "flash_attn_interface"):
        sys.modules.setdefault(package, attention)  # for its `flash_attn_func`
    return call_user_function(workers.import_function(name))


def convert_function(function: str, out: Path | None, **options: Any) -> dict[str, Any]:
    """Implements the command: converts, lowers a training step for a TPU, and writes `out`."""
    if not workers.FUNCTION_PATTERN.fullmatch(function):
        raise ValueError(f"function={function!r} must be FILE.py:FUNCTION or MODULE:FUNCTION.")
    if out and (out := out.expanduser()).exists() and any(out.iterdir()):
        raise FileExistsError(f"{out} is not empty. Use another directory for --out.")
    module, batches = load_function(function)
    import jinja2

    from keras_nanochat.portability.conversion.model import lower_for_tpu

    model = convert(module, batches[0], dtype="bfloat16", **options)
    kernel_count = lower_for_tpu(model).count("tpu_custom_call")
    if out:
        out.mkdir(parents=True, exist_ok=True)
        model.save_weights(out / "model.weights.h5")
        is_file = function.rpartition(":")[0].endswith(".py")
        source = os.path.abspath(os.path.expanduser(function)) if is_file else function
        template = jinja2.Template(Path(__file__).with_name("train.py.jinja").read_text("utf-8"))
        script = template.render(function=repr(source), has_loss=model.loss is None)
        (out / "train.py").write_text(f"{script}\n", "utf-8")
    return {"ok": True, **model.report, "splash_kernels": kernel_count}


def format_report(report: dict[str, Any]) -> str:
    """Returns the largest errors, and a line for each kind of attention call."""
    lines = []
    for kind in ("outputs", "gradients"):
        if row := max(report[kind], key=lambda row: row["error"], default=None):
            lines.append(f"Largest error of the {kind}: {row['error']:.1e}, in {row['name']}.")
    for call in report["attention"]:
        outcome = f"runs in this package's kernel, with a window of {call['window']}"
        if call["reason"]:
            outcome = f"runs as explicit matmuls, because {call['reason']}"
        lines.append(f"{call['location']}: attention {outcome}.")
    return "\n".join(dict.fromkeys(lines))
