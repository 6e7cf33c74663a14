"""Running a job for the lifetime of its HTTP response."""

import asyncio
import json
from collections.abc import AsyncIterator

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from keras_nanochat.server.choices import Choice
from keras_nanochat.server.payloads import Payload, PayloadBuilder
from keras_nanochat.server.schemas import APIError
from keras_nanochat.server.worker import DecodeWorker, EventQueue

# X-Accel-Buffering keeps a reverse proxy from holding back the events.
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class GenerationResponse(Response):
    """Sends a completion as JSON or as server-sent events.

    It submits and releases the sequences itself, so a disconnect frees their batch slots whether
    they are streamed or not, and whether they are running or waiting.
    """

    def __init__(self, worker: DecodeWorker, builder: PayloadBuilder) -> None:
        self.worker, self.builder, self.job = worker, builder, builder.job
        self.background = None
        self.job_headers = {"X-Dropped-Messages": str(self.job.dropped_count)}
        stop_strings, sequences = self.job.request.stop, self.job.sequences
        self.choices = [
            Choice(index, builder.tokenizer, sequence.remaining_tokens, stop_strings, prefix)
            for index, (sequence, prefix) in enumerate(
                zip(sequences, self.job.prefixes, strict=True)
            )
        ]
        self.events: EventQueue = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.worker.submit_sequences(self.job.sequences, self.events)
        try:
            async with asyncio.TaskGroup() as group:
                send_response = self._send_stream if self.job.request.stream else self._send_body
                sender = group.create_task(send_response(scope, receive, send))
                # The request's body has been read, so the next message is the disconnect.
                listener = asyncio.ensure_future(receive())
                listener.add_done_callback(lambda _: sender.cancel())
                sender.add_done_callback(lambda _: listener.cancel())
        finally:
            for sequence in self.job.sequences:
                self.worker.release_sequence(sequence)

    async def _iterate_updates(self) -> AsyncIterator[list[Choice]]:
        """Yields the choices that each batch of tokens extends. Raises APIError on a failure."""
        first_index = self.job.sequences[0].index
        while not all(choice.finish_reason for choice in self.choices):
            if isinstance(event := await self.events.get(), APIError):
                raise event
            updated = (self.choices[row - first_index] for row in sorted({x.row for x in event}))
            choices = [choice for choice in updated if not choice.finish_reason]
            for token in event:
                self.choices[token.row - first_index].add_token(token)
            for choice in choices:
                if choice.finish_reason:
                    self.worker.release_sequence(self.job.sequences[choice.index])
            yield choices

    def _count_tokens(self) -> int:
        return sum(choice.token_count for choice in self.choices)

    async def _send_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._iterate_updates():
                pass
        except APIError as error:
            return await error.build_response()(scope, receive, send)
        deltas = [choice.pop_delta() for choice in self.choices]
        payload = self.builder.build_payload(deltas, self._count_tokens())
        await JSONResponse(payload, headers=self.job_headers)(scope, receive, send)

    async def _send_stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_events(payloads: list[Payload], is_last: bool = False) -> None:
            lines = [*map(json.dumps, payloads), "[DONE]"] if is_last else map(json.dumps, payloads)
            body = "".join(f"data: {line}\n\n" for line in lines).encode()
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        self.media_type, self.status_code = "text/event-stream", 200
        self.init_headers(STREAM_HEADERS | self.job_headers)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            async for choices in self._iterate_updates():
                deltas = [choice.pop_delta() for choice in choices]
                if deltas := [x for x in deltas if x.text or x.tokens or x.finish_reason]:
                    await send_events([self.builder.build_payload([delta]) for delta in deltas])
        except APIError as error:
            return await send_events([dict(error.body)], is_last=True)
        usage = self.builder.build_payload([], self._count_tokens())
        await send_events([usage] if self.job.request.stream_options.include_usage else [], True)
