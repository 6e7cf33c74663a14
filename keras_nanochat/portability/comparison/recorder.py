"""Builds one side's model and batch, and records its outputs, gradients and optimizer steps."""

import collections
import contextlib
import dbm.dumb
import functools
import inspect
import shelve
from collections.abc import Callable
from typing import Any, cast
from unittest import mock

import keras
import numpy as np

from keras_nanochat import backends
from keras_nanochat.backends import Tensor, keras_compat
from keras_nanochat.causal_lm import NanochatCausalLM, from_preset
from keras_nanochat.portability.comparison.errors import ROUNDING_FRACTION, Sketch, compute_sketch
from keras_nanochat.portability.workers import import_function

NOISE_STDDEV = 0.02  # for weights that are all zero
SEED = 0


class GradientRecorder(keras.optimizers.Optimizer):
    """An optimizer that stores the training step's gradients without updating any weight."""

    def build(self, variables: list[keras.Variable]) -> None:
        super().build(variables)
        self.recorded_gradients = self.add_optimizer_variables(variables, "gradient")

    def update_step(
        self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor
    ) -> None:
        self.assign(self.get_gradient(variable), gradient)

    def get_gradient(self, variable: keras.Variable) -> keras.Variable:
        """Returns the variable that stores the last gradient of `variable`."""
        return self.recorded_gradients[keras_compat.get_variable_index(self, variable)]


def record_model(job: dict[str, Any], dtype: str, shelf_path: str) -> dict:
    """Runs the model. Both sides use the batch and the weights that the first puts on the shelf."""
    with dbm.dumb.open(shelf_path) as database:  # The other formats limit the size of a value.
        return _record_side(job, dtype, shelve.Shelf(cast(dict, database)))


def _record_side(job: dict[str, Any], dtype: str, shared: shelve.Shelf) -> dict:
    model, x, y = build_model_and_batch(job, dtype)
    is_first_side, is_nanochat, notes = not shared, isinstance(model, NanochatCausalLM), []
    if getattr(model, "preprocessor", None):
        model.preprocessor = None  # The batch is already tokenized.
    if x is None:
        x = generate_random_inputs(model, job["batch_size"], job["length"])
    x, y = shared.setdefault("batch", (x, y))
    if not all(layer.built for layer in keras_compat.flatten_layers(model)):
        model(x)
    if is_first_side and (count := randomize_zero_weights(model)):
        notes.append(f"All-zero weights randomized so that they do not mask errors: {count}.")
    if count := disable_random_layers(model):
        notes.append(f"Stochastic layers run in inference mode: {count}.")
    weights = index_by_path(model.weights)
    if unmatched_names := shared.setdefault("names", set(weights)) ^ set(weights):
        raise ValueError(
            f"The weight {min(unmatched_names)!r} exists on only one side. Use the same layer "
            "names on both backends."
        )
    for name, weight in weights.items():
        weight.assign(shared.setdefault(f"weight {name}", keras.ops.convert_to_numpy(weight)))

    outputs, weight_order, result = _record_outputs(model, x)
    record: dict[str, Any] = {"outputs": outputs, "gradients": {}, "steps": [], "notes": notes}
    if not model.trainable_weights:
        return record
    optimizer = getattr(model, "optimizer", None) or keras.optimizers.Adam()
    options = {"loss": getattr(model, "loss", None)}
    if y is None and is_nanochat:
        y = np.roll(x["token_ids"], -1, axis=1)
    elif y is None or not (is_nanochat or options["loss"]):
        notes.append("The loss or the targets are missing, so training uses MSE on random targets.")
        rng, options = np.random.default_rng(0), {"loss": "mse"}
        y = keras.tree.map_structure(lambda r: rng.standard_normal(r.shape, "float32"), result)
    elif loss_weights := keras_compat.get_loss_weights(model):
        options["loss_weights"] = loss_weights
    if not is_nanochat:  # keras-hub's tasks have default metrics, which None would retain.
        options |= {"metrics": [], "weighted_metrics": []}

    gradients, significant_masks = _record_gradients(model, x, y, options, shared)
    # Sort in backpropagation order, in which errors propagate.
    trainable = index_by_path(model.trainable_weights)
    order = sorted(trainable, key=lambda name: -weight_order.get(id(trainable[name]), 0))
    record["gradients"] = {name: gradients[name] for name in order}
    model.compile(optimizer=optimizer, **options)
    return record | {"steps": _record_steps(model, x, y, job["steps"], significant_masks)}


