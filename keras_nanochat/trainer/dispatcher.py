"""Delivery of step results to callbacks without blocking the device."""

import collections
import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_nanochat import backends
from keras_nanochat.backends import Tensor
from keras_nanochat.data.dataset import BatchDataset, DatasetState


class UpdateCallback(keras.callbacks.Callback):
    """Base class of callbacks that receive every step's result, in order and on the main thread.

    Keras's `on_train_batch_end` either blocks the device or runs on an unordered thread pool.

    Example:
    ```python
    class PrintLoss(kn.UpdateCallback):
        def on_update(self, record, paused):
            print(record["step"], record["loss"])


    kn.from_preset().fit(["The quick brown fox."], callbacks=[PrintLoss()], verbose=0)
    ```
    """

    def on_fit_begin(self, lm: keras.Model, feed: BatchDataset, steps: int) -> int:
        """Runs before the first training step.

        Args:
            lm: The model.
            feed: The training dataset.
            steps: The total number of steps.

        Returns:
            The number of completed steps that this callback restored.
        """
        return 0

    def get_dataset_position(self) -> tuple[int, DatasetState] | None:
        """Returns the arguments of `feed.iterate_batches` if `on_fit_begin` restored a run."""
        return None

    def on_fit_end(self) -> None:
        """Runs when `fit` ends, even after an exception, unlike Keras's `on_train_end`."""

    def on_data_error(self, step: int) -> None:
        """Runs before `fit` raises an error of its dataset, when `step` steps are complete."""

    def pauses_at(self, step: int) -> bool:
        """Returns whether `on_update` needs the model's variables as they are after `step`."""
        return False

    def on_update(self, record: dict[str, Any], paused: bool) -> None:
        """Receives the result of one step.

        Args:
            record: Has `step` (from 1), `loss`, `learning_rate` (with `MuonAdamW`, Muon's scheduled
                rate), `tokens_per_second`, and in float16 `loss_scale`. Callbacks may add keys.
            paused: Whether `pauses_at` returned True. If not, the model may be one step ahead.
        """


class StopFit(Exception):
    """Raised by `UpdateCallback.on_update` to end `fit` immediately, without an error."""


