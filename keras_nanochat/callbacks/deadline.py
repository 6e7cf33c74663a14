"""Shortening a run's schedule, so that its learning rates finish decaying before a deadline."""

import math
import time
from collections.abc import Sequence
from typing import Any

from keras_nanochat import backends
from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.config.commands.run import parse_duration
from keras_nanochat.config.recipe import Schedule
from keras_nanochat.data.dataset import BatchDataset
from keras_nanochat.trainer.dispatcher import UpdateCallback

UNTIMED_STEPS = 2  # These steps include compilation.
MIN_TIMED_STEPS = 3  # between two adjustments
MIN_REMAINING_STEPS = 10  # Even past the deadline, the decay takes this many steps.
MAX_WARMUP_FRACTION = 0.1
# Time that is left for the last evaluation, checkpoint and preset.
RESERVED_FRACTION, MAX_RESERVED_SECONDS = 0.1, 300


def get_reserved_seconds(seconds: float) -> float:
    """Returns the part of a duration of `seconds` in which no training step runs."""
    return min(RESERVED_FRACTION * seconds, MAX_RESERVED_SECONDS)


def resize_schedule(original: Schedule, active: Schedule, step: int, total_steps: int) -> Schedule:
    """Returns the schedule that continues `active` from `step`, and ends at `total_steps`.

    Before the warmdown, it keeps the proportions of `original` as far as the remaining steps allow.
    During the warmdown, the learning rates decay from their current values, and so never rise.
    """
    remaining_steps = total_steps - step
    if (active_steps := active.steps - step) < active.warmdown_steps:
        warmdown_steps = math.ceil(active.warmdown_steps * remaining_steps / active_steps)
    else:
        proportional_steps = round(original.warmdown_steps * total_steps / original.steps)
        warmdown_steps = min(proportional_steps, remaining_steps)
    warmup_steps = min(active.warmup_steps, math.ceil(MAX_WARMUP_FRACTION * total_steps))
    return active._replace(
        steps=total_steps, warmup_steps=warmup_steps, warmdown_steps=warmdown_steps
    )


class DeadlineCallback(UpdateCallback):
    """Sets the total steps of `MuonAdamW`'s schedule from the measured speed, up to `fit`'s.

    The estimate is repeated at intervals that shrink toward the end. The schedule is optimizer
    state, so a resumed run keeps it. Put this callback before the others.

    Args:
        start_time: The value of `time.monotonic` from which `duration` counts.
        duration: The time until the model must be saved, or None to keep the active schedule.
        callbacks: The callbacks whose attribute `total_steps` follows the schedule.
    """

    def __init__(
        self, start_time: float, duration: str | float | None, callbacks: Sequence[Any]
    ) -> None:
        super().__init__()
        self.callbacks, self.deadline = callbacks, None
        if duration is not None:
            seconds = parse_duration(duration)
            self.deadline = start_time + seconds - get_reserved_seconds(seconds)

    def on_fit_begin(self, lm: NanochatCausalLM, feed: BatchDataset, steps: int) -> int:
        self._optimizer, self._max_steps = lm.optimizer, steps
        self._original = lm.optimizer.schedule  # A checkpoint has not replaced it yet.
        self._timings: list[tuple[int, float]] = []
        self._next_step: int | None = None
        self._total_steps = steps
        return 0

    def on_train_begin(self, logs: dict | None = None) -> None:
        if (restored_steps := self._optimizer.schedule.steps) != self._original.steps:
            self._set_total_steps(int(restored_steps))

    def _set_total_steps(self, total_steps: int) -> None:
        self._total_steps = total_steps
        for callback in self.callbacks:
            callback.total_steps = total_steps

    def pauses_at(self, step: int) -> bool:
        self._next_step = self._next_step or step + UNTIMED_STEPS - 1
        return self.deadline is not None and step == self._next_step and step < self._total_steps

    def on_update(self, record: dict[str, Any], paused: bool) -> None:
        if not paused or self.deadline is None:
            return
        step, now = record["step"], time.monotonic()
        self._timings.append((step, now))
        if len(self._timings) > 1:
            start_step, start_time = self._timings[-3:][0]
            step_count = (self.deadline - now) * (step - start_step) / (now - start_time)
            self._update_schedule(step, int(min(max(step_count, 0), self._max_steps - step)))
        interval = min(step - self._timings[0][0], (self._total_steps - step) // 4)
        self._next_step = step + max(interval, MIN_TIMED_STEPS)

    def _update_schedule(self, step: int, step_count: int) -> None:
        step_count = -backends.distributed.all_reduce_max([-step_count])[0]
        total_steps = step + max(step_count, min(self._total_steps - step, MIN_REMAINING_STEPS))
        if total_steps == self._total_steps:
            return
        schedule = resize_schedule(self._original, self._optimizer.schedule, step, total_steps)
        self._optimizer.start(schedule, step)
        self._set_total_steps(total_steps)
