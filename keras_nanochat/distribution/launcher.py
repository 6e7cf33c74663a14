"""Running a command in one process for each device, which torch needs."""

import contextlib
import functools
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_nanochat.utils.integers import check_range
from keras_nanochat.utils.processes import POLL_SECONDS, Worker

# After a failure, the time in which the other processes may exit by themselves, as they do after
# saving on a signal.
EXIT_TIMEOUT_SECONDS = 5


def launch_per_device[**P, T](command: Callable[P, T]) -> Callable[P, T]:
    """Makes `command(..., num_devices=N)` run in N new processes on torch.

    The call returns the result of process 0, or raises the first error of any process.
    """

    @functools.wraps(command)
    def run_command(*args: P.args, **kwargs: P.kwargs) -> T:
        process_count: Any = kwargs.get("num_devices")
        is_launcher = keras.backend.backend() == "torch" and "WORLD_SIZE" not in os.environ
        if not is_launcher or process_count in (None, 1):
            return command(*args, **kwargs)
        check_range("num_devices", process_count, 1)
        if any(isinstance(value, keras.Model) for value in (*args, *kwargs.values())):
            raise ValueError(
                f"On torch, num_devices={process_count} starts new processes, which cannot train "
                "a model in this one. Call `save_to_preset`, and pass that directory."
            )
        return run_in_processes(functools.partial(run_command, *args, **kwargs), process_count)

    return run_command


def run_in_processes[T](function: Callable[[], T], process_count: int) -> T:
    """Calls `function` in processes that use a rendezvous file and communicate over loopback."""
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        workers = []
        for rank in range(process_count):
            environment = _build_environment(Path(directory, "rendezvous"), rank, process_count)
            name = f"Process {rank} of {process_count}"
            workers.append(stack.enter_context(Worker(name, environment)))
            workers[-1].submit(function)
        with _forward_signals(workers):
            failures = [worker.wait_for_outcome() for worker in _wait_for_failures(workers)]
        if not failures:
            return workers[0].wait_for_outcome().result
        # The first failure is the cause of the errors that the others then get from collectives.
        error = min(failures, key=lambda outcome: outcome.end_time).error
        if isinstance(error, ChildProcessError):
            raise ChildProcessError(f"{error} Repeat the call to resume from the last checkpoint.")
        raise error or ChildProcessError("A process failed while it was exiting.")


def _build_environment(rendezvous_path: Path, rank: int, process_count: int) -> dict[str, str]:
    loopback_interface = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "NCCL_SOCKET_IFNAME": loopback_interface,
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // process_count)),
    }
    variables = {
        "KERAS_BACKEND": "torch",
        "KERAS_NANOCHAT_RENDEZVOUS": rendezvous_path.as_uri(),
        "WORLD_SIZE": str(process_count),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
    }
    return defaults | dict(os.environ) | variables


@contextlib.contextmanager
def _forward_signals(workers: Sequence[Worker]) -> Iterator[None]:
    """Passes SIGINT and SIGTERM on to `workers`, which save a checkpoint before they exit."""

    def forward_signal(signal_number: int, frame: object) -> None:
        for worker in workers:
            worker.process.send_signal(signal_number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, forward_signal))
        yield


def _wait_for_failures(workers: Sequence[Worker]) -> list[Worker]:
    """Returns the workers that failed, when all have exited or shortly after the first failure."""
    deadline = float("inf")
    while None in (exit_codes := [worker.process.poll() for worker in workers]):
        if any(exit_codes):
            deadline = min(deadline, time.monotonic() + EXIT_TIMEOUT_SECONDS)
        if time.monotonic() > deadline:
            break
        time.sleep(POLL_SECONDS)
    return [worker for worker in workers if worker.process.returncode]
