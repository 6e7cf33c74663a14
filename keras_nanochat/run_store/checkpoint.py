"""Exact resume, as a callback for `fit`."""

import contextlib
import dataclasses
import math
import os
import shutil
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_nanochat import backends
from keras_nanochat.config.commands.fields import parse_duration
from keras_nanochat.data.dataset import BatchDataset, DatasetState
from keras_nanochat.run_store import fingerprint, storage
from keras_nanochat.run_store.layout import read_marker, wrap_checkpoint_errors
from keras_nanochat.run_store.mirror import get_remote_url
from keras_nanochat.run_store.save_check import check_distributed_save, check_shared_directory
from keras_nanochat.trainer.dispatcher import StopFit, UpdateCallback, defer_signal
from keras_nanochat.trainer.state import LossScaler, get_active_loss_scaler
from keras_nanochat.utils.files import check_disk_space
from keras_nanochat.utils.logging import logger

SYNC_INTERVAL_STEPS = 10  # processes must agree on when to save, which needs a blocking collective


class Checkpoint(UpdateCallback):
    """Saves checkpoints during `fit`, and resumes exactly when the same `fit` is called again.

    A checkpoint holds the weights, the optimizer state, the step and the dataset position. Resuming
    raises `ValueError` if the initial model, the data or a setting that affects the result has
    changed. Saves are asynchronous. SIGTERM and Ctrl-C take effect after a save. Put this callback
    last. `from_preset(folder)` loads the latest checkpoint's model.

    Args:
        folder: The checkpoint directory. Only the latest checkpoint is kept.
        save_interval: Time between saves, in seconds or as a string such as "15m".
        save_every: Also save at each multiple of this many steps.
        time_limit: Save and end `fit` this long after the callback was created, such as "8h30m".
        resume_from: Another checkpoint directory to resume from. It is not modified.
        scratch: A directory with more disk space, for all saves except that of an early stop.
        files: Log files that are saved with each checkpoint and restored on resume.
        settings: Additional values that must not change on resume.

    Attributes:
        stopped: Whether the last `fit` ended before its final step.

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
    ) -> None:
        super().__init__()
        if url := next(filter(None, map(get_remote_url, (folder, scratch, resume_from))), None):
            raise ValueError(
                f"{url} must be a local directory. Only `out` and `resume_from` of the training "
                "commands accept a bucket. Mount it with gcsfuse to use it elsewhere."
            )
        self.directory = Path(folder).expanduser()
        self.scratch = self.directory if scratch is None else Path(scratch).expanduser()
        self.sources = [self.directory, self.scratch]
        if resume_from is not None:
            self.sources.append(Path(resume_from).expanduser())
            if not storage.find_latest_checkpoint(self.sources):
                raise FileNotFoundError(
                    f"There is no checkpoint in {resume_from}. Set resume_from to the directory "
                    "of an earlier run, or omit it to start a new run."
                )
        self.save_interval, self.save_every = parse_duration(save_interval), save_every or 0
        self.time_limit = np.inf if time_limit is None else parse_duration(time_limit)
        self.start_time = time.monotonic()
        self.files, self.settings = [Path(file) for file in files], dict(settings or {})
        self.stopped = False
        self.marker_fields: dict[str, object] = {}  # stored with each checkpoint, and not compared
        self.after_save: Callable[[], None] = lambda: None  # runs in the writer's thread
        self._exit_stack = contextlib.ExitStack()
        self._pending_save: Future | None = None

    def wait(self) -> None:
        """Blocks until the pending save is complete, and raises its error if it failed."""
        pending_save, self._pending_save = self._pending_save, None
        if pending_save:
            pending_save.result()

    def find_latest_checkpoint(self) -> Path | None:
        """Returns the checkpoint that `fit` would resume from, if any."""
        return storage.find_latest_checkpoint(self.sources)

    def check_stored_runs(self, resume_config: Mapping[str, object]) -> None:
        """Raises `ValueError` if a save would delete the checkpoint of a run with another config.

        Such a checkpoint need not be the latest, if `scratch` or `resume_from` is set.
        """
        for directory in dict.fromkeys([self.directory, self.scratch]):
            if checkpoint := storage.find_latest_checkpoint([directory]):
                saved_settings = read_marker(checkpoint)["settings"]
                fingerprint.check_resume_config(saved_settings, resume_config, directory)

    def on_fit_begin(self, lm: keras.Model, feed: BatchDataset, steps: int) -> int:
        self._lm, self._dataset, self._steps = lm, feed, steps
        self._fit_steps, self._restored_seconds = steps, 0.0
        self._position: tuple[int, DatasetState] | None = None
        self._signal, self.stopped = 0, False
        if latest_checkpoint := self.find_latest_checkpoint():
            lm.planner.resume_dtype(read_marker(latest_checkpoint)["settings"]["precision"])
        self.resume_config = fingerprint.build_resume_config(lm, feed, steps) | self.settings
        directories = list(dict.fromkeys([self.directory.resolve(), self.scratch.resolve()]))
        for directory in directories:
            self._exit_stack.enter_context(storage.lock_directory(directory))
            check_shared_directory(directory)
        completed_steps = self._restore_checkpoint()
        if completed_steps < steps:
            for directory in directories:
                storage.check_step_directories(directory, range(completed_steps + 1, steps + 1))
            self._check_disk_space()
            check_distributed_save(self.scratch, lm)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            self._exit_stack.enter_context(defer_signal(signal_number, self._record_signal))
        self._writer = self._exit_stack.enter_context(ThreadPoolExecutor(1))
        self._exit_stack.callback(self.wait)
        self._next_save_time = time.monotonic() + self.save_interval
        return completed_steps

    def set_total_steps(self, total_steps: int) -> None:
        """Ends `fit` after `total_steps`, which may be fewer than it was started with."""
        self._steps = total_steps

    def get_dataset_position(self) -> tuple[int, DatasetState] | None:
        return self._position

    def _record_signal(self, signal_number: int) -> None:
        self._signal = signal_number

    def on_fit_end(self) -> None:
        self._exit_stack.close()

    def _restore_checkpoint(self) -> int:
        """Returns the number of steps that `fit` must skip."""
        checkpoint = self.find_latest_checkpoint()
        marker: dict[str, Any] = {"step": 0, "settings": {}}
        if checkpoint:
            marker = read_marker(checkpoint)
        step, key = marker["step"], fingerprint.INITIAL_MODEL_KEY
        if backends.distributed.all_reduce_max([step, -step]) != [step, -step]:
            raise OSError(f"Processes see different checkpoints. All must share {self.directory}.")
        if checkpoint is None or key in marker["settings"]:  # A run of 0.2.0 did not record it.
            saved_identity = marker["settings"].get(key)
            self.resume_config[key] = fingerprint.resolve_initial_identity(self._lm, saved_identity)
        if checkpoint is None:
            return 0
        fingerprint.check_resume_config(marker["settings"], self.resume_config, checkpoint.parent)
        self.check_stored_runs(self.resume_config)
        self._position = step, storage.read_dataset_state(checkpoint, self._dataset.local_streams)
        for file in self.files:
            with wrap_checkpoint_errors(checkpoint, f"files/{file.name}"):
                size = (checkpoint / "files" / file.name).stat().st_size
                if size != (expected_size := marker.get("file_sizes", {}).get(file.name, size)):
                    raise ValueError(f"it has {size} of {expected_size} bytes")
        storage.restore_variables(checkpoint, self._lm)
        if backends.distributed.is_primary_process():
            for file in self.files:
                shutil.copyfile(checkpoint / "files" / file.name, file)
        if marker.get("loss_scaler") and get_active_loss_scaler(self._lm):
            self._lm.trainer_state.loss_scaler = LossScaler(**marker["loss_scaler"])
        self._restored_seconds = marker["seconds"]
        if storage.is_final_checkpoint(marker):
            logger.info(f"Restored {checkpoint}, the last step of this run. No step remains.")
            return self._fit_steps
        logger.info(
            f"Resuming after step {step:,} of {marker['total_steps']:,}, from {checkpoint}."
        )
        return step

    def _check_disk_space(self) -> None:
        variables = storage.get_checkpoint_variables(self._lm).values()
        checkpoint_bytes = sum(math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in variables)
        # Saves alternate in `scratch`, and an early stop replaces the checkpoint in `directory`.
        for directory, checkpoint_count in ((self.directory, 1), (self.scratch, 2)):
            stored_bytes = storage.get_checkpoint_bytes(directory)
            required_bytes = checkpoint_count * checkpoint_bytes - stored_bytes
            hint = "Free disk space, or set `scratch`."
            check_disk_space(directory, required_bytes, "Saving checkpoints", hint)

    def pauses_at(self, step: int) -> bool:
        now = time.monotonic()
        deadline = self.start_time + self.time_limit
        save_requests = [self._signal, int(now >= deadline), int(now >= self._next_save_time)]
        if backends.distributed.get_process_count() > 1:
            is_sync_step = step % SYNC_INTERVAL_STEPS == 0
            reduce_max = backends.distributed.all_reduce_max
            save_requests = reduce_max(save_requests) if is_sync_step else [0, 0, 0]
        self._stop_signal, is_past_deadline, is_save_due = save_requests
        self.stopped = bool(self._stop_signal or is_past_deadline) and step < self._steps
        is_save_step = self.save_every > 0 and step % self.save_every == 0
        return self.stopped or bool(is_save_due) or is_save_step or step == self._steps

    def on_update(self, record: dict[str, Any], paused: bool) -> None:
        if paused or (self._pending_save and self._pending_save.done()):
            self.wait()
        if not paused:
            return
        step = record["step"]
        marker = self.marker_fields | {
            "step": step,
            "total_steps": self._steps,
            "seconds": round(self._restored_seconds + time.monotonic() - self.start_time, 1),
            "settings": self.resume_config,
            "model": _describe_model(self._lm),
        }
        if loss_scaler := get_active_loss_scaler(self._lm):
            marker["loss_scaler"] = dataclasses.asdict(loss_scaler)
        dataset_state = self._dataset.get_state(step)
        directory = self.directory if self.stopped else self.scratch
        is_final_save = self.stopped or step == self._steps
        if self.stopped:  # Frees disk space if `scratch` has a later checkpoint.
            storage.prune_checkpoints(directory, keep=self.find_latest_checkpoint())
        finish_save = storage.start_async_save(
            directory, self._lm, marker, dataset_state, self.files, not is_final_save
        )

        def finish_and_prune() -> None:
            saved_path = finish_save()
            for older_directory in (self.scratch, directory):
                storage.prune_checkpoints(older_directory.resolve(), keep=saved_path)
            self.after_save()

        self._pending_save = self._writer.submit(finish_and_prune)
        self._next_save_time = time.monotonic() + self.save_interval
        if is_final_save:
            self.wait()
            storage.synchronize_processes()
        if step == self._steps < self._fit_steps:
            raise StopFit
        if not self.stopped:
            return
        logger.info(f"Saved step {step:,} of {self._steps:,}. Repeat the call to resume.")
        if self._stop_signal == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + self._stop_signal) if self._stop_signal else StopFit


def _describe_model(lm: keras.Model) -> dict[str, Any]:
    """Returns what `from_preset` needs besides the architecture, the weights and the vocabulary."""
    description = {
        "backbone": keras.saving.get_registered_name(type(lm.backbone)),
        "recipe": dataclasses.asdict(lm.recipe),
        "is_chat_model": lm.is_chat_model,
    }
    if tokenizer := fingerprint.get_tokenizer(lm):
        config = tokenizer.get_config()
        description["tokenizer"] = {k: config[k] for k in ("split_pattern", "special_token_names")}
    return description
