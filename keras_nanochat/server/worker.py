"""The thread that decodes the sequences of all requests in one batch."""

import asyncio
import functools
import itertools
import queue
import threading
import time
from collections.abc import Callable, Collection, Sequence

import keras
import numpy as np

from keras_nanochat.generation.scheduler import NON_FINITE_MESSAGE, Scheduler, SequenceState, Token
from keras_nanochat.generation.shape_policy import MAX_CAPACITY
from keras_nanochat.model.kv_cache import PREFILL_CHUNK_SIZE
from keras_nanochat.server.choices import Choice
from keras_nanochat.server.jobs import DecodeJob
from keras_nanochat.server.schemas import APIError
from keras_nanochat.utils.logging import logger

PUBLISH_INTERVAL_SECONDS = 0.04  # An HTTP chunk per call would slow a small model down.
SHUTDOWN_MESSAGE = "The server is shutting down."


class DecodeWorker:
    """Runs `scheduler` in a thread, and passes its tokens to the jobs in the event loop.

    Only the thread uses the scheduler, and only the event loop uses `reservations`. Each sends the
    other functions to call, which the thread does between two compiled calls.

    Attributes:
        max_sequence_count: The limit on running and waiting sequences together.
        reservations: The job and the choice of each such sequence, by the sequence's `index`.
    """

    def __init__(self, scheduler: Scheduler, max_queue_length: int) -> None:
        self.scheduler = scheduler
        self.max_sequence_count = scheduler.policy.batch_sizes[-1] + max_queue_length
        self.reservations: dict[int, tuple[DecodeJob, Choice]] = {}
        self._indices = itertools.count()
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._is_running = True
        self._distribution = keras.distribution.distribution()  # Keras's is thread-local.
        self.thread = threading.Thread(target=self._run_loop, name="decode", daemon=True)

    def stop_thread(self) -> None:
        """Ends unfinished jobs with a 503, frees the KV cache, and waits for the thread."""
        self._is_running = False
        self._commands.put(lambda: None)  # wakes an idle thread
        self.thread.join()

    # These methods run in the event loop.

    def submit_job(self, job: DecodeJob) -> None:
        """Reserves and queues the job's sequences, or raises APIError."""
        self._event_loop = asyncio.get_running_loop()
        if not self._is_running:
            raise APIError(503, SHUTDOWN_MESSAGE)
        limit = f"{self.max_sequence_count} sequences (--batch-size plus --max-queue-length)"
        if len(job.choices) > self.max_sequence_count:
            raise APIError(400, f"{len(job.choices)} choices exceed the limit of {limit}.", "n")
        if len(self.reservations) + len(job.choices) > self.max_sequence_count:
            raise APIError(429, f"The server is at its limit of {limit}.", code="queue_full")
        for sequence, choice in zip(job.sequences, job.choices, strict=True):
            sequence.index = next(self._indices)
            self.reservations[sequence.index] = job, choice
        self._commands.put(functools.partial(self._start_job, job))

    def update_job(self, job: DecodeJob, error: APIError | None = None) -> None:
        """Wakes the job's response, and frees its finished sequences, or all after an `error`."""
        job.error = job.error or error
        job.updated.set()
        for sequence, choice in zip(job.sequences, job.choices, strict=True):
            if (job.error or choice.finish_reason) and self.reservations.pop(sequence.index, None):
                self._commands.put(functools.partial(self.scheduler.cancel_request, sequence))

    def _receive_tokens(self, tokens: list[Token]) -> None:
        jobs = set()
        for token in tokens:
            if token.row in self.reservations:
                job, choice = self.reservations[token.row]
                choice.add_token(token)
                jobs.add(job)
        for job in jobs:
            self.update_job(job)

    def _receive_error(self, indices: Collection[int], error: APIError) -> None:
        for job in {job for index, (job, _) in self.reservations.items() if index in indices}:
            self.update_job(job, error)

    # These methods run in the thread.

    def _call_in_event_loop(self, function: Callable, *args: object) -> None:
        if self._event_loop:  # Otherwise, no job was ever submitted.
            self._event_loop.call_soon_threadsafe(function, *args)

    def _run_loop(self) -> None:
        keras.distribution.set_distribution(self._distribution)
        scheduler, tokens, publish_time = self.scheduler, [], 0.0
        while self._is_running:
            # Without a sequence to decode, this waits for a command.
            for _ in range(max(self._commands.qsize(), 0 if scheduler.has_requests else 1)):
                self._commands.get()()
            tokens += self._decode_tokens() if scheduler.has_requests else []
            if tokens and (scheduler.has_finished_sequence or time.monotonic() >= publish_time):
                self._call_in_event_loop(self._receive_tokens, tokens)
                tokens, publish_time = [], time.monotonic() + PUBLISH_INTERVAL_SECONDS
        scheduler.release_cache()
        error = APIError(503, SHUTDOWN_MESSAGE)
        self._call_in_event_loop(self._receive_error, self.reservations, error)

    def _start_job(self, job: DecodeJob) -> None:
        """Scores one prompt in each call, so other jobs continue, and then adds the sequences."""
        if job.error:
            return
        try:
            if not self.scheduler.has_requests:  # A model in memory may have been trained since.
                self.scheduler.refresh_weights()
            if prompts := job.scored_prompts[len(job.prompt_records) :]:
                job.prompt_records.append(compute_prompt_records(self.scheduler, prompts[0]))
                return self._commands.put(functools.partial(self._start_job, job))
        except Exception as error:
            return self._fail_sequences(job.sequences, error)
        if not all(np.isfinite(records).all() for records in job.prompt_records):
            self._fail_sequences(job.sequences)
        elif job.max_tokens:
            for sequence in job.sequences:
                self.scheduler.add_request(sequence)
        else:
            self._call_in_event_loop(self.update_job, job)

    def _decode_tokens(self) -> list[Token]:
        """Returns the tokens of one compiled call, and fails the sequences that it cannot serve."""
        scheduler = self.scheduler
        sequences = [*filter(None, scheduler.slots), *scheduler.waiting]
        try:
            tokens = scheduler.decode_tokens()
        except Exception as error:
            # The call may have consumed the KV cache of every sequence that no longer waits. If
            # there is none, the cause is the first waiting sequence's prefill.
            started_count = len(sequences) - len(scheduler.waiting)
            self._fail_sequences(sequences[: max(started_count, 1)], error)
            scheduler.release_cache()
            return []
        if scheduler.failed_sequences:
            self._fail_sequences(scheduler.failed_sequences)
            scheduler.failed_sequences.clear()
        return tokens

    def _fail_sequences(
        self, sequences: Sequence[SequenceState], error: Exception | None = None
    ) -> None:
        """Ends their jobs with a 500, for a device's `error` or else for non-finite logits."""
        message = NON_FINITE_MESSAGE
        if error:
            message = f"Decoding failed with {type(error).__name__}. See the server's log."
        logger.error(f"error: {message}", exc_info=error)
        for sequence in sequences:
            self.scheduler.cancel_request(sequence)
        indices = {sequence.index for sequence in sequences}
        self._call_in_event_loop(self._receive_error, indices, APIError(500, message))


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
