"""The package's logger. Messages go to stderr, which leaves stdout to results."""

import functools
import logging
import sys


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which notebooks and progress bars replace."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


logger = logging.getLogger("keras_nanochat")
logger.addHandler(_StderrHandler())
logger.setLevel(logging.INFO)
logger.propagate = False


@functools.cache
def log_once(message: str) -> None:
    """Logs the warning `message` unless this process has already logged it."""
    logger.warning(message)
