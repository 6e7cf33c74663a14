"""Computing in the background: in a new Python process, or in threads."""

import collections
import contextlib
import itertools
import math
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import cloudpickle

from keras_nanochat.utils import imports
from keras_nanochat.utils.files import write_atomically

POLL_SECONDS = 0.1
# With the CLI's program name, importing the package does not import Keras.
WORKER_SCRIPT = f"""import sys
sys.argv[0] = "keras-nanochat"
sys.path[:] = sys.argv[4:]
from {__name__} import run_worker
run_worker(*sys.argv[1:4])"""
THREAD_COUNT = min(os.cpu_count() or 1, 16)


class Outcome(NamedTuple):
    """A call's return value, or else its exception, and the time at which it ended."""

    result: Any
    error: BaseException | None
    end_time: float


class Worker:
    """A process that makes one call. It is killed when the `with` block or this process ends.

    The process starts its imports at once, and then waits for `submit`. It is in its own process
    group, so Ctrl-C does not reach it.

    Args:
        name: The subject of error messages about the process.
        environment: All of the process's environment variables.
        log: The file or descriptor for its stdout and stderr. The default is stderr's descriptor.
        import_keras: Whether the process checks its backend and imports Keras.
    """

    def __init__(
        self,
        name: str,
        environment: Mapping[str, str],
        log: IO | int = 2,
        import_keras: bool = True,
    ) -> None:
        self.name, self._directory = name, tempfile.TemporaryDirectory()
        arguments = [self._directory.name, name, str(import_keras), *sys.path, os.getcwd()]
        self.process = subprocess.Popen(
            [sys.executable, "-c", WORKER_SCRIPT, *arguments],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            process_group=0,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.process.kill()
        self.process.communicate()  # closes the pipe
        self._directory.cleanup()

    def submit(self, function: Callable[[], object]) -> None:
        """Starts the call of `function`, which may be a closure or be defined in a notebook."""
        try:
            Path(self._directory.name, "function").write_bytes(cloudpickle.dumps(function))
        except (TypeError, pickle.PicklingError) as error:
            raise ValueError(
                f"An argument cannot be pickled for the worker process ({error}). Pass a path, "
                "or a function that creates the object."
            ) from error
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # `wait_for_outcome` reports an early exit.
            os.write(self.process.stdin.fileno(), b"\n")

    def wait_for_outcome(self) -> Outcome:
        """Waits for the process. If it crashed, the error is a `ChildProcessError` at time -inf."""
        exit_code = self.process.wait()
        if (path := Path(self._directory.name, "outcome")).exists():
            return pickle.loads(path.read_bytes())
        error = ChildProcessError(f"{self.name} ended with exit code {exit_code}.")
        return Outcome(None, error, -math.inf)


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes
    os._exit(1)


def _make_picklable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return RuntimeError("".join(traceback.format_exception_only(error)))


def run_worker(directory: str, name: str, import_keras: str) -> None:
    """The entry point of a `Worker`'s process. It writes the call's `Outcome` to `directory`."""
    try:
        imports.prepare_process(import_keras == "True")
        if not os.read(0, 1):  # The parent has ended without a call.
            return
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        result = pickle.loads(Path(directory, "function").read_bytes())()
        outcome = Outcome(result, None, time.time())
    except BaseException as error:
        error.add_note(f"{name}:\n{''.join(traceback.format_tb(error.__traceback__))}")
        outcome = Outcome(None, _make_picklable(error), time.time())
    with write_atomically(Path(directory, "outcome")) as temporary_path:
        temporary_path.write_bytes(cloudpickle.dumps(outcome))
    if outcome.error:
        os._exit(1)  # A normal exit would wait for collectives that cannot complete.


def prefetch_map[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    prefetch_count: int,
    thread_count: int = 1,
) -> Iterator[Result]:
    """Like `map`, but computes up to `prefetch_count` later results in background threads."""
    pool = ThreadPoolExecutor(thread_count)
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], group_size: int = 1
) -> Iterator[Result]:
    """Like `map`, but in `THREAD_COUNT` threads, which take `group_size` items at a time."""
    groups = itertools.batched(items, group_size)
    results = prefetch_map(lambda x: list(map(function, x)), groups, 4 * THREAD_COUNT, THREAD_COUNT)
    return itertools.chain.from_iterable(results)
