"""The `doctor` command: checks the installation, attention kernel, training and decoding."""

import importlib.metadata
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops
from packaging.version import Version

from keras_nanochat import backends
from keras_nanochat.backends import Tensor
from keras_nanochat.backends.common import DeviceInfo
from keras_nanochat.backends.verification import compute_reference_attention, compute_relative_error
from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.config.execution import ExecutionPlan
from keras_nanochat.distribution.mesh import use_mesh
from keras_nanochat.generation.engine import Engine
from keras_nanochat.model.backbone import NanochatBackbone
from keras_nanochat.utils.imports import get_versions

NOTEBOOK_VARIABLES = {"KAGGLE_KERNEL_RUN_TYPE": "Kaggle", "COLAB_RELEASE_TAG": "Colab"}
# Error relative to the norm of the reference result. bfloat16 rounds each value by up to 0.4%.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 5e-3}
MAX_DECODING_ERROR = 0.1  # bfloat16 may prefer a token whose logit is nearly the maximum


def find_setup_problems(device: DeviceInfo) -> Iterator[str]:
    """Yields a description of each installation problem, with its fix."""
    installed = get_versions()
    libtpu, path = installed.get("libtpu"), os.environ.get("TPU_LIBRARY_PATH")
    # JAX pins one release of libtpu. A later one, such as Colab's, also compiles its kernels.
    pin = re.search(r"libtpu==(\d+\.\d+\.\d+)", str(importlib.metadata.requires("jax")))
    if libtpu and pin and Version(libtpu) < Version(pin[1]):
        yield (
            f"libtpu {libtpu} is incompatible with JAX {installed['jax']}, which needs {pin[1]} "
            "or later for Splash attention. Install the `tpu` extra, and restart the kernel."
        )
    if libtpu and path:
        library_path = importlib.metadata.distribution("libtpu").locate_file("libtpu")
        if not os.path.realpath(path).startswith(os.path.realpath(str(library_path)) + os.sep):
            yield (
                f"TPU_LIBRARY_PATH points at {path}, and not at the installed libtpu. Delete that "
                "variable before JAX is imported."
            )
    if (loaded := sys.modules["jax"].__version__) != installed["jax"]:
        yield f"JAX {loaded} is loaded, but {installed['jax']} is installed. Restart the kernel."
    for variable, service in NOTEBOOK_VARIABLES.items():
        if variable in os.environ and device.platform == "cpu":
            yield (
                f"This {service} notebook is running on a CPU. Select a GPU or a TPU as its "
                "accelerator, and restart the kernel. A TPU needs the `tpu` extra and "
                "KERAS_BACKEND=jax."
            )


def measure_attention_error(dtype: str, sequence_length: int, window: int) -> float:
    """Returns the selected kernel's largest relative error, over its output and gradients."""
    rng = np.random.default_rng(0)
    arrays = [rng.normal(0, 0.4, (1, sequence_length, heads, 128)) for heads in (2, 1, 1, 2)]
    variables = [keras.Variable(x, dtype="float32", name=f"x{i}") for i, x in enumerate(arrays)]
    *operands, output_weights = variables

    def compute_results(kernel: Callable[..., Tensor], dtype: str) -> list[Tensor]:
        def compute_output() -> Tensor:
            return ops.cast(kernel(*(ops.cast(x, dtype) for x in operands), window), "float32")

        def compute_output_and_gradients(batch: Tensor) -> list[Tensor]:
            _, gradients = backends.gradients.accumulate_gradients(
                lambda *_: ops.sum(compute_output() * output_weights.value),
                [batch],
                weights=variables,
                embedding_tables=[],
                trainable=operands,
                plan=ExecutionPlan(dtype, 1),
            )
            return [compute_output(), *gradients]

        compiled = backends.train_step.compile_stateless(compute_output_and_gradients, variables)
        return compiled(np.zeros((1, 1), "int32"))

    actual = compute_results(backends.attention.compute_attention, dtype)
    return compute_relative_error(actual, compute_results(compute_reference_attention, "float32"))


def _build_test_model() -> NanochatCausalLM:
    keras.utils.set_random_seed(0)
    return NanochatCausalLM(NanochatBackbone(512, 2, 1, 128, max_sequence_length=256))


