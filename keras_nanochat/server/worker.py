"""The thread that decodes requests, and the text of each of their choices."""

import asyncio
import collections
import concurrent.futures
import functools
import itertools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import keras
import numpy as np

from keras_nanochat.generation.detokenizer import Detokenizer
from keras_nanochat.generation.scheduler import NON_FINITE_MESSAGE, Scheduler, SequenceState, Token
from keras_nanochat.generation.shape_policy import MAX_CAPACITY
from keras_nanochat.model.kv_cache import PREFILL_CHUNK_SIZE
from keras_nanochat.server.schemas import MAX_STOP_LENGTH, APIError
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils.logging import logger

type FinishReason = Literal["stop", "length"]
POLL_SECONDS = 0.05
PUBLISH_INTERVAL_SECONDS = 0.04  # An HTTP chunk per call would slow a small model down.

type Event = list[Token] | APIError
type EventQueue = asyncio.Queue[Event]


class TokenSpan(NamedTuple):
    """A token, its `position` among the choice's tokens, and its character `offset` in the text."""

    id: int
    position: int
    offset: int


class Delta(NamedTuple):
    """New text of one choice, the tokens that start in it, and the calls that end in it."""

    choice_index: int
    text: str
    tokens: list[TokenSpan]
    calculator_spans: list[tuple[int, int]]  # the character offsets of each `<<...=...>>`
    finish_reason: FinishReason | None


class Choice:
    """Turns a sequence's tokens into deltas. Text that may begin a stop string is buffered.

    Attributes:
        token_count: The tokens generated so far, including a stop token or stop string.
        finish_reason: None until the choice is finished.
    """

    def __init__(
        self,
        index: int,
        tokenizer: NanochatTokenizer,
        max_tokens: int,
        stop_strings: Sequence[str],
        reports_stop_token: bool = False,
    ) -> None:
        self.index, self.max_tokens, self.stop_strings = index, max_tokens, stop_strings
        self.token_count = 0
        self.finish_reason: FinishReason | None = None if max_tokens else "length"
        self._detokenizer = Detokenizer(tokenizer)
        self._reports_stop_token = reports_stop_token
        self._call_start_id = tokenizer.token_to_id("<|python_start|>")
        self._result_end_id = tokenizer.token_to_id("<|output_end|>")
        self._buffer, self._buffer_offset, self._call_offset = "", 0, 0
        self._calculator_spans: list[tuple[int, int]] = []
        self._spans: collections.deque[TokenSpan] = collections.deque()
        self._has_stop_string = False

    def add_token(self, token: Token) -> None:
        """Consumes the next token, unless the choice is finished."""
        if self.finish_reason:
            return
        search_start = max(0, len(self._buffer) - MAX_STOP_LENGTH)
        if not token.stops or self._reports_stop_token:
            offset = self._buffer_offset + len(self._buffer)
            self._spans.append(TokenSpan(token.id, self.token_count, offset))
        self._buffer += self._detokenizer.add_token(token.id)  # A stop token has no text.
        end = self._buffer_offset + len(self._buffer)
        if token.id == self._call_start_id:
            self._call_offset = end - len("<<")
        elif token.id == self._result_end_id and not token.sampled:
            self._calculator_spans.append((self._call_offset, end))
        self.token_count += 1
        if token.stops or self.token_count == self.max_tokens:
            self._buffer += self._detokenizer.flush_text()
            self.finish_reason = "stop" if token.stops else "length"
        if starts := {self._buffer.find(x, search_start) for x in self.stop_strings} - {-1}:
            self._buffer = self._buffer[: min(starts)]
            self.finish_reason, self._has_stop_string = "stop", True

    def pop_delta(self) -> Delta:
        """Returns what has become final since the last call."""
        length = len(self._buffer) if self.finish_reason else self._find_partial_stop()
        text, self._buffer = self._buffer[:length], self._buffer[length:]
        self._buffer_offset += length
        is_complete, spans = self.finish_reason and not self._has_stop_string, []
        while self._spans and (is_complete or self._spans[0].offset < self._buffer_offset):
            spans.append(self._spans.popleft())
        calls = [span for span in self._calculator_spans if span[1] <= self._buffer_offset]
        del self._calculator_spans[: len(calls)]
        return Delta(self.index, text, spans, calls, self.finish_reason)

    def _find_partial_stop(self) -> int:
        """Returns where the longest suffix of the buffer starts that begins a stop string."""
        length = len(self._buffer)
        for start in range(max(0, length - max(map(len, self.stop_strings), default=0)), length):
            if any(stop.startswith(self._buffer[start:]) for stop in self.stop_strings):
                return start
        return length


