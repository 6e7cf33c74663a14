"""Callbacks that observe training: metrics and their logs, the progress bar and the profiler."""

import collections
import contextlib
import dataclasses
import datetime
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import rich.console
import rich.progress

from keras_nanochat import backends
from keras_nanochat.config.commands.run import RunSettings
from keras_nanochat.run_store.layout import METRICS_FILE
from keras_nanochat.trainer.dispatcher import UpdateCallback
from keras_nanochat.utils.logging import logger

LOG_INTERVAL_STEPS = 10  # for TensorBoard and Weights & Biases
LOG_INTERVAL_SECONDS = 30  # between progress lines, when stderr is not a terminal
MIN_RECORDS_FOR_SPEED = 3  # The first step is mostly compilation.
UNPROFILED_STEPS, PROFILED_STEPS = 2, 3
NON_SCALAR_FIELDS = ("samples", "scores")  # the fields of a record that are not numbers
METRIC_TITLES = {
    "val_bpb": "validation bits per byte",
    "val_reward": "validation reward",
    "pass@1": "pass@1",
    "core": "CORE",
    "core_partial": "CORE (partial)",
    "chatcore": "ChatCORE",
    "chatcore_partial": "ChatCORE (partial)",
}


class MetricsCallback(UpdateCallback):
    """Calls `compute_metrics` on each step's record, and adds any metrics that it returns."""

    def __init__(self, compute_metrics: Callable[[dict[str, Any]], dict[str, Any] | None]) -> None:
        super().__init__()
        self.compute_metrics = compute_metrics

    def on_update(self, record: dict[str, Any], paused: bool) -> None:
        record.update(self.compute_metrics(record) or {})


@contextlib.contextmanager
def open_loggers(
    settings: RunSettings, directory: Path, run_id: str, start_step: int
) -> Iterator[MetricsCallback]:
    """Yields a callback that writes each record to `METRICS_FILE`, and logs to enabled services.

    Those get the first step, every `LOG_INTERVAL_STEPS`th step and every step with an evaluation.
    A run that resumes after `start_step` with the same `run_id` continues the same curves.
    """
    with contextlib.ExitStack() as stack:
        if settings.tensorboard:
            from tensorboardX import SummaryWriter

            # Hides the events that a killed run logged after its last checkpoint.
            writer = SummaryWriter(str(directory / "tensorboard"), purge_step=start_step + 1)
            stack.enter_context(writer)
        if use_wandb := settings.run != "dummy":
            import wandb

            options: dict[str, Any] = {"name": settings.run, "config": dataclasses.asdict(settings)}
            options |= {"id": run_id, "resume": "allow"}
            stack.enter_context(wandb.init(project="nanochat", dir=directory, **options))

        def log_record(record: dict[str, Any]) -> None:
            step = record["step"]
            with (directory / METRICS_FILE).open("w" if step == 1 else "a") as file:
                file.write(json.dumps(record) + "\n")
            if step == 1 or step % LOG_INTERVAL_STEPS == 0 or METRIC_TITLES.keys() & record:
                scalars = {k: v for k, v in record.items() if k not in ("step", *NON_SCALAR_FIELDS)}
                if settings.tensorboard:
                    for name, value in scalars.items():
                        writer.add_scalar(name, value, step)
                if use_wandb:
                    wandb.log(scalars, step=step)

        yield MetricsCallback(log_record)


class ProgressCallback(UpdateCallback):
    """Shows the loss, throughput and remaining time, as a progress bar or periodic log lines."""

    def __init__(self, total_steps: int) -> None:
        super().__init__()
        self.total_steps = total_steps
        self.recent_records: collections.deque[dict[str, Any]] = collections.deque(maxlen=20)
        # In a notebook, rich would draw into a widget, which the saved output does not contain.
        console = rich.console.Console(stderr=True, force_jupyter=False)
        self.bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=12),
            rich.progress.TextColumn("{task.description}"),
            console=console,
            refresh_per_second=2,
            disable=not (console.is_terminal and sys.stderr.isatty()),
        )
        self.task = self.bar.add_task("compiling", total=total_steps)
        self.last_log_time = -float("inf")

    def on_train_begin(self, logs: dict | None = None) -> None:
        self.bar.start()

    def on_update(self, record: dict[str, Any], paused: bool) -> None:
        self.recent_records.append(record)

        def get_recent_median(name: str) -> float:
            return statistics.median(r[name] for r in self.recent_records)

        step, throughput = record["step"], get_recent_median("tokens_per_second")
        remaining_seconds = round((self.total_steps - step) * get_recent_median("step_seconds"))
        remaining_time = datetime.timedelta(seconds=remaining_seconds)
        mfu = f" | MFU {get_recent_median('mfu'):.1%}" if "mfu" in record else ""
        metric_name = "reward" if "reward" in record else "loss"
        line = f"{step}/{self.total_steps} | {metric_name} {record[metric_name]:.3f}"
        if len(self.recent_records) >= MIN_RECORDS_FOR_SPEED:
            line += f" | {throughput:,.0f} tokens/s{mfu} | {remaining_time} left"
        self.bar.update(self.task, total=self.total_steps, completed=step, description=line)
        is_log_due = time.monotonic() > self.last_log_time + LOG_INTERVAL_SECONDS
        is_log_due |= len(self.recent_records) == MIN_RECORDS_FOR_SPEED
        if self.bar.disable and (is_log_due or step == self.total_steps):
            self.last_log_time = time.monotonic()
            logger.info(line)
        for name, title in METRIC_TITLES.items():
            if f"initial_{name}" in record:
                logger.info(f"Before training: {record[f'initial_{name}']:.4f} {title}.")
            if name in record:
                logger.info(f"Step {step}: {record[name]:.4f} {title}.")
        for sample in record.get("samples", ()):
            logger.info(f"  {sample['prompt'][-100:]!r} -> {sample['reply'][:200]!r}")

    def on_fit_end(self) -> None:
        if not self.bar.disable:
            self.bar.stop()


class ProfilerCallback(UpdateCallback):
    """Writes a trace of the `PROFILED_STEPS` steps after `start_step` to `directory`."""

    def __init__(self, directory: Path, start_step: int) -> None:
        super().__init__()
        self.directory, self.start_step = directory, start_step
        self._recording = contextlib.ExitStack()

    def pauses_at(self, step: int) -> bool:
        return step in (self.start_step, self.start_step + PROFILED_STEPS)

    def on_update(self, record: dict[str, Any], paused: bool) -> None:
        if paused and record["step"] == self.start_step:
            self.directory.mkdir(parents=True, exist_ok=True)
            message = f"Wrote a profile to {self.directory}. Open it in Perfetto."
            self._recording.callback(logger.info, message)
            self._recording.enter_context(backends.devices.record_profile(self.directory))
        elif paused:
            self._recording.close()

    def on_fit_end(self) -> None:
        self._recording.close()
