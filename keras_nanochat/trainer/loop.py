"""The host's side of training: the loop over epochs, and each batch's compilation and retries."""

import contextlib
import functools
import itertools
import signal
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_nanochat import backends
from keras_nanochat.backends import keras_compat
from keras_nanochat.backends.common import Function, StepMemoryError
from keras_nanochat.data.dataset import BatchDataset
from keras_nanochat.trainer.dispatcher import FitCallbackList, StepDispatcher, StopFit, defer_signal
from keras_nanochat.trainer.state import MIN_SCALE, TrainableModel, get_active_loss_scaler


def make_train_function(lm: TrainableModel, force: bool = False) -> None:
    """Sets the function that Keras's `fit` calls for each batch."""
    if lm.train_function is None or force:
        lm.train_function = functools.partial(run_train_batch, lm, {})


def make_test_function(lm: TrainableModel, force: bool = False) -> None:
    """Sets the function that Keras's `evaluate` calls for each batch."""
    if lm.test_function is None or force:
        lm.test_function = backends.train_step.make_test_function(lm)


def run_train_batch(lm: TrainableModel, compiled_steps: dict[tuple, Function], *args: Any) -> Any:
    """Runs `step.train_batch` until it fits in memory and, in float16, does not overflow.

    Without loss scaling, this does not wait for the device.
    """
    batch = keras_compat.get_next_batch(args)
    backend, scaler = backends.train_step, get_active_loss_scaler(lm)
    specs = tuple(x if x is None else (x.shape, x.dtype) for x in keras.tree.flatten(batch))
    key = specs, scaler is None, keras_compat.get_trainable_paths(lm)
    scale = scaler.scale if scaler else 1.0
    while True:
        if scaler:
            batch = batch[0] | {"loss_scale": np.float32(scale)}, *batch[1:]
        try:
            state = backend.get_state(lm)
            if key not in compiled_steps:
                _check_trainable_weights(lm)
                compiled_steps[key] = backend.compile_train_step(lm, state, batch)
            logs, state = compiled_steps[key](state, batch)
        except StepMemoryError as error:
            if not hasattr(lm, "planner"):  # A converted model has no micro-batches.
                fix = "Reduce the batch size, and set the optimizer's gradient_accumulation_steps."
                raise MemoryError(f"The step {error}. {fix}") from error
            lm.planner.reduce_memory(batch[1].shape, str(error))
            continue
        backend.set_state(lm, state)
        has_overflow = bool(logs.pop("overflow", False))
        if not has_overflow or scale <= MIN_SCALE:  # At MIN_SCALE, the scale is not the cause.
            break
        scale /= 2

    record = {"loss": logs["loss"], "learning_rate": logs.pop("learning_rate")}
    if scaler and not has_overflow:
        scaler.record_finite_step(scale)
        record["loss_scale"] = scale
    if dispatcher := lm.trainer_state.dispatcher:
        dispatcher.enqueue_result(record)
    return keras_compat.pack_batch_result(logs, args)


def _check_trainable_weights(lm: TrainableModel) -> None:
    """Raises ValueError for a weight that was unfrozen or added after the optimizer was built."""
    optimized_paths = {weight.path for weight in keras_compat.get_trainable_variables(lm.optimizer)}
    if new_paths := set(keras_compat.get_trainable_paths(lm)) - optimized_paths:
        raise ValueError(
            f"{min(new_paths)} became trainable after the optimizer was built. Call `compile()`. "
            "To unfreeze a layer during `fit`, freeze it in a callback's `on_train_begin`."
        )


@contextlib.contextmanager
def open_epoch_loop(
    lm: TrainableModel,
    dataset: Any,
    callbacks: list[keras.callbacks.Callback],
    initial_epoch: int,
    epochs: int,
    verbose: int | str | None,
) -> Iterator[Iterator[dict[str, Any]]]:
    """Starts the callbacks, and yields the arguments for each call of `keras.Model.fit`.

    The calls continue from any step that a callback restores.
    """
    total_steps, start_step = (n * dataset.steps_per_epoch for n in (epochs, initial_epoch))
    dispatcher = StepDispatcher(callbacks, start_step, dataset.batch_tokens)
    params = {"verbose": verbose, "epochs": epochs, "steps": dataset.steps_per_epoch}
    callback_list = FitCallbackList([dispatcher, *callbacks], True, bool(verbose), lm, **params)

    def iterate_calls(batches: Iterator) -> Iterator[dict[str, Any]]:
        options = {"callbacks": callback_list, "shuffle": False}
        for start, end, step_count in _iterate_epoch_ranges(dispatcher.step, dataset, epochs):
            if lm.stop_training:
                return
            callback_list.set_params(params | {"steps": step_count})
            x = dispatcher.read_batches(itertools.islice(batches, (end - start) * step_count))
            yield dict(options, x=x, initial_epoch=start, epochs=end, steps_per_epoch=step_count)

    with contextlib.ExitStack() as stack:
        # On JAX, a step consumes the weights, so an interrupt must wait for the new values.
        stack.enter_context(defer_signal(signal.SIGINT, dispatcher.request_interrupt))
        stack.callback(setattr, lm.trainer_state, "dispatcher", None)
        lm.trainer_state.dispatcher, lm.stop_training = dispatcher, False
        position = dispatcher.begin_fit(dataset, total_steps, stack)
        callback_list.begin_training()
        restored_step = keras_compat.pop_restored_epoch(lm) * dataset.steps_per_epoch
        dispatcher.step = step = max(dispatcher.step, restored_step)
        if position is not None and position[0] == step:
            batches = dataset.iterate_batches(*position)
        else:
            batches = dataset.seek_batches(step)
        with keras_compat.defer_ema_overwrite(lm), contextlib.suppress(StopFit):
            yield iterate_calls(batches)
        callback_list.end_training()


def _iterate_epoch_ranges(
    start_step: int, dataset: BatchDataset, epochs: int
) -> Iterator[tuple[int, int, int]]:
    """Yields `(initial_epoch, epochs, steps_per_epoch)`, because Keras cannot start mid-epoch."""
    steps_per_epoch = dataset.steps_per_epoch
    if dataset.on_policy:  # Keras prefetches batches, unless a call has only one.
        for step_index in range(start_step, epochs * steps_per_epoch):
            yield step_index // steps_per_epoch, step_index // steps_per_epoch + 1, 1
        return
    epoch, step_in_epoch = divmod(start_step, steps_per_epoch)
    if step_in_epoch:
        yield epoch, epoch + 1, steps_per_epoch - step_in_epoch
        epoch += 1
    if epoch < epochs:
        yield epoch, epochs, steps_per_epoch
