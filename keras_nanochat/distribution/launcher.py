"""Running a command in one process for each device, which torch needs."""

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import keras

from keras_nanochat.utils.integers import check_range

POLL_SECONDS = 0.1
# After a failure, the time in which the other processes may exit by themselves, as they do after
# saving on a signal.
EXIT_TIMEOUT_SECONDS = 5
WORKER_SCRIPT = (
    "import sys; sys.modules['tensorflow'] = None; "  # keras-hub would take seconds to import it.
    f"from {__name__} import run_worker; run_worker(sys.argv[1])"
)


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
    """Calls `function` in processes that meet through a file and communicate over loopback."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        directory = Path(name)
        (directory / "function").write_bytes(cloudpickle.dumps(function))
        workers = []
        for rank in range(process_count):
            workers.append(stack.enter_context(_start_worker(directory, rank, process_count)))
            stack.callback(workers[-1].kill)
        with _forward_signals(workers):
            failed_rank = _wait_for_workers(workers)
        if failed_rank is None:
            return pickle.loads((directory / "result_0").read_bytes())
        exit_code = workers[failed_rank].returncode
        # A killed process is the cause of the errors that the others then get from collectives.
        if exit_code > 0 and (directory / "error").exists():
            raise pickle.loads((directory / "error").read_bytes())
        raise ChildProcessError(
            f"Process {failed_rank} of {process_count} ended with exit code {exit_code}, so the "
            "others were stopped. Repeat the call to resume from the last checkpoint."
        )


def _start_worker(directory: Path, rank: int, process_count: int) -> subprocess.Popen:
    loopback_interface = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "NCCL_SOCKET_IFNAME": loopback_interface,
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // process_count)),
    }
    variables = {
        "KERAS_BACKEND": "torch",
        "KERAS_NANOCHAT_RENDEZVOUS": (directory / "rendezvous").as_uri(),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "WORLD_SIZE": str(process_count),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
    }
    return subprocess.Popen(
        [sys.executable, "-c", WORKER_SCRIPT, directory],
        env=defaults | dict(os.environ) | variables,
        stdin=subprocess.PIPE,
        stdout=2,  # stderr's descriptor, which leaves stdout to the command's result
        process_group=0,  # Ctrl-C then reaches a worker once, through `_forward_signals`.
    )


@contextlib.contextmanager
def _forward_signals(workers: Sequence[subprocess.Popen]) -> Iterator[None]:
    """Passes SIGINT and SIGTERM on to `workers`, which save a checkpoint before they exit."""

    def forward_signal(signal_number: int, frame: object) -> None:
        for worker in workers:
            worker.send_signal(signal_number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, forward_signal))
        yield


def _wait_for_workers(workers: Sequence[subprocess.Popen]) -> int | None:
    """Returns the rank of a worker that failed, preferably a killed one, or None if none did."""
    deadline = float("inf")
    while None in (exit_codes := [worker.poll() for worker in workers]):
        if any(exit_codes):
            deadline = min(deadline, time.monotonic() + EXIT_TIMEOUT_SECONDS)
        if time.monotonic() > deadline:
            break
        time.sleep(POLL_SECONDS)
    failures = [(code, rank) for rank, code in enumerate(exit_codes) if code]
    return min(failures)[1] if failures else None


def run_worker(directory: str) -> None:
    """The entry point of each process. It writes the function's result or error to `directory`."""

    def exit_with_launcher() -> None:
        os.read(0, 1)  # returns when the launcher's end of the pipe closes
        os._exit(1)

    threading.Thread(target=exit_with_launcher, daemon=True).start()
    try:
        result = pickle.loads(Path(directory, "function").read_bytes())()
    except BaseException as error:
        rank = os.environ["RANK"]
        error.add_note(f"In process {rank}:\n{''.join(traceback.format_tb(error.__traceback__))}")
        with contextlib.suppress(FileExistsError), Path(directory, "error").open("xb") as file:
            cloudpickle.dump(error, file)
        os._exit(1)  # A normal exit would wait for collectives that cannot complete.
    Path(directory, f"result_{os.environ['RANK']}").write_bytes(cloudpickle.dumps(result))
