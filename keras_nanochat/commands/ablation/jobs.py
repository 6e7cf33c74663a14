"""Running a sweep's jobs, each in its own process, so that a crash ends only that job."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import keras

from keras_nanochat.commands.plan import JAX_GPU_POOL_FRACTION, POOL_FRACTION_VARIABLES
from keras_nanochat.distribution.launcher import POLL_SECONDS, WORKER_SCRIPT
from keras_nanochat.trainer.dispatcher import defer_signal
from keras_nanochat.utils.logging import logger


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
    variables = {"KERAS_BACKEND": keras.backend.backend(), "PYTHONPATH": os.pathsep.join(sys.path)}
    return defaults | dict(os.environ) | variables | {"RANK": "0"}  # `run_worker` reads RANK.


class _Worker:
    """A job's process, which communicates through the files of `launcher.run_worker`."""

    def __init__(self, job: Job, job_count: int, temporary_directory: str) -> None:
        self.job, self.directory = job, Path(tempfile.mkdtemp(dir=temporary_directory))
        (self.directory / "function").write_bytes(cloudpickle.dumps(job.function))
        job.log_path.parent.mkdir(parents=True, exist_ok=True)
        with job.log_path.open("a") if job_count > 1 else contextlib.nullcontext() as log:
            self.process = subprocess.Popen(
                [sys.executable, "-c", WORKER_SCRIPT, self.directory],
                env=build_worker_environment(job_count),
                stdin=subprocess.PIPE,  # The worker exits when this closes.
                stdout=log,
                stderr=log,
                process_group=0,  # Ctrl-C reaches only this process, which then stops the workers.
            )

    def read_result(self) -> JobResult:
        """Returns the result of a process that has exited."""
        self.process.communicate()  # closes its pipe
        if (result_path := self.directory / "result_0").exists():
            return JobResult(self.job.name, pickle.loads(result_path.read_bytes()))
        error: BaseException = ChildProcessError(f"It ended with status {self.process.returncode}.")
        with contextlib.suppress(Exception):  # It was killed, or its error cannot be rebuilt.
            error = pickle.loads((self.directory / "error").read_bytes())
        return _report_failure(self.job, error)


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
    workers: list[_Worker] = []
    results: list[JobResult] = []

    def wait_for_workers(max_running: int) -> Iterator[JobResult]:
        while len(workers) > max_running:
            time.sleep(POLL_SECONDS)
            for worker in [x for x in workers if x.process.poll() is not None]:
                workers.remove(worker)
                yield worker.read_result()

    with tempfile.TemporaryDirectory() as directory, defer_signal(signal.SIGTERM, _exit_on_signal):
        try:
            for job in jobs:
                workers.append(_Worker(job, job_count, directory))
                results += wait_for_workers(job_count - 1)
            results += wait_for_workers(0)
        finally:
            for worker in workers:
                worker.process.terminate()
            for worker in workers:
                worker.process.wait()
    return results
