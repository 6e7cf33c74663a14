"""`fit` for a converted module: the package's loop and callbacks, around a generic step."""

import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from torch.utils import _pytree as pytree

from keras_nanochat.backends import keras_compat
from keras_nanochat.backends.common import call_directly
from keras_nanochat.backends.jax import sharding, train_step
from keras_nanochat.data.dataset import BatchDataset, DatasetState, TrainingBatch, pad_batch
from keras_nanochat.data.input_adapters import DEFAULT_BATCH_SIZE, IteratorDataset
from keras_nanochat.data.input_checks import get_dataset_length, peek_epochs
from keras_nanochat.trainer import loop, step
from keras_nanochat.trainer.dispatcher import flatten_callbacks
from keras_nanochat.trainer.fit import ValidationDataset
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.integers import check_range, round_up

if TYPE_CHECKING:
    from keras_nanochat.portability.conversion.model import ConvertedModel


def train_batch(model: "ConvertedModel", batch: tuple) -> dict[str, jax.Array]:
    """Runs one training step. If the loss or a gradient is not finite, no variable changes."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    trainable, others, optimizer_state, metrics = train_step.get_state(model)
    gradients, (loss, outputs, new_others, _) = jax.grad(
        model.compute_loss_and_updates, has_aux=True
    )(trainable, others, metrics, x, y, sample_weight, True, optimizer_state)
    is_finite, optimizer = step.are_finite(loss, *gradients), model.optimizer
    logs = {"learning_rate": step.get_learning_rate(optimizer)}
    for variable, new_value in zip(model.non_trainable_variables, new_others, strict=True):
        variable.assign(jnp.where(is_finite, new_value, variable.value))
    weights = model.trainable_variables
    train_step.apply_gradients_if(is_finite, optimizer, gradients, weights, call_directly)
    model.metrics[0].update_state(loss, sample_weight=len(jax.tree.leaves(x)[0]))
    logs |= model.compute_metrics(x, y, outputs, sample_weight)
    return logs | {"loss": jnp.where(is_finite, loss, jnp.nan)}


def make_train_function(model: "ConvertedModel", force: bool = False) -> None:
    """Sets the function that Keras's loop calls for each batch. It does not wait for the device."""
    compiled_steps = {}

    def run_batch(*args: Any) -> Any:
        batch, state = keras_compat.get_next_batch(args), train_step.get_state(model)
        key = str(jax.tree.map(jax.typeof, batch)), keras_compat.get_trainable_paths(model)
        if key not in compiled_steps:
            compiled_steps[key] = train_step.compile_train_step(model, state, batch)
        logs, state = compiled_steps[key](state, batch)
        train_step.set_state(model, state)
        record = {"loss": logs["loss"], "learning_rate": logs.pop("learning_rate")}
        if dispatcher := model.trainer_state.dispatcher:
            dispatcher.enqueue_result(record)
        return keras_compat.pack_batch_result(logs, args)

    if model.train_function is None or force:
        model.train_function = run_batch


def fit_model(
    model: "ConvertedModel",
    x: Any,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    *,
    sample_weight: Any = None,
    steps_per_epoch: int | None = None,
    initial_epoch: int = 0,
    shuffle: bool = True,
    seed: int = 0,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    validation_data: Any = None,
    validation_steps: int | None = None,
    verbose: int | str = "auto",
    **options: Any,
) -> keras.callbacks.History:
    """Trains the model. Arguments that are not listed are those of `keras.Model.fit`.

    Args:
        x: Arrays or tensors in the structure of `example_inputs`, an iterable of batches, or
            `kn.data.pretraining(...)`. With a compiled loss, a batch is `(inputs, targets)`.
        y: The targets of arrays. Without a compiled loss, they are the module's last argument.
        steps_per_epoch: Required for data without a length.
        seed: The seed for shuffling arrays.
    """
    if not model.compiled:
        raise ValueError("You must call `compile()` with an optimizer before training this model.")
    data = x, y, sample_weight
    dataset = ModuleDataset(model, data, batch_size, steps_per_epoch, seed if shuffle else None)
    if validation_data is not None:
        data = validation_data if isinstance(validation_data, tuple) else (validation_data,)
        validation = ModuleDataset(model, data, batch_size, validation_steps)
        options["validation_data"] = ValidationDataset(validation, isinstance(data[0], Iterator))
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    arguments = flatten_callbacks(callbacks), initial_epoch, epochs, verbose
    with loop.open_epoch_loop(model, dataset, *arguments) as calls:
        for call in calls:
            keras.Model.fit(model, **call, **options)
    return model.history


def evaluate_model(
    model: "ConvertedModel", x: Any, y: Any = None, batch_size: int | None = None, **kwargs: Any
) -> Any:
    """Returns the mean loss, and any compiled metrics, for any data that `fit` accepts."""
    data, steps = (x, y, kwargs.pop("sample_weight", None)), kwargs.pop("steps", None)
    if not isinstance(x, ValidationDataset):
        x = ValidationDataset(ModuleDataset(model, data, batch_size, steps))
    return keras.Model.evaluate(model, x, **kwargs)


