"""Running a sweep's jobs, each in its own process, so that a crash ends only that job."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import keras

from keras_nanochat.commands.plan import JAX_GPU_POOL_FRACTION, POOL_FRACTION_VARIABLES
from keras_nanochat.trainer.dispatcher import defer_signal
from keras_nanochat.utils.logging import logger
from keras_nanochat.utils.processes import POLL_SECONDS, Worker


class Job(NamedTuple):
    """A call of a command. `log_path` receives its messages if other jobs run beside it."""

    name: str
    function: Callable[[], dict[str, Any]]
    log_path: Path


class JobResult(NamedTuple):
    """What a job returned, or else the reason for its failure."""

    name: str
    summary: dict[str, Any] | None = None
    error: str | None = None


def _report_failure(job: Job, error: BaseException) -> JobResult:
    message = f"{type(error).__name__}: {error}"
    logger.error("\n".join([f"{job.name} failed. {message}", *getattr(error, "__notes__", [])]))
    return JobResult(job.name, error=message)


def build_worker_environment(job_count: int) -> dict[str, str]:
    """Returns the variables with which `job_count` processes share the cores and a GPU."""
    defaults = {}
    if job_count > 1:
        defaults["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // job_count))
        if not os.environ.keys() & POOL_FRACTION_VARIABLES:
            defaults[POOL_FRACTION_VARIABLES[0]] = f"{JAX_GPU_POOL_FRACTION / job_count:.4f}"
    return defaults | dict(os.environ) | {"KERAS_BACKEND": keras.backend.backend()}


def _start_worker(job: Job, job_count: int) -> Worker:
    environment = build_worker_environment(job_count)
    if job_count == 1:
        return Worker(job.name, environment)
    job.log_path.parent.mkdir(parents=True, exist_ok=True)
    with job.log_path.open("a") as log:
        return Worker(job.name, environment, log)


def _exit_on_signal(signal_number: int) -> None:
    raise SystemExit(128 + signal_number)


def _run_in_this_process(job: Job) -> JobResult:
    try:
        return JobResult(job.name, job.function())
    except Exception as error:
        return _report_failure(job, error)


def run_jobs(jobs: Iterable[Job], job_count: int) -> list[JobResult]:
    """Runs `job_count` jobs at a time. With 0, they run one by one in this process.

    A job is taken from `jobs` only when it can start. On Ctrl-C or SIGTERM, the running jobs save
    their checkpoints before the exception propagates.
    """
    if job_count == 0:
        return [_run_in_this_process(job) for job in jobs]
    running_jobs: dict[Worker, Job] = {}
    results: list[JobResult] = []

    def wait_for_workers(max_running: int) -> None:
        while len(running_jobs) > max_running:
            time.sleep(POLL_SECONDS)
            for worker in [x for x in running_jobs if x.process.poll() is not None]:
                job, (summary, error, _) = running_jobs.pop(worker), worker.wait_for_outcome()
                results.append(
                    _report_failure(job, error) if error else JobResult(job.name, summary)
                )

    with contextlib.ExitStack() as stack, defer_signal(signal.SIGTERM, _exit_on_signal):
        try:
            for job in jobs:
                worker = stack.enter_context(_start_worker(job, job_count))
                running_jobs[worker] = job
                worker.submit(job.function)
                wait_for_workers(job_count - 1)
            wait_for_workers(0)
        finally:
            for worker in running_jobs:
                worker.process.terminate()
            for worker in running_jobs:
                worker.process.wait()
    return results
