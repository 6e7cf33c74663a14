"""Compares a module's graph on JAX with eager torch."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
import torch
from torch.nn import Module
from torch.utils import _pytree as pytree

from keras_nanochat.portability.comparison import errors
from keras_nanochat.portability.conversion import graph as graphs
from keras_nanochat.portability.conversion.graph import Graph, Results, Tensors, convert_to_array
from keras_nanochat.portability.tracing.tracer import list_tensors

NOISE_STDDEV = 0.02  # for parameters that are all zero, which would hide errors in earlier layers


def verify_module(
    module: Module, inputs: Any, replace_attention: bool, overrides: dict[str, float]
) -> tuple[dict[str, Any], Graph]:
    """Returns the errors in both modes and the training graph, or raises `ValueError`."""
    with torch.random.fork_rng(devices=[]), contextlib.ExitStack() as stack:
        stack.callback(keras.distribution.set_distribution, keras.distribution.distribution())
        keras.distribution.set_distribution(None)  # The example need not divide among devices.
        torch.manual_seed(0)
        tensors = {name: _perturb_zeros(x) for name, x in graphs.get_tensors(module).items()}
        is_float32 = all(x.itemsize > 2 for x in tensors.values() if x.is_floating_point())
        defaults = errors.FLOAT32_TOLERANCES if is_float32 else errors.HALF_PRECISION_TOLERANCES
        tolerances = defaults._replace(**overrides)
        # In 16 bits, a gradient whose terms cancel is noise, so errors are relative to the median.
        min_fraction = errors.NEGLIGIBLE_FRACTION if is_float32 else 1
        report: dict[str, Any] = {"outputs": [], "gradients": []}
        for training in (False, True):
            expected = _record_eagerly(module, tensors, inputs, training)
            graph = graphs.trace_module(module, inputs, training, replace_attention, record=True)
            actual = _record_on_jax(graph, tensors, inputs, training, expected["activations"])
            comparison = errors.compare_records(expected, actual, tolerances, min_fraction)
            if not comparison["ok"]:
                raise ValueError(_describe_mismatch(module, comparison, expected, actual))
            report = {kind: rows + comparison[kind] for kind, rows in report.items()}
    return report | {"attention": graph.attention_calls}, graph


def _perturb_zeros(tensor: torch.Tensor) -> torch.Tensor:
    value = tensor.detach().cpu()
    if tensor.requires_grad and not value.any():
        value = NOISE_STDDEV * torch.randn_like(value)
    return value.requires_grad_(tensor.requires_grad)


def _get_output_weights(shape: tuple[int, ...]) -> np.ndarray:
    """Returns uneven weights, because a plain sum is constant after a softmax or a norm."""
    return 1 + np.random.default_rng(0).standard_normal(shape, "float32")


def _record_eagerly(module: Module, tensors: Tensors, inputs: Any, training: bool) -> dict:
    trainable = {name: x for name, x in tensors.items() if x.requires_grad and training}
    try:
        with graphs.borrow_module(module, training, "float32"):
            # A trace repeats the first call. Using the second exposes state in Python attributes.
            for _ in range(2):
                torch.manual_seed(0)
                results = graphs.run_module(module, tensors, inputs, record=True)
    except Exception as error:
        location = graphs.create_locator(module).locate_error(error)
        raise ValueError(
            f"{location}: the module fails in eager torch on a CPU, with training={training} "
            f"({type(error).__name__}: {error})"
        ) from error
    outputs = [x for x in list_tensors(results.outputs) if x.requires_grad]
    gradients = [torch.zeros_like(x) for x in trainable.values()]
    if outputs and trainable:
        weights = [torch.tensor(_get_output_weights(x.shape), dtype=x.dtype) for x in outputs]
        sources = list(trainable.values())
        gradients = torch.autograd.grad(outputs, sources, weights, materialize_grads=True)
    arrays = dict(zip(trainable, map(convert_to_array, gradients), strict=True))
    results = pytree.tree_map_only(torch.Tensor, convert_to_array, results)
    return _build_record(results, arrays, training)


def _record_on_jax(
    graph: Graph, tensors: Tensors, inputs: Any, training: bool, eager_activations: dict
) -> dict:
    """Takes the gradients at torch's activations, so that rounding cannot flip a ReLU's branch."""
    arrays = {name: convert_to_array(x) for name, x in tensors.items()}
    trainable = {name: arrays[name] for name, x in tensors.items() if x.requires_grad and training}

    def run_graph(arrays: dict, inputs: list, activations: dict) -> Results:
        torch.manual_seed(0)
        arguments = [*(arrays[name] for name in tensors), *inputs]
        return graphs.run_graph(graph, arguments, key=None, activations=activations)

    def compute_sum(trainable: dict, arrays: dict, inputs: list, activations: dict) -> jax.Array:
        outputs = jax.tree.leaves(run_graph(arrays | trainable, inputs, activations).outputs)
        return sum(jnp.sum(x.astype("float32") * _get_output_weights(x.shape)) for x in outputs)

    arguments = arrays, list(map(convert_to_array, list_tensors(inputs)))
    # The results are flattened, because JAX would sort their keys.
    leaves = jax.jit(lambda *args: pytree.tree_leaves(run_graph(*args)))(*arguments, {})
    differentiate = jax.jit(jax.grad(compute_sum))
    gradients = differentiate(trainable, *arguments, eager_activations) if trainable else {}
    return _build_record(graph.structure.unflatten(leaves), gradients, training)


def _build_record(results: Results, gradients: dict, training: bool) -> dict:
    """Returns what `errors.compare_records` takes, and the activations."""
    mode = "training" if training else "evaluation"
    leaves = pytree.tree_flatten_with_path(results.outputs)[0]
    outputs = {f"{mode} output{pytree.keystr(path)}": x for path, x in leaves if x is not None}
    outputs |= {f"buffer {name}": x for name, x in results.buffers.items() if training}
    sections = {"outputs": outputs, "gradients": gradients}
    return {"steps": [], "activations": results.activations} | {
        kind: {name: errors.compute_sketch(np.asarray(x)) for name, x in arrays.items()}
        for kind, arrays in sections.items()
    }


def _describe_mismatch(module: Module, comparison: dict, expected: dict, actual: dict) -> str:
    """Names the first submodule whose output differs, or else the last whose gradient does."""
    row, activations = comparison["first_divergence"], expected["activations"]
    order = [key.rpartition(":")[0] for key in activations]
    if row["kind"] == "gradients":
        failures = {x["name"].rpartition(".")[0]: x for x in comparison["gradients"] if not x["ok"]}
        name = next((x for x in reversed(order) if x and x in failures), next(iter(failures)))
        row, subject = failures[name], f"the gradient of `{failures[name]['name']}`"
    else:
        pairs = zip(activations.values(), actual["activations"].values(), strict=False)
        sketches = ([errors.compute_sketch(np.asarray(x)) for x in pair] for pair in pairs)
        distances = (errors.compute_relative_error(first, second) for first, second in sketches)
        names = (x for x, error in zip(order, distances, strict=False) if error > row["tolerance"])
        name, subject = next(names, ""), f"the {row['name']}"
    location = graphs.create_locator(module).locate_module(module.get_submodule(name))
    amount = "is NaN" if row["error"] is None else f"has an error of {row['error']:.2g}"
    return (
        f"{location}: `{name or type(module).__name__}` is the first module to differ from eager "
        f"torch: {subject} {amount}, and the tolerance is {row['tolerance']:g}. Look for state in "
        "a Python attribute, Python's `random`, an integer above 2**31 or a custom backward pass."
    )
