"""Keras's `fit` and `evaluate` for a language model, and the datasets that their loops read.

They call `keras.Model`'s methods directly, because keras-hub's map the preprocessor over all data,
truncate long texts and reject generators.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_nanochat import backends
from keras_nanochat.config.recipe import Schedule
from keras_nanochat.data import dataset as datasets
from keras_nanochat.data.dataset import BatchDataset, DatasetState, TrainingBatch
from keras_nanochat.data.input_adapters import InputAdapter, split_validation
from keras_nanochat.data.input_checks import unpack_validation_data
from keras_nanochat.optimizer.muon_adamw import MuonAdamW
from keras_nanochat.trainer.dispatcher import flatten_callbacks
from keras_nanochat.trainer.loop import open_epoch_loop
from keras_nanochat.trainer.state import TrainableModel
from keras_nanochat.utils.integers import check_range, round_up
from keras_nanochat.utils.logging import logger

MAX_WARMUP_FRACTION = 0.1  # keeps a short `fit` from spending all its steps on warmup
NOT_COMPILED_MESSAGE = "You must call `compile()` with an optimizer before training this model."

type Results = float | list[float] | dict[str, float]


class ShardedDataset(BatchDataset):
    """This process's shard of each batch of `source`, padded with masked sequences.

    Padding makes a batch divisible among replicas, and keeps a short one from causing a compile.

    Attributes:
        global_shape: The shape of a padded batch over all processes.
        batch_tokens: The tokens in an unpadded batch over all processes.
    """

    def __init__(self, source: BatchDataset, adapter: InputAdapter) -> None:
        self.source, self.steps_per_epoch = source, adapter.steps or source.steps_per_epoch
        if source.steps_per_epoch and not adapter.repeat:
            self.steps_per_epoch = min(self.steps_per_epoch, source.steps_per_epoch)
        self.on_policy, self.is_chat_data = source.on_policy, source.is_chat_data
        self.local_streams = source.local_streams
        self._shard_index, self._process_count = backends.distributed.get_data_shard()
        self._replica_count = backends.sharding.get_replica_count()
        batch_size, sequence_length = source.batch_shape
        local_size = -(-batch_size // self._process_count) if source.is_replicated else batch_size
        global_size = local_size * self._process_count
        self.batch_shape = local_size, sequence_length
        self.global_shape = round_up(global_size, self._replica_count), sequence_length
        self.batch_tokens = global_size * sequence_length

    def iterate_batches(
        self, start_step: int = 0, state: DatasetState | None = None
    ) -> Iterator[TrainingBatch]:
        index, process_count = self._shard_index, self._process_count
        local_replica_count = max(1, self._replica_count // process_count)
        # An on-policy source selects its batch sizes from a few buckets.
        min_batch_size = 0 if self.on_policy else self.batch_shape[0]
        for batch in self.source.iterate_batches(start_step, state):
            if self.on_policy:  # Samples can differ between devices by rounding.
                batch = backends.distributed.broadcast_object(batch)
            if self.source.is_replicated:
                batch = datasets.pad_batch(batch, round_up(len(batch[1]), self._replica_count))
                batch = keras.tree.map_structure(lambda x: np.split(x, process_count)[index], batch)
            batch_size = round_up(max(len(batch[1]), min_batch_size), local_replica_count)
            yield datasets.pad_batch(batch, batch_size)

    def seek_batches(self, step: int) -> Iterator[TrainingBatch]:
        """Yields the batches from index `step`, without a saved state."""
        if not (step and self.local_streams):
            return self.iterate_batches(step)
        try:
            return self.iterate_batches(step, self.get_state(step))
        except KeyError:  # Only an earlier `fit` that ended near `step` leaves its state.
            return itertools.islice(self.iterate_batches(), step, None)

    def get_state(self, step: int) -> DatasetState:
        return self.source.get_state(step)

    def get_resume_config(self) -> Mapping[str, object]:
        return self.source.get_resume_config()


class ValidationDataset(keras.utils.PyDataset):
    """Restarts `dataset` for each validation. `cache_batches` is for data that is readable once."""

    def __init__(self, dataset: BatchDataset, cache_batches: bool = False) -> None:
        super().__init__()
        self._step_count = dataset.steps_per_epoch
        self._make_iterator: Callable[[], Iterator[TrainingBatch]] = dataset.iterate_batches
        if cache_batches:
            batches = list(itertools.islice(dataset.iterate_batches(), self._step_count))
            self._make_iterator = batches.__iter__

    def __len__(self) -> int:
        return self._step_count

    def __getitem__(self, index: int) -> TrainingBatch:
        if index == 0:
            self._iterator = self._make_iterator()
        return next(self._iterator)


def build_dataset(adapter: InputAdapter, *data: object) -> ShardedDataset:
    """Returns the batches of `data`, which is `x` and optionally `y` and `sample_weight`."""
    return ShardedDataset(adapter(*data), adapter)


def fit_model(
    lm: TrainableModel,
    x: object = None,
    y: object = None,
    batch_size: int | None = None,
    epochs: int = 1,
    *,
    sample_weight: object = None,
    steps_per_epoch: int | None = None,
    initial_epoch: int = 0,
    shuffle: bool = True,
    seed: int = 0,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    validation_data: object = None,
    validation_split: float = 0.0,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Container[int] = 1,
    class_weight: Mapping[int, float] | None = None,
    verbose: int | str | None = "auto",
) -> keras.callbacks.History:
    """Trains the model, with one optimizer step per batch.

    The default optimizer starts a schedule that spans this call: the pretraining schedule for
    untrained weights, and the fine-tuning schedule otherwise. Arguments that are not listed are
    those of `keras.Model.fit`.

    Args:
        x: Texts, conversations or token ids, or a generator or dataset of them. Texts and
            conversations are packed into sequences. Texts are never truncated. In a conversation,
            only the assistant's tokens are targets.
        y: Target ids, with -1 for a masked target. Defaults to the next tokens.
        batch_size: Sequences per step, after packing.
        sample_weight: One loss weight per text, sequence or token.
        steps_per_epoch: Required for infinite data.
        seed: The seed for shuffling.
        verbose: As in Keras. None logs the execution plan, and shows no progress bar.

    Returns:
        A `keras.callbacks.History`.

    Example:
    ```python
    lm = kn.from_preset()
    history = lm.fit(["The quick brown fox jumps over the lazy dog."], epochs=2)
    ```
    """
    _reject_class_weight(class_weight)
    for name, value in (("epochs", epochs), ("initial_epoch", initial_epoch)):
        check_range(name, value, 0, integer=True)
    callbacks, data = flatten_callbacks(callbacks), (x, y, sample_weight)
    if validation_split and validation_data is None:
        data, validation_data = split_validation(data, validation_split)
    adapter = InputAdapter(lm, batch_size, steps_per_epoch, "steps_per_epoch", repeat=True)
    adapter = dataclasses.replace(
        adapter, seed=seed if shuffle else None, first_epoch=initial_epoch
    )
    dataset = lm._build_dataset(adapter, *data)
    options: dict[str, Any] = {"validation_freq": validation_freq}
    if validation_data is not None:
        parts = unpack_validation_data(validation_data)
        validation_batch_size = validation_batch_size or batch_size
        adapter = InputAdapter(lm, validation_batch_size, validation_steps, "validation_steps")
        validation, is_iterator = lm._build_dataset(adapter, *parts), isinstance(parts[0], Iterator)
        options["validation_data"] = ValidationDataset(validation, is_iterator)
    if not lm.compiled:
        raise ValueError(NOT_COMPILED_MESSAGE)
    lm._prepare_fit(dataset, initial_epoch, epochs, verbose)
    with open_epoch_loop(lm, dataset, callbacks, initial_epoch, epochs, verbose) as keras_calls:
        for arguments in keras_calls:
            keras.Model.fit(lm, **arguments, **options)
    return lm.history


def prepare_fit(
    lm: TrainableModel, dataset: ShardedDataset, initial_epoch: int, epochs: int, verbose: object
) -> None:
    """Selects the execution plan, builds the optimizer and starts its schedule."""
    total_steps, start_step = (n * dataset.steps_per_epoch for n in (epochs, initial_epoch))
    token_count = dataset.batch_tokens * (total_steps - start_step)
    if lm.planner.plan_run(token_count, is_masked=dataset.is_chat_data):
        lm.train_function = None
    _prepare_training(lm, dataset.global_shape)
    if verbose != 0:
        logger.info(lm.planner.describe_plan(dataset.global_shape))
    _start_schedule(lm, dataset.batch_tokens, total_steps, start_step)
    lm.trainer_state.has_constant_schedule = False
    lm.is_chat_model = lm.is_chat_model or dataset.is_chat_data


def evaluate_model(
    lm: TrainableModel,
    x: object = None,
    y: object = None,
    batch_size: int | None = None,
    *,
    sample_weight: object = None,
    steps: int | None = None,
    **kwargs: Any,
) -> Results:
    """Computes the mean loss over unmasked tokens.

    Args:
        x: Any data that `fit` accepts, with `y`, `batch_size` and `sample_weight` as in `fit`.
        steps: The number of batches. Required for infinite data.
        **kwargs: Other arguments of `keras.Model.evaluate`.

    Returns:
        The loss in nats per token, followed by any compiled metrics.

    Example:
    ```python
    loss = kn.from_preset().evaluate(["The quick brown fox jumps over the lazy dog."])
    ```
    """
    if not isinstance(x, ValidationDataset):
        adapter = InputAdapter(lm, batch_size, steps)
        x = ValidationDataset(lm._build_dataset(adapter, x, y, sample_weight))
    return keras.Model.evaluate(lm, x, **kwargs)


def train_on_batch(
    lm: TrainableModel, x: object, y: object = None, sample_weight: object = None, **kwargs: Any
) -> Results:
    """Runs one training step. The default optimizer's learning rates do not decay."""
    _reject_class_weight(kwargs.get("class_weight"))
    dataset = build_dataset(InputAdapter(lm, single_batch=True), x, y, sample_weight)
    if not (lm.compiled and lm.trainer_state.has_constant_schedule):
        _prepare_training(lm, dataset.global_shape)
        _start_schedule(lm, math.prod(dataset.batch_shape), None, 0)
        lm.trainer_state.has_constant_schedule = True
    return keras.Model.train_on_batch(lm, *next(dataset.iterate_batches()), **kwargs)