class ModuleDataset(BatchDataset):
    """The data arguments of `fit`, as a deterministic series of Keras batches of arrays."""

    def __init__(
        self, model: Any, data: tuple, batch_size: int | None, steps: int | None, seed: Any = None
    ) -> None:
        for name, value in (("batch_size", batch_size), ("The step count", steps)):
            check_range(name, 1 if value is None else value, 1, integer=True)
        self.model, self.source = model, data[0]
        if hasattr(data[0], "shape") or isinstance(data[0], tuple | Mapping):
            arrays = model.convert_inputs(data[0]), *jax.tree.map(np.asarray, data[1:])
            self.source = _split_arrays(arrays, batch_size or DEFAULT_BATCH_SIZE, seed)
        elif any(part is not None for part in data[1:]):
            raise ValueError("With `y`, `x` must be an array, or a tuple or dictionary of arrays.")
        elif not hasattr(data[0], "iterate_batches"):
            self.source = self._repeat_batches(data[0])
        self.steps_per_epoch = steps or self.source.steps_per_epoch
        if not self.steps_per_epoch:
            raise ValueError("The data has no length. Pass `steps_per_epoch`, or `steps`.")
        self.batch_shape, self.local_streams = self.source.batch_shape, self.source.local_streams
        self.batch_tokens = math.prod(self.batch_shape)
        self.get_state = self.source.get_state  # type: ignore[method-assign]

    def get_resume_config(self) -> Mapping[str, object]:
        return self.source.get_resume_config()

    def iterate_batches(self, start_step: int = 0, state: DatasetState | None = None) -> Iterator:
        return map(self._convert_batch, self.source.iterate_batches(start_step, state))

    def seek_batches(self, step: int) -> Iterator:
        """Yields the batches from index `step`, without a saved state."""
        return itertools.islice(self.iterate_batches(), step, None)

    def _repeat_batches(self, batches: Any) -> IteratorDataset:
        first_batch, epochs = peek_epochs(batches, "steps_per_epoch", repeat=True)
        known_batches = batches if isinstance(batches, list) else [first_batch]
        length = get_dataset_length(batches) or 0
        return _build_source(
            lambda: itertools.chain.from_iterable(epochs()),
            length if length < sys.maxsize else 0,
            [self._convert_batch(batch) for batch in known_batches],
        )

    def _convert_batch(self, batch: Any) -> tuple:
        """Returns `(inputs,)` if the module computes its own loss, and else `(inputs, y, ...)`."""
        x, *others = batch if isinstance(batch, tuple | list) else (batch,)
        if isinstance(x, Mapping) and set(x) == {"token_ids", "padding_mask"}:
            return _convert_token_batch(self.model, batch)
        if self.model.loss is None:
            others = [part for part in others if part is not None]
            x, others = (*(x if isinstance(x, tuple) else (x,)), *others) if others else x, []
        x = self.model.convert_inputs(dict(x) if isinstance(x, Mapping) else x)
        return x, *jax.tree.map(np.asarray, others)


def _convert_token_batch(model: "ConvertedModel", batch: TrainingBatch) -> tuple:
    """Passes a batch of `kn.data` in the structure of `example_inputs`, whose first is the ids."""
    x, y, weights = pad_batch(batch, round_up(len(batch[1]), sharding.get_replica_count()))
    ids, ignore_index = x["token_ids"], model.example_graph.ignore_index
    # transformers shifts the labels itself.
    named_arrays: dict = {"input_ids": ids, "attention_mask": x["padding_mask"].astype("int32")}
    named_arrays["labels"] = np.where(x["padding_mask"], ids, ignore_index)
    remaining = iter([ids, np.where(weights != 0, y, ignore_index)])

    def select_array(path: tuple, value: Any) -> np.ndarray | None:
        name = getattr(path[-1], "key", "") if path else ""
        if not hasattr(value, "shape"):
            return None
        if (array := named_arrays.get(name, next(remaining, None))) is None:
            raise ValueError(f"kn.data has ids and targets, and no input {pytree.keystr(path)}.")
        return array

    inputs = pytree.tree_map_with_path(select_array, model.example_inputs)
    # A Keras loss divides by all positions, so this makes it the mean over unmasked ones.
    return (inputs,) if model.loss is None else (inputs, y, weights / (weights.mean() or 1))


def _split_arrays(arrays: tuple, batch_size: int, seed: int | None) -> IteratorDataset:
    if len(row_counts := {len(x) for x in jax.tree.leaves(arrays)}) != 1:
        raise ValueError(f"The arrays must have one number of rows, and have {sorted(row_counts)}.")
    row_count, replica_count = row_counts.pop(), sharding.get_replica_count()
    if batch_size % replica_count or row_count % replica_count:
        raise ValueError(
            f"batch_size={batch_size} and the {row_count} rows must be multiples of the mesh's "
            f"{replica_count} replicas."
        )

    def iterate_batches() -> Iterator[tuple]:
        rng = np.random.default_rng(seed)
        while True:
            order = np.arange(row_count) if seed is None else rng.permutation(row_count)
            for rows in np.split(order, range(batch_size, row_count, batch_size)):
                yield jax.tree.map(operator.itemgetter(rows), arrays)

    step_count = math.ceil(row_count / batch_size)
    return _build_source(iterate_batches, step_count, [next(iterate_batches()), arrays])


def _build_source(make_iterator: Callable, step_count: int, samples: list) -> IteratorDataset:
    """`samples` identify the data when a run resumes. The first is a batch."""
    arrays = jax.tree.leaves(samples)

    def compute_config() -> dict[str, object]:
        contents = (x.tobytes() for x in arrays if jax.process_count() == 1)
        return {"batch shape": arrays[0].shape, "data": compute_fingerprint(contents)}

    return IteratorDataset(make_iterator, step_count, arrays[0].shape[:2], compute_config)
