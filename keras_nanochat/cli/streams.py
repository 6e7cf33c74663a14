"""Keeps a command's standard output for its result, which other programs parse."""

import contextlib
import sys


def redirect_stdout_to_stderr() -> contextlib.AbstractContextManager:
    """Returns a context that sends `sys.stdout` to stderr.

    Keras, kagglehub and the user's own code print messages there. kagglehub keeps the stream that
    it finds at import, so imports need this context too.
    """
    return contextlib.redirect_stdout(sys.stderr)
