"""A converted module's training step, and the conversion of `fit`'s data to its inputs."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from torch.utils import _pytree as pytree

from keras_nanochat.backends.common import call_directly
from keras_nanochat.backends.jax import sharding, train_step
from keras_nanochat.data.dataset import BatchDataset, DatasetState, TrainingBatch, pad_batch
from keras_nanochat.data.input_adapters import InputAdapter
from keras_nanochat.trainer import step
from keras_nanochat.trainer.fit import ShardedDataset
from keras_nanochat.utils.integers import round_up


def train_batch(model: keras.Model, batch: tuple) -> dict[str, jax.Array]:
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


class ModuleAdapter(InputAdapter):
    """Accepts arrays in the structure of `example_inputs`, an iterable of batches, or `kn.data`."""

    lm: Any

    def __call__(self, x: Any, y: object = None, sample_weight: object = None) -> BatchDataset:
        if hasattr(x, "shape") or isinstance(x, tuple | Mapping):
            arrays = self._read_batch((x, y, sample_weight))
            if len(row_counts := sorted({len(array) for array in jax.tree.leaves(arrays)})) != 1:
                raise ValueError(f"The arrays must have one row count, and have {row_counts}.")
            return self._adapt_arrays(arrays)
        if y is not None or sample_weight is not None:
            raise ValueError("With `y`, `x` must be an array, or a tuple or dictionary of arrays.")
        if not hasattr(x, "iterate_batches"):
            return self._adapt_iterable(x)
        if not (self.steps or x.steps_per_epoch):
            raise self._make_infinite_data_error()
        return x

    def _classify_element(self, element: object) -> str:
        return "batch"

    def _read_batch(self, element: Any) -> Any:
        """Returns `(inputs,)` if the module computes its own loss, and else `(inputs, y, ...)`."""
        x, *others = element if isinstance(element, tuple | list) else (element,)
        if isinstance(x, Mapping) and set(x) == {"token_ids", "padding_mask"}:
            return _convert_token_batch(self.lm, element)
        if self.lm.loss is None:
            others = [part for part in others if part is not None]
            x, others = (*(x if isinstance(x, tuple) else (x,)), *others) if others else x, []
        x = self.lm.convert_inputs(dict(x) if isinstance(x, Mapping) else x)
        row_count, replica_count = len(jax.tree.leaves(x)[0]), sharding.get_replica_count()
        if row_count % replica_count:
            raise ValueError(
                f"The data or one of its batches has {row_count} rows. Use a multiple of the "
                f"mesh's {replica_count} replicas."
            )
        return x, *jax.tree.map(np.asarray, others)


class ModuleDataset(ShardedDataset):
    """A module's batches. Only those of `kn.data` are padded, because others have no mask."""

    def __init__(self, adapter: InputAdapter, *data: object) -> None:
        self.adapter = ModuleAdapter(**vars(adapter))
        super().__init__(self.adapter(*data), adapter)

    def iterate_batches(self, start_step: int = 0, state: DatasetState | None = None) -> Iterator:
        return map(self.adapter._read_batch, self.source.iterate_batches(start_step, state))


def _convert_token_batch(model: keras.Model, batch: TrainingBatch) -> tuple:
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
