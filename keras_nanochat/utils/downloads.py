"""Retries with exponential backoff, for every download."""

import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import tenacity

from keras_nanochat.utils.logging import logger

MAX_ATTEMPTS = 8  # about two minutes
MAX_OUTAGE_ATTEMPTS = 36  # about 30 minutes, for data that a run in progress needs
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 1.0, 60.0
TIMEOUT_SECONDS = 30.0  # For connecting, and between two reads.
TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)
# Base classes of network errors, by name, because each HTTP client has its own hierarchy.
_NETWORK_ERROR_NAMES = {
    *("ConnectionError", "TimeoutError"),  # the standard library and requests
    *("Timeout", "ChunkedEncodingError"),  # requests
    *("TimeoutException", "NetworkError", "RemoteProtocolError"),  # httpx, for huggingface_hub
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp, for gcsfs
}
# The Hub serves large files through hf_xet, which raises RuntimeError with one of these texts.
_XET_ERROR_PATTERN = re.compile(r"CAS (Client|service) error", re.IGNORECASE)
_XET_STATUS_PATTERN = re.compile(r"HTTP status [a-z ]*\((\d{3})")


def is_transient_error(error: BaseException | None) -> bool:
    """Returns whether `error` or its cause is a network error, or an HTTP status worth retrying."""
    if error is None or isinstance(error, huggingface_hub.errors.OfflineModeIsEnabled):
        return False
    response = getattr(error, "response", None)
    if status_code := getattr(response, "status_code", None) or getattr(error, "code", None):
        return status_code in TRANSIENT_STATUS_CODES
    if isinstance(error, RuntimeError) and _XET_ERROR_PATTERN.search(str(error)):
        status = _XET_STATUS_PATTERN.search(str(error))
        return status is None or int(status[1]) in TRANSIENT_STATUS_CODES
    class_names = {base.__name__ for base in type(error).__mro__}
    return bool(class_names & _NETWORK_ERROR_NAMES) or is_transient_error(error.__cause__)


def retry_download[Result](
    function: Callable[[], Result],
    description: str,
    hint: str = "Check the network connection and disk space, then retry.",
    max_attempts: int | None = None,
) -> Result:
    """Returns `function()`, and retries it with exponential backoff after a transient error.

    Any other error, or the last one, is raised as `OSError` with `description` and `hint`.
    """
    max_attempts = max_attempts or MAX_ATTEMPTS

    def log_retry(state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        logger.warning(
            f"Attempt {state.attempt_number} of {max_attempts} to fetch {description} failed "
            f"({_format_error(error)}). Retrying in {state.upcoming_sleep:.0f} s."
        )

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient_error),
        stop=tenacity.stop_after_attempt(max_attempts),
        wait=tenacity.wait_exponential(INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS),
        before_sleep=log_retry,
        sleep=_sleep_unless_exiting,
        reraise=True,
    )
    try:
        return retrying(function)
    except Exception as error:
        raise OSError(f"Could not fetch {description}: {_format_error(error)}\n{hint}") from error


def _sleep_unless_exiting(seconds: float) -> None:
    """Sleeps, but lets the interpreter exit, which first joins the threads that prefetch data."""
    with ThreadPoolExecutor(1) as pool:
        for _ in range(round(seconds)):
            pool.submit(time.sleep, 1).result()  # `submit` raises once the interpreter is exiting.


def _format_error(error: BaseException | None) -> str:
    """Returns the first line of `error`, or of its cause if that has the HTTP status."""
    if error and hasattr(error.__cause__, "response") and not hasattr(error, "response"):
        error = error.__cause__
    return str(error).strip().partition("\n")[0] or type(error).__name__
