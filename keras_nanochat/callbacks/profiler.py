"""Recording a few training steps with the backend's profiler."""

import contextlib
from pathlib import Path
from typing import Any

from keras_nanochat import backends
from keras_nanochat.trainer.dispatcher import UpdateCallback
from keras_nanochat.utils.logging import logger

WARMUP_STEPS, PROFILED_STEPS = 2, 3


class ProfilerCallback(UpdateCallback):
    """Writes a trace of `PROFILED_STEPS` steps to `directory`, after those that compile."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory
        self._recording = contextlib.ExitStack()
        self._start_step: int | None = None

    def on_fit_begin(self, lm: object, feed: Any, steps: int) -> int:
        self._total_steps = steps
        return 0

    def pauses_at(self, step: int) -> bool:
        if self._start_step is None:  # A resumed run does not start at step 1.
            self._start_step = max(step, min(step + WARMUP_STEPS - 1, self._total_steps - 1))
        return step in (self._start_step, self._start_step + PROFILED_STEPS)

    def on_update(self, record: dict[str, Any], paused: bool) -> None:
        if paused and record["step"] == self._start_step:
            self.directory.mkdir(parents=True, exist_ok=True)
            message = f"Wrote a profile to {self.directory}. Open it in Perfetto."
            self._recording.callback(logger.info, message)
            self._recording.enter_context(backends.devices.record_profile(self.directory))
        elif paused:
            self._recording.close()

    def on_fit_end(self) -> None:
        self._recording.close()
