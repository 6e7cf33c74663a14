"""Exact resume, as a callback for `fit`."""

import contextlib
import dataclasses
import math
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_nanochat import backends
from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.config.commands.run import parse_duration
from keras_nanochat.data.dataset import BatchDataset, DatasetState
from keras_nanochat.model.extensions.subclasses import describe_origin
from keras_nanochat.run_store import fingerprint, layout, storage
from keras_nanochat.run_store.mirror import get_remote_url
from keras_nanochat.trainer.dispatcher import StopFit, UpdateCallback, defer_signal
from keras_nanochat.trainer.state import LossScaler, get_active_loss_scaler
from keras_nanochat.utils.files import check_disk_space, count_file_bytes
from keras_nanochat.utils.logging import logger

SYNC_INTERVAL_STEPS = 10  # processes must agree on when to save, which needs a blocking collective


class Checkpoint(UpdateCallback):
    """Saves checkpoints during `fit`, and resumes exactly when the same `fit` is called again.

    A checkpoint holds the weights, the optimizer state, the step and the dataset position. Resuming
    raises `ValueError` if the initial model, the data, the code or a setting that affects the
    result has changed. Saves are asynchronous. SIGTERM and Ctrl-C take effect after a save. Put
    this callback last. `from_preset(folder)` loads the latest checkpoint's model.

    Args:
        folder: The checkpoint directory. It keeps the latest checkpoint and the previous one.
        save_interval: Time between saves, in seconds or as a string such as "15m".
        save_every: Also save at each multiple of this many steps.
        time_limit: Save and end `fit` this long after `start_time`, such as "8h30m".
        resume_from: Another checkpoint directory to resume from. It is not modified.
        scratch: A directory with more disk space, for all saves except that of an early stop.
            After an error, the latest checkpoint is copied to `folder`.
        files: Log files that are saved with each checkpoint and restored on resume.
        settings: Additional values that must not change on resume.
        start_time: A value of `time.monotonic`. Defaults to the time of the callback's creation.
        after_save: A function to call after each save, possibly in another thread.

    Attributes:
        stopped: Whether the last `fit` ended before its final step.
        total_steps: The step at which `fit` ends, which another callback may lower.

    Example:
    ```python
    checkpoint = kn.Checkpoint("checkpoints", save_every=100)
    kn.from_preset().fit(["The quick brown fox."], epochs=2, callbacks=[checkpoint])
    ```
    """

    def __init__(
        self,
        folder: str | os.PathLike,
        *,
        save_interval: str | float = "15m",
        save_every: int | None = None,
        time_limit: str | float | None = None,
        resume_from: str | os.PathLike | None = None,
        scratch: str | os.PathLike | None = None,
        files: Sequence[str | os.PathLike] = (),
        settings: Mapping[str, object] | None = None,
        start_time: float | None = None,
        after_save: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__()
        if url := next(filter(None, map(get_remote_url, (folder, scratch, resume_from))), None):
            raise ValueError(
                f"{url} must be a local directory. Only `out` and `resume_from` of the training "
                "commands accept a bucket. Mount it with gcsfuse to use it elsewhere."
            )
        self.directory = Path(folder).expanduser()
        self.scratch = self.directory if scratch is None else Path(scratch).expanduser()
        self.sources = [
            self.directory,
            *(Path(x).expanduser() for x in (scratch, resume_from) if x),
        ]
        if resume_from and not layout.list_checkpoints(self.sources):
            raise FileNotFoundError(
                f"There is no checkpoint in {resume_from}. Set resume_from to the directory of an "
                "earlier run, or omit it to start a new run."
            )
        self.save_interval, self.save_every = parse_duration(save_interval), save_every or 0
        self.time_limit = np.inf if time_limit is None else parse_duration(time_limit)
        self.start_time, self.after_save = start_time or time.monotonic(), after_save
        self.files, self.settings = [Path(file) for file in files], dict(settings or {})
        self.stopped = False
        self._exit_stack = contextlib.ExitStack()
        self._pending_save: Future | None = None

    def wait(self) -> None:
        """Blocks until the pending save is complete, and raises its error if it failed."""
        pending_save, self._pending_save = self._pending_save, None
        if pending_save:
            pending_save.result()

    def find_latest_checkpoint(self) -> Path | None:
        """Returns the checkpoint that `fit` would resume from, if any."""
        return layout.find_latest_checkpoint(self.sources)

    def check_stored_runs(self, current: fingerprint.Fingerprint) -> None:
        """Raises `ValueError` if the run `current` would restore or delete another's checkpoint."""
        for directories in (self.sources, [self.directory], [self.scratch]):
            if checkpoint := layout.find_latest_checkpoint(directories):
                saved = fingerprint.read_checkpoint_fingerprint(checkpoint)
                fingerprint.check_fingerprint(saved, current, checkpoint.parent)

    def on_fit_begin(self, lm: NanochatCausalLM, feed: BatchDataset, steps: int) -> int:
        self._lm, self._dataset, self.total_steps = lm, feed, steps
        self._fit_steps, self._restored_seconds = steps, 0.0
        self._position: tuple[int, DatasetState] | None = None
        self._signals: list[int] = []
        self.stopped = False
        directories = list(dict.fromkeys([self.directory.resolve(), self.scratch.resolve()]))
        for directory in directories:
            if backends.distributed.is_primary_process():
                self._exit_stack.enter_context(storage.lock_directory(directory))
            storage.check_shared_directory(directory)
        checkpoint = self.find_latest_checkpoint()
        step = layout.read_marker(checkpoint)["step"] if checkpoint else 0
        if backends.distributed.all_reduce_max([step, -step]) != [step, -step]:
            raise OSError(f"Processes see different checkpoints. All must share {self.directory}.")
        self.fingerprint = self._build_fingerprint(checkpoint)
        lm.initial_model_hash = self.fingerprint[fingerprint.INITIAL_MODEL_KEY]
        self._saved_step = self._restore_checkpoint(checkpoint) if checkpoint else 0
        if self._saved_step < steps:
            for directory in directories:
                storage.check_step_directories(directory, range(self._saved_step + 1, steps + 1))
            self._check_disk_space()
        for number in (signal.SIGINT, signal.SIGTERM):
            self._exit_stack.enter_context(defer_signal(number, self._signals.append))
        self._exit_stack.callback(self.copy_after_error)
        self._writer = self._exit_stack.enter_context(ThreadPoolExecutor(1))
        self._exit_stack.callback(self.wait)
        # Several processes prove at once that they can save together.
        is_distributed = backends.distributed.get_process_count() > 1
        self._next_save_time = time.monotonic() + (0 if is_distributed else self.save_interval)
        return self._saved_step

    def get_dataset_position(self) -> tuple[int, DatasetState] | None:
        return self._position

    def on_fit_end(self) -> None:
        self._exit_stack.close()

    def copy_after_error(self) -> None:
        """Copies the latest checkpoint to `folder` if an exception is being handled.

        `scratch` and `resume_from` may not outlive the process, as on Kaggle.
        """
        if not (sys.exception() and backends.distributed.is_primary_process()):
            return
        latest = self.find_latest_checkpoint()
        if latest is None or latest.parent == self.directory:
            return
        try:
            storage.copy_checkpoint(latest, self.directory)
            self.after_save()
            logger.info(f"Copied {latest} to {self.directory}. Repeat the call to resume.")
        except OSError as error:  # The exception that is being handled matters more.
            logger.warning(f"Could not copy {latest} to {self.directory}: {error}")

    def _build_fingerprint(self, checkpoint: Path | None) -> dict[str, Any]:
        """Returns the fingerprint of this `fit`, after checking it against the stored runs."""
        lm, saved = self._lm, fingerprint.read_checkpoint_fingerprint(checkpoint)
        if saved and isinstance(lm, NanochatCausalLM):
            lm.planner.resume_dtype(saved["precision"])
        if saved and saved[fingerprint.VERSION_KEY] < fingerprint.VERSION:
            old_values = {name: saved[name] for name in fingerprint.OLD_FIELD_VALUES}
            lm.recipe = dataclasses.replace(lm.recipe, **old_values)
        current = fingerprint.build_fit_fingerprint(lm, self._dataset, self.total_steps, saved)
        current |= self.settings
        self.check_stored_runs(current)
        fingerprint.log_unidentified_code(current)
        return current

    def _restore_checkpoint(self, checkpoint: Path) -> int:
        """Returns the number of steps that `fit` must skip."""
        layout.check_file_sizes(checkpoint)
        marker = layout.read_marker(checkpoint)
        if (newest := layout.list_checkpoints(self.sources)[0]).name != checkpoint.name:
            logger.warning(f"{newest} has missing or truncated files, so an earlier one is used.")
        step = marker["step"]
        self._position = step, storage.read_dataset_state(checkpoint, self._dataset.local_streams)
        storage.restore_variables(checkpoint, self._lm)
        for file in self.files if backends.distributed.is_primary_process() else ():
            with layout.wrap_checkpoint_errors(checkpoint, f"files/{file.name}"):
                shutil.copyfile(checkpoint / "files" / file.name, file)
        if marker.get("loss_scaler") and get_active_loss_scaler(self._lm):
            self._lm.trainer_state.loss_scaler = LossScaler(**marker["loss_scaler"])
        self._restored_seconds = marker["seconds"]
        total_steps = marker["total_steps"]
        logger.info(f"Resuming after step {step:,} of {total_steps:,}, from {checkpoint}.")
        return self._fit_steps if step == total_steps else step

    def _check_disk_space(self) -> None:
        variables = storage.get_checkpoint_variables(self._lm).values()
        checkpoint_bytes = sum(math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in variables)
        # `scratch` holds two checkpoints, and an early stop replaces the one in `directory`.
        for directory, checkpoint_count in ((self.directory, 1), (self.scratch, 2)):
            stored_bytes = count_file_bytes(directory, f"{layout.STEP_DIRECTORY_PATTERN}/**/*")
            required_bytes = checkpoint_count * checkpoint_bytes - stored_bytes
            hint = "Free disk space, or set `scratch`."
            check_disk_space(directory, required_bytes, "Saving checkpoints", hint)

    def pauses_at(self, step: int) -> bool:
        now = time.monotonic()
        deadline, signal_number = self.start_time + self.time_limit, max(self._signals, default=0)
        save_requests = [signal_number, int(now >= deadline), int(now >= self._next_save_time)]
        if backends.distributed.get_process_count() > 1:
            is_sync_step = step % SYNC_INTERVAL_STEPS == 0
            reduce_max = backends.distributed.all_reduce_max
            save_requests = reduce_max(save_requests) if is_sync_step else [0, 0, 0]
        self._stop_signal, is_past_deadline, is_save_due = save_requests
        self.stopped = bool(self._stop_signal or is_past_deadline) and step < self.total_steps
        is_save_step = self.save_every > 0 and step % self.save_every == 0
        return self.stopped or bool(is_save_due) or is_save_step or step == self.total_steps

    def on_update(self, record: dict[str, Any], paused: bool) -> None:
        if self._pending_save and self._pending_save.done():
            self.wait()
        if not paused:
            return
        self._save_checkpoint(step := record["step"])
        if step == self.total_steps < self._fit_steps:
            raise StopFit
        if not self.stopped:
            return
        if self._stop_signal == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + self._stop_signal) if self._stop_signal else StopFit

    def on_data_error(self, step: int) -> None:
        # Other processes may have had no error, and then would not join the save.
        if step > self._saved_step and backends.distributed.get_process_count() == 1:
            self.stopped = True
            self._save_checkpoint(step)

    def _save_checkpoint(self, step: int) -> None:
        """Starts a save, and waits for it if it is the last one of this `fit`."""
        self.wait()
        marker = {
            "step": step,
            "total_steps": self.total_steps,
            "seconds": round(self._restored_seconds + time.monotonic() - self.start_time, 1),
            "settings": self.fingerprint | {"total steps": self.total_steps},
            "model": _describe_model(self._lm) if isinstance(self._lm, NanochatCausalLM) else {},
        }
        if loss_scaler := get_active_loss_scaler(self._lm):
            marker["loss_scaler"] = dataclasses.asdict(loss_scaler)
        directory = self.directory if self.stopped else self.scratch
        if self.stopped:  # Frees disk space if `scratch` has a later checkpoint.
            storage.prune_checkpoints(directory, keep=self.find_latest_checkpoint())
        is_training = not self.stopped and step < self.total_steps
        finish_save = storage.start_async_save(
            directory, self._lm, marker, self._dataset.get_state(step), self.files, is_training
        )
        self._pending_save = self._writer.submit(finish_save, self.after_save)
        self._saved_step, self._next_save_time = step, time.monotonic() + self.save_interval
        if not is_training:
            self.wait()
            storage.synchronize_processes()
        if self.stopped:
            if self.scratch.resolve() != directory.resolve():
                storage.prune_checkpoints(self.scratch, keep=None)
            logger.info(f"Saved step {step:,} of {self.total_steps:,}. Repeat the call to resume.")


def _describe_model(lm: NanochatCausalLM) -> dict[str, Any]:
    """Returns what `from_preset` needs besides the architecture, the weights and the vocabulary."""
    description = {
        "backbone": keras.saving.get_registered_name(type(lm.backbone)),
        "origin": describe_origin(type(lm.backbone)),
        "recipe": dataclasses.asdict(lm.recipe),
        "is_chat_model": lm.is_chat_model,
    }
    if lm.preprocessor is not None:
        config = lm.tokenizer.get_config()
        description["tokenizer"] = {k: config[k] for k in ("split_pattern", "special_token_names")}
    return description