def _record_gradients(
    model: keras.Model, x: Any, y: Any, options: dict, shared: shelve.Shelf
) -> tuple[dict[str, Sketch], dict[str, np.ndarray]]:
    """Returns each weight's gradient, and masks of the first side's elements above rounding noise.

    Adam amplifies noise to a full-size update, so step comparisons exclude the other elements.
    """
    recorder = GradientRecorder(1.0)
    model.compile(optimizer=recorder, **options)
    model.train_on_batch(x, y)
    backends.train_step.sync_model_state(model)
    gradients, significant_masks = {}, {}
    for name, weight in index_by_path(model.trainable_weights).items():
        gradient = keras.ops.convert_to_numpy(recorder.get_gradient(weight))
        gradients[name] = compute_sketch(gradient)
        is_significant = np.abs(gradient) >= ROUNDING_FRACTION * np.abs(gradient).mean()
        significant_masks[name] = shared.setdefault(f"mask {name}", is_significant)
    return gradients, significant_masks


def _record_outputs(model: keras.Model, x: Any) -> tuple[dict, dict[int, int], Any]:
    """Returns layer outputs in execution order, each weight's index in it, and the model output."""
    outputs: dict[str, Sketch] = {}
    weight_order: dict[int, int] = {}
    call_counts: collections.Counter[str] = collections.Counter()

    def call_and_record[T](
        name: str, layer: keras.Layer, call: Callable[..., T], *args: object, **kwargs: object
    ) -> T:
        result = call(*args, **kwargs)
        call_counts[name] += 1
        tensors = [item for item in keras.tree.flatten(result) if keras.ops.is_tensor(item)]
        for index, tensor in enumerate(tensors):
            if backends.train_step.is_concrete(tensor):  # RNN cells in JAX's scan are traced.
                backends.train_step.sync_model_state(model)  # PyTorch/XLA defers the layer.
                label = f"{name} (call {call_counts[name]})" if call_counts[name] > 1 else name
                label = f"{label} (output {index})" if len(tensors) > 1 else label
                outputs[label] = compute_sketch(keras.ops.convert_to_numpy(tensor))
        for weight in layer.weights:
            weight_order.setdefault(id(weight), len(outputs))
        return result

    with contextlib.ExitStack() as stack:
        for name, layer in index_by_path(keras_compat.flatten_layers(model)).items():
            wrapper = functools.partial(call_and_record, name, layer, layer.call)
            call = functools.wraps(layer.call)(wrapper)
            stack.enter_context(mock.patch.dict(vars(layer), call=call))
        result = model(x, training=False)
    return outputs, weight_order, result


def _record_steps(
    model: keras.Model, x: Any, y: Any, step_count: int, significant_masks: dict
) -> list[dict]:
    """Returns, for each step, the loss and each weight's displacement from its initial value."""
    weights = index_by_path(model.trainable_weights)

    def sketch_weight(name: str) -> np.ndarray:
        values = keras.ops.convert_to_numpy(weights[name])
        return compute_sketch(values * significant_masks[name])[1]

    start = {name: sketch_weight(name) for name in weights} if step_count else {}
    norms = {name: float(np.linalg.norm(values)) for name, values in start.items()}
    steps = []
    for _ in range(step_count):
        model.reset_metrics()
        loss = model.train_on_batch(x, y, return_dict=True)["loss"]
        backends.train_step.sync_model_state(model)
        displacements = {
            name: (w.shape, sketch_weight(name) - start[name]) for name, w in weights.items()
        }
        loss_sketch = compute_sketch(np.array(loss, "float32"))
        steps.append({"loss": loss_sketch, "weights": displacements, "norms": norms})
    return steps