def test_on_batch(
    lm: TrainableModel, x: object, y: object = None, sample_weight: object = None, **kwargs: Any
) -> Results:
    """Returns the loss of one batch."""
    dataset = build_dataset(InputAdapter(lm, single_batch=True), x, y, sample_weight)
    return keras.Model.test_on_batch(lm, *next(dataset.iterate_batches()), **kwargs)


def _reject_class_weight(class_weight: Mapping[int, float] | None) -> None:
    if class_weight is not None:
        raise ValueError("class_weight is not supported. Pass a sample_weight for each token.")


def _prepare_training(lm: TrainableModel, global_shape: tuple[int, int]) -> None:
    """Checks that `lm` can train on batches of `global_shape`, and builds its optimizer."""
    if not lm.compiled or lm.optimizer is None:
        raise ValueError(NOT_COMPILED_MESSAGE)
    if not lm.trainable_weights:
        raise ValueError("No weight of this model is trainable. Unfreeze some, or enable LoRA.")
    if lm.backbone.get_int8_paths() and not lm.backbone.get_lora_layers():
        raise ValueError(
            "An int8 model's matrices cannot be trained. Train before `quantize`, or call "
            "`lm.backbone.enable_lora(rank)`."
        )
    lm.backbone.check_distribution()
    lm.get_execution_plan(global_shape)  # raises if the options do not suit this shape
    if isinstance(lm.optimizer, MuonAdamW):
        lm.optimizer.inherit_recipe(lm.recipe)  # `lm.recipe` may have been set after `compile`.
    if not lm.optimizer.built:
        lm.optimizer.build(lm.trainable_weights)