class StepDispatcher(keras.callbacks.Callback):
    """Passes step results to each `UpdateCallback`, and raises on a non-finite loss."""

    def __init__(self, callbacks: Sequence[object], step: int, batch_tokens: int) -> None:
        super().__init__()
        self.step, self.batch_tokens = step, batch_tokens
        self.update_callbacks = [c for c in callbacks if isinstance(c, UpdateCallback)]
        self.interrupted = False
        self._raises_on_nan = not _has_instance(callbacks, keras.callbacks.TerminateOnNaN)
        self._has_tensorboard = _has_instance(callbacks, keras.callbacks.TensorBoard)
        self._learning_rate: float | None = None  # of the latest record
        self._pending: collections.deque[tuple[int, dict[str, Tensor]]] = collections.deque()
        self._has_polled_callbacks = True  # whether `pauses_at` was called for the latest step
        # An accelerator computes the next step while the host waits for this loss.
        self._lag = int(backends.devices.get_device_info().platform != "cpu")

    def begin_fit(
        self, dataset: BatchDataset, total_steps: int, stack: contextlib.ExitStack
    ) -> tuple[int, DatasetState] | None:
        """Starts the callbacks, which `stack` ends. Returns any position that they restored."""
        position = None
        for callback in self.update_callbacks:
            stack.callback(callback.on_fit_end)
            self.step = max(self.step, callback.on_fit_begin(self.model, dataset, total_steps))
            position = callback.get_dataset_position() or position
        return position

    def read_batches(self, batches: Iterator) -> Iterator:
        """Yields `batches`. If reading one fails, the callbacks first get every completed step."""
        try:
            yield from batches
        except Exception:
            self._dispatch_records(0)
            for callback in self.update_callbacks:
                callback.on_data_error(self.step)
            raise

    def enqueue_result(self, values: dict[str, Tensor]) -> None:
        """Records that a step was dispatched to the device."""
        self.step, self._has_polled_callbacks = self.step + 1, False
        self._pending.append((self.step, values))

    def request_interrupt(self, signal_number: int) -> None:
        """Requests a `KeyboardInterrupt` before the next step."""
        self.interrupted = True

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        self._last_time = time.perf_counter()

    def on_train_batch_begin(self, batch: int, logs: dict | None = None) -> None:
        self._dispatch_records(self._lag)

    def on_test_begin(self, logs: dict | None = None) -> None:
        self._dispatch_records(0)

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        self._dispatch_records(0)
        # TensorBoard's "learning_rate" is `optimizer.learning_rate`: for MuonAdamW, a multiplier.
        if self._has_tensorboard and logs is not None and self._learning_rate is not None:
            logs["scheduled_learning_rate"] = self._learning_rate

    def _dispatch_records(self, lag: int) -> None:
        records = self._read_records(lag)
        pausing_callbacks = []
        if not self._has_polled_callbacks:
            self._has_polled_callbacks = True
            pausing_callbacks = [c for c in self.update_callbacks if c.pauses_at(self.step)]
        if pausing_callbacks:
            records += self._read_records(0)
        for record in records:
            is_latest = record["step"] == self.step
            self._learning_rate = record.get("learning_rate")
            if self._raises_on_nan and not math.isfinite(record["loss"]):
                raise FloatingPointError(
                    f"Step {record['step']} had a loss or a gradient that is not finite, so it was "
                    "skipped and training stopped. The weights are still finite. Check the data "
                    'and sample_weight, lower the learning rate, or use precision="float32" '
                    "(--dtype float32)."
                )
            for callback in self.update_callbacks:
                callback.on_update(record, is_latest and callback in pausing_callbacks)
        if pausing_callbacks:
            self._last_time = time.perf_counter()
        if self.interrupted:
            raise KeyboardInterrupt

    def _read_records(self, lag: int) -> list[dict[str, Any]]:
        records = []
        while len(self._pending) > lag:
            step, values = self._pending.popleft()
            values = {name: float(value) for name, value in values.items()}
            start, self._last_time = self._last_time, time.perf_counter()
            speed = self.batch_tokens / (self._last_time - start)
            records.append({"step": step, **values, "tokens_per_second": round(speed, 1)})
        return records


class FitCallbackList(keras.callbacks.CallbackList):
    """Sends `on_train_begin` and `on_train_end` once, although `fit` may call Keras repeatedly.

    Otherwise a resume in mid-epoch would reset `EarlyStopping`, and make `CSVLogger` overwrite.
    """

    final_logs: dict | None = None

    def on_train_begin(self, logs: dict | None = None) -> None:
        pass

    def on_train_end(self, logs: dict | None = None) -> None:
        self.final_logs = logs

    def begin_training(self) -> None:
        """Calls `on_train_begin` of each callback."""
        super().on_train_begin()

    def end_training(self) -> None:
        """Calls `on_train_end` of each callback, with the last epoch's logs."""
        super().on_train_end(self.final_logs or {})


def flatten_callbacks(
    callbacks: Sequence[keras.callbacks.Callback] | keras.callbacks.CallbackList | None,
) -> list[keras.callbacks.Callback]:
    """Returns the `callbacks` argument of `fit` as a validated list."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callbacks.callbacks
    flat_callbacks = keras.tree.flatten(callbacks) if callbacks else []
    for callback in flat_callbacks:
        if isinstance(callback, keras.callbacks.BackupAndRestore) and callback.save_freq != "epoch":
            raise ValueError(
                f"BackupAndRestore with save_freq={callback.save_freq!r} would repeat part of an "
                'epoch, and shift the schedule. Use save_freq="epoch", or `kn.Checkpoint`.'
            )
    return flat_callbacks


def _has_instance(callbacks: Sequence[object], callback_class: type) -> bool:
    return any(isinstance(callback, callback_class) for callback in callbacks)


@contextlib.contextmanager
def defer_signal(signal_number: signal.Signals, on_signal: Callable[[int], None]) -> Iterator[None]:
    """Calls `on_signal(signal_number)` on the first signal, and then restores the handler."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Only the main thread gets signals.
        return

    def handle_signal(*_: object) -> None:
        signal.signal(signal_number, previous_handler)
        on_signal(signal_number)

    previous_handler = signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)