class Subscription(NamedTuple):
    """An unfinished sequence, and the queue of the request that it belongs to."""

    sequence: SequenceState
    events: EventQueue


class DecodeWorker:
    """Decodes the sequences of all requests in one batch.

    The event loop calls `submit_sequences` and `release_sequence`. Between compiled calls, the
    thread puts a request's new tokens, or an error, on that request's queue.

    Attributes:
        max_sequence_count: The limit on running and waiting sequences together.
        reserved_indices: The `index` of each sequence that was submitted and is not yet released.
    """

    def __init__(self, scheduler: Scheduler, max_queue_length: int) -> None:
        self.scheduler = scheduler
        self.max_sequence_count = scheduler.policy.batch_sizes[-1] + max_queue_length
        self.reserved_indices: set[int] = set()
        self._indices = itertools.count()
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._subscriptions: dict[int, Subscription] = {}  # Only the thread uses it.
        self._pending_tokens: dict[EventQueue, list[Token]] = collections.defaultdict(list)
        self._next_publish_time = 0.0
        self._is_accepting = self._is_running = True
        self._distribution = keras.distribution.distribution()  # Keras's is thread-local.
        self._thread = threading.Thread(target=self._run_loop, name="decode", daemon=True)

    def start_thread(self) -> None:
        """Starts the thread, which then reports to the running event loop."""
        self._event_loop = asyncio.get_running_loop()
        self._thread.start()

    async def stop_thread(self) -> None:
        """Ends unfinished requests with a 503, and waits for the thread."""
        self._is_accepting = False
        self._commands.put(self._shut_down)
        while self._thread.is_alive():  # An executor cannot run `join` at interpreter exit.
            await asyncio.sleep(POLL_SECONDS)

    def submit_sequences(self, sequences: Sequence[SequenceState], events: EventQueue) -> None:
        """Gives the sequences consecutive indices and queues them, or raises APIError."""
        if not self._is_accepting:
            raise _build_shutdown_error()
        limit = f"{self.max_sequence_count} sequences (--batch-size plus --max-queue-length)"
        if len(sequences) > self.max_sequence_count:
            raise APIError(400, f"{len(sequences)} choices exceed the limit of {limit}.", "n")
        if len(self.reserved_indices) + len(sequences) > self.max_sequence_count:
            raise APIError(429, f"The server is at its limit of {limit}.", code="queue_full")
        for sequence in sequences:
            sequence.index = next(self._indices)
            self.reserved_indices.add(sequence.index)
        self._commands.put(functools.partial(self._add_sequences, sequences, events))

    def release_sequence(self, sequence: SequenceState) -> None:
        """Frees a sequence's reservation, and its batch slot if it is unfinished. Idempotent."""
        if sequence.index in self.reserved_indices:
            self.reserved_indices.remove(sequence.index)
            self._commands.put(functools.partial(self._remove_sequence, sequence))

    async def score_prompt(self, prompt: list[int]) -> np.ndarray:
        """Runs `compute_prompt_records` in the thread, between two decode calls."""
        future = concurrent.futures.Future[np.ndarray]()

        def set_result() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(compute_prompt_records(self.scheduler, prompt))
                except Exception as error:
                    future.set_exception(_log_device_error(error))

        if not self._is_accepting:
            raise _build_shutdown_error()
        self._commands.put(set_result)
        if not np.isfinite(records := await asyncio.wrap_future(future)).all():
            raise APIError(500, NON_FINITE_MESSAGE)
        return records

    def _run_loop(self) -> None:
        keras.distribution.set_distribution(self._distribution)
        is_idle = True
        while self._is_running:
            if not self.scheduler.has_requests or not self._commands.empty():
                is_idle |= not self.scheduler.has_requests
                self._commands.get()()
                continue
            try:
                if is_idle:  # A model in memory may have been trained since the last request.
                    self.scheduler.refresh_weights()
                self._publish_tokens(self.scheduler.decode_tokens())
            except Exception as error:
                self._recover_from_error(error)
            is_idle = False

    def _add_sequences(self, sequences: Sequence[SequenceState], events: EventQueue) -> None:
        for sequence in (sequence for sequence in sequences if sequence.remaining_tokens):
            self._subscriptions[sequence.index] = Subscription(sequence, events)
            self.scheduler.add_request(sequence)

    def _remove_sequence(self, sequence: SequenceState) -> None:
        if self._subscriptions.pop(sequence.index, None):
            self.scheduler.cancel_request(sequence)

    def _publish_tokens(self, tokens: list[Token]) -> None:
        """Sends new tokens when the interval has passed, or at once if a sequence has finished."""
        for token in tokens:
            self._pending_tokens[self._subscriptions[token.row].events].append(token)
        updated = (self._subscriptions[index].sequence for index in {x.row for x in tokens})
        finished = [sequence for sequence in updated if not sequence.remaining_tokens]
        if finished or time.monotonic() >= self._next_publish_time:
            self._publish_events(list(self._pending_tokens.items()))
            self._pending_tokens.clear()
            self._next_publish_time = time.monotonic() + PUBLISH_INTERVAL_SECONDS
        for sequence in finished:
            del self._subscriptions[sequence.index]
        if failed_sequences := self.scheduler.failed_sequences:
            logger.error(f"error: {NON_FINITE_MESSAGE}")
            self._fail_sequences(failed_sequences, APIError(500, NON_FINITE_MESSAGE))
            failed_sequences.clear()

    def _publish_events(self, events: Sequence[tuple[EventQueue, Event]]) -> None:
        def put_events() -> None:
            for event_queue, event in events:
                event_queue.put_nowait(event)

        self._event_loop.call_soon_threadsafe(put_events)

    def _fail_sequences(self, sequences: Sequence[SequenceState], error: APIError) -> None:
        self._publish_events([(self._subscriptions[s.index].events, error) for s in sequences])
        for sequence in sequences:
            self._remove_sequence(sequence)

    def _recover_from_error(self, error: Exception) -> None:
        """Fails the running sequences, because a failed call may have consumed their KV cache."""
        waiting = set(self.scheduler.waiting)
        started = [s for s, _ in self._subscriptions.values() if s not in waiting]
        # With an empty batch, the cause is the first waiting sequence's prefill.
        first_waiting = [] if any(self.scheduler.slots) else list(self.scheduler.waiting)[:1]
        self._fail_sequences(started + first_waiting, _log_device_error(error))
        self.scheduler.release_cache()

    def _shut_down(self) -> None:
        self._is_running = False
        self._fail_sequences([s for s, _ in self._subscriptions.values()], _build_shutdown_error())
        self.scheduler.release_cache()


def compute_prompt_records(scheduler: Scheduler, prompt: list[int]) -> np.ndarray:
    """Returns the record of log probabilities of each token of `prompt` after the first."""
    runner, size = scheduler.runner, PREFILL_CHUNK_SIZE
    weights, records = runner.get_packed_weights(), []
    cache = runner.allocate_cache(scheduler.policy.replica_count, MAX_CAPACITY)
    ids = np.pad(np.array(prompt, "int32"), (0, size))
    for start in range(0, len(prompt), size):
        chunk, targets = prompt[start : start + size], ids[start + 1 : start + size + 1]
        hidden, cache = runner.extend_sequences(weights, cache, [chunk], [start], size)
        records.append(runner.compute_logprob_records(weights, hidden[0], targets))
    return np.concatenate(list(map(keras.ops.convert_to_numpy, records)))[: len(prompt) - 1]


def _log_device_error(error: Exception) -> APIError:
    """Logs the traceback, and returns the error for the client."""
    logger.error("error: Decoding failed.", exc_info=error)
    return APIError(500, f"Decoding failed with {type(error).__name__}. See the server's log.")


def _build_shutdown_error() -> APIError:
    return APIError(503, "The server is shutting down.")
