"""What the host does for each batch: compile the step, run it, retry it and report its result."""

import functools
from typing import Any

import numpy as np

from keras_nanochat import backends
from keras_nanochat.backends import keras_compat
from keras_nanochat.backends.common import Function, StepMemoryError
from keras_nanochat.trainer.state import MIN_SCALE, TrainableModel, get_active_loss_scaler


def make_train_function(lm: TrainableModel, force: bool = False) -> None:
    """Sets the function that Keras's `fit` calls for each batch."""
    if lm.train_function is None or force:
        lm.train_function = functools.partial(run_train_batch, lm, {})


def run_train_batch(lm: TrainableModel, compiled_steps: dict[tuple, Function], *args: Any) -> Any:
    """Runs `step.train_batch` until it fits in memory and, in float16, does not overflow.

    Without loss scaling, this does not wait for the device.
    """
    inputs, targets, sample_weights = keras_compat.get_next_batch(args)
    backend, scaler = backends.train_step, get_active_loss_scaler(lm)
    key = targets.shape, scaler is None, keras_compat.get_trainable_paths(lm)
    scale = scaler.scale if scaler else 1.0
    while True:
        scale_input = {"loss_scale": np.float32(scale)} if scaler else {}
        batch = inputs | scale_input, targets, sample_weights
        try:
            state = backend.get_state(lm)
            if key not in compiled_steps:
                _check_trainable_weights(lm)
                compiled_steps[key] = backend.compile_train_step(lm, state, batch)
            logs, state = compiled_steps[key](state, batch)
        except StepMemoryError as error:
            lm.planner.reduce_memory(targets.shape, str(error))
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