def build_model_and_batch(job: dict[str, Any], dtype: str) -> list:
    """Returns the model of `job` in compute dtype `dtype`, and its inputs and targets or None."""
    source, policy = job["model"], dtype if dtype == "float32" else f"mixed_{dtype}"
    keras.utils.set_random_seed(SEED)
    if isinstance(source, keras.Model):
        for layer in keras_compat.flatten_layers(source):
            layer.dtype_policy = policy
        result = source
    elif job["is_preset"]:
        overrides = {"num_layers": job["num_layers"]} if job["num_layers"] else {}
        result = from_preset(source, dtype=policy, load_weights=not overrides, **overrides)
    else:
        keras.config.set_dtype_policy(policy)
        result = (source if callable(source) else import_function(source))()
    parts = result if isinstance(result, tuple) else (result,)
    if not (1 <= len(parts) <= 3 and isinstance(parts[0], keras.Model)):
        raise ValueError(
            f"The model function returned a {type(result).__name__}. Return a Keras 3 model, "
            "`(model, x)` or `(model, x, y)`."
        )
    model, *batch = (*parts, None, None)[:3]
    layers = keras_compat.flatten_layers(model, include_self=False) or [model]
    if all(layer.compute_dtype != dtype for layer in layers):
        raise ValueError(f"No layer has compute dtype {dtype}. Omit the layers' `dtype` argument.")
    if job["x"] is not None:
        batch = [job["x"], job["y"]]
    return [model, *keras.tree.map_structure(keras.ops.convert_to_numpy, batch, none_is_leaf=False)]


def generate_random_inputs(model: keras.Model, batch_size: int, length: int) -> Any:
    """Returns a random batch for the model's inputs. `length` replaces unknown dimensions."""
    rng = np.random.default_rng(SEED)
    if isinstance(model, NanochatCausalLM):
        config = model.backbone.architecture
        shape = batch_size, min(length, config.max_sequence_length)
        ids = rng.integers(0, config.vocabulary_size, shape, dtype="int32")
        return {"token_ids": ids, "padding_mask": np.ones(shape, bool)}
    layers = keras_compat.flatten_layers(model)
    input_dims = [x.input_dim for x in layers if isinstance(x, keras.layers.Embedding)]
    first = next((x for x in model.layers if not isinstance(x, keras.layers.InputLayer)), None)
    starts_with_embedding = isinstance(first, keras.layers.Embedding)

    def generate_values(spec: keras.KerasTensor) -> np.ndarray:
        shape = (spec.shape[0] or batch_size, *(size or length for size in spec.shape[1:]))
        if "mask" in spec.name or spec.dtype == "bool":
            return np.ones(shape, spec.dtype)
        # The ids of a first embedding layer are often declared as floats.
        if "int" in spec.dtype or (len(shape) == 2 and starts_with_embedding):
            return rng.integers(0, min(input_dims, default=2), shape, dtype="int32")
        return rng.normal(size=shape).astype("float32")

    try:
        inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    except (AttributeError, ValueError):
        raise ValueError(
            "The model declares no input shapes for a random batch. Return `(model, x)`."
        ) from None
    return keras.tree.map_structure(generate_values, inputs)


def index_by_path[T: (keras.Variable, keras.Layer)](items: list[T]) -> dict[str, T]:
    """Returns weights or layers keyed by path, with a numeric suffix on duplicate paths."""
    counts: collections.Counter[str] = collections.Counter()
    result = {}
    for item in items:
        path = item.path or item.name
        counts[path] += 1
        result[f"{path} #{counts[path]}" if counts[path] > 1 else path] = item
    return result


def randomize_zero_weights(model: keras.Model) -> int:
    """Randomizes all-zero weights, which mask errors in earlier layers. Returns their count."""
    rng = np.random.default_rng(SEED)
    # Includes frozen kernels, and excludes statistics such as a moving variance.
    weights = (w for w in model.weights if (w.trainable or w.ndim > 1) and "float" in w.dtype)
    zero_weights = [w for w in weights if not keras.ops.convert_to_numpy(w).any()]
    for weight in zero_weights:
        weight.assign(np.float32(NOISE_STDDEV) * rng.standard_normal(weight.shape, "float32"))
    return len(zero_weights)


def disable_random_layers(model: keras.Model) -> int:
    """Forces stochastic layers into inference mode, as backend RNGs differ. Returns their count."""
    random_layers = [
        layer
        for layer in keras_compat.flatten_layers(model)
        if keras_compat.has_seed_generator(layer)
        and "training" in inspect.signature(layer.call).parameters
    ]
    for layer in random_layers:
        layer.call = functools.partial(_call_in_inference_mode, layer.call)
    return len(random_layers)


def _call_in_inference_mode[T](call: Callable[..., T], *args: object, **kwargs: object) -> T:
    bound = inspect.signature(call).bind(*args, **kwargs)
    bound.arguments["training"] = False
    return call(*bound.args, **bound.kwargs)