def _start_schedule(
    lm: TrainableModel, batch_tokens: int, total_steps: int | None, start_step: int
) -> None:
    """Starts the schedule of `MuonAdamW`. `total_steps` is None if it is unknown."""
    optimizer, architecture = lm.optimizer, lm.backbone.architecture
    if not isinstance(optimizer, MuonAdamW):
        return
    batches_per_update = optimizer.gradient_accumulation_steps or 1
    steps = Schedule().steps if total_steps is None else max(1, total_steps // batches_per_update)
    batch_tokens, start_step = batch_tokens * batches_per_update, start_step // batches_per_update
    if start_step and optimizer.schedule.steps == steps:
        schedule = optimizer.schedule  # `initial_epoch` continues a run of the same length.
    elif optimizer.fixed_schedule:
        schedule = Schedule(**optimizer.fixed_schedule)
        if total_steps and steps > schedule.steps and not schedule.final_lr_frac:
            raise ValueError(
                f"The optimizer's schedule decays to 0 after {schedule.steps} steps, and this call "
                f"has {steps}. Call `compile` with a longer schedule, or without one."
            )
    elif lm.backbone.is_untrained():
        schedule = lm.recipe.build_pretraining_schedule(architecture, batch_tokens, steps)
        warmup_steps = min(schedule.warmup_steps, math.ceil(MAX_WARMUP_FRACTION * steps))
        schedule = schedule._replace(warmup_steps=warmup_steps)
    else:
        schedule = lm.recipe.build_finetuning_schedule(architecture, batch_tokens, steps)
    # As upstream: float16 has too little range for the orthogonalization.
    is_bfloat16 = lm.planner.select_dtype()[0] == "bfloat16"
    optimizer.start(schedule, start_step, matmul_dtype="bfloat16" if is_bfloat16 else "float32")