def measure_decoding_error(use_int8: bool = False) -> float:
    """Returns how far greedy tokens' logits fall below the maxima of a reference forward pass.

    The unit is the standard deviation of the logits, in which a random token scores about 3.
    """
    lm, rng = _build_test_model(), np.random.default_rng(0)
    for weight in lm.backbone.weights:  # Zero projections would hide attention and the MLP.
        weight.assign(ops.convert_to_numpy(weight) + rng.normal(0, 0.05, weight.shape))
    if use_int8:
        lm.quantize("int8")
    prompts = rng.integers(0, 512, (3, 140))
    new_ids = np.array(Engine(lm).generate(list(prompts), 40, temperature=0, stop_token_ids=None))
    token_ids = np.concatenate([prompts, new_ids[:, :-1]], axis=1)
    logits = lm({"token_ids": token_ids, "padding_mask": np.ones(token_ids.shape, bool)})
    logits = ops.convert_to_numpy(logits)[:, -new_ids.shape[1] :]
    selected_logits = np.take_along_axis(logits, new_ids[..., None], axis=2)[..., 0]
    return float((logits.max(axis=2) - selected_logits).max() / logits.std())


def _compute_training_losses(dtype: str, matmul_dtype: str | None = None) -> list[float]:
    lm = _build_test_model()
    lm.compile(precision=dtype, matmul_dtype=matmul_dtype)
    batch_size = backends.devices.get_device_info().device_count * 2
    ids = np.random.default_rng(0).integers(0, 32, (batch_size, 257))
    return lm.fit(ids, batch_size=batch_size, epochs=6, verbose=0).history["loss"]


def doctor() -> dict[str, Any]:
    """Checks the installation and devices, as the `doctor` command does.

    It compares the attention kernel, a tiny model's training and its decoding with references.

    Returns:
        A dictionary of versions, devices and measured errors. `problems` lists each failed check
        with its fix, and `ok` is whether that list is empty. `can_train` ignores the checks of
        8-bit matmuls and int8 decoding, which are off by default.

    Example:
    ```python
    report = kn.doctor()
    print(report["ok"], report["problems"])
    ```
    """
    device = backends.devices.get_device_info()
    dtype = _build_test_model().planner.select_dtype()[0]
    kernel = backends.attention.select_attention_kernel(dtype, 128)
    problems = list(find_setup_problems(device))
    report: dict[str, Any] = {
        "backend": keras.backend.backend(),
        "devices": f"{device.device_count} x {device.name}",
        "precision": dtype,
        "attention": f"{kernel.name}, because {kernel.reason}",
        "versions": get_versions(),
        "can_train": False,
    }
    previous_distribution = keras.distribution.distribution()
    try:
        keras.distribution.set_distribution(None)
        # A window at a length that needs padding, and full attention in training's largest blocks
        is_cpu = device.platform == "cpu"
        shapes = [(300, 70), (256, 256)] if is_cpu else [(1100, 300), (2048, 2048)]
        error = float(np.max([measure_attention_error(dtype, *shape) for shape in shapes]))
        report["attention_error"] = error
        if not error <= TOLERANCES[dtype]:
            problems.append(f"{kernel.name} has relative error {error:.2g}. Do not train.")
        expected = losses = _compute_training_losses(dtype)
        if device.device_count > 1:
            with use_mesh():
                losses = _compute_training_losses(dtype)
        report["training_losses"] = [round(loss, 4) for loss in losses]
        if not (losses[-1] < losses[0] and np.allclose(expected, losses, rtol=TOLERANCES[dtype])):
            problems.append(f"A tiny model's losses are {losses}, and {expected} on one device.")
        report["decoding_error"] = error = measure_decoding_error()
        if not error <= MAX_DECODING_ERROR:
            problems.append(f"Decoding differs from the reference forward pass by {error:.2g}.")
        report["can_train"] = not problems
        if device.platform != "cpu":
            report["int8_decoding_error"] = error = measure_decoding_error(use_int8=True)
            if not error <= MAX_DECODING_ERROR:
                problems.append(f"int8 decoding differs from the int8 forward pass by {error:.2g}.")
        for matmul_dtype in device.matmul_dtypes:
            losses = _compute_training_losses(dtype, matmul_dtype)
            report[f"{matmul_dtype}_training_losses"] = [round(loss, 4) for loss in losses]
            if not np.allclose(losses, expected, rtol=TOLERANCES["bfloat16"]):
                problems.append(f"{matmul_dtype} matmuls give losses {losses}, not {expected}.")
    except Exception as error:  # Any failure is a result of this command.
        problems.append(f"A check could not run: {type(error).__name__}: {str(error)[:500]}")
    finally:
        keras.distribution.set_distribution(previous_distribution)
    return report | {"problems": problems, "ok": not problems}
