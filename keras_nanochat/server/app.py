"""The HTTP routes, and the `Host`, `Origin` and API key checks that precede them."""

import asyncio
import fnmatch
import functools
import ipaddress
import json
import re
import secrets
import threading
import time
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, JSONResponse, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from keras_nanochat.config.commands.inference import ServeSettings, is_loopback
from keras_nanochat.generation.engine import Engine
from keras_nanochat.server.jobs import (
    ChatJob,
    CompletionJob,
    DecodeJob,
    Event,
    Payload,
    ResponseJob,
)
from keras_nanochat.server.schemas import MAX_BODY_BYTES, APIError
from keras_nanochat.server.worker import Choice, DecodeWorker, EventQueue

_HOST_HEADER = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+)(?::\d+)?")
PAGE_PATHS = re.compile(r"/|/static/[\w.-]+")  # The web chat's files hold no secret.
JOB_CLASSES: dict[str, type[DecodeJob]] = {
    "/v1/chat/completions": ChatJob,
    "/v1/completions": CompletionJob,
    "/v1/responses": ResponseJob,
}
STATIC_DIRECTORY = Path(__file__).parent / "static"
# Python's `mimetypes` reads the Windows registry, where ".js" may be text/plain.
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
PAGE_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
# X-Accel-Buffering keeps a reverse proxy from holding back the events.
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
MAX_INLINE_BYTES = 2**13  # A larger body is parsed and tokenized outside the event loop.


class AccessPolicy:
    """Keeps other websites and other machines away from the API.

    The `Host` check stops DNS rebinding, and the `Origin` check stops cross-site requests.

    Attributes:
        notebook_token: A random secret that replaces all three checks, once it is issued. A
            notebook's proxy sends unpredictable `Host` and `Origin` headers. Browsers never attach
            the token by themselves, so no other website can send it.
        page_requested: Set by each request for the web chat, once that token is issued.
    """

    def __init__(self, settings: ServeSettings) -> None:
        self.settings, self.api_key = settings, settings.get_api_key()
        self.notebook_token: str | None = None
        self.page_requested = threading.Event()

    def issue_notebook_token(self) -> str:
        """Returns the token, which is valid until the server stops."""
        self.notebook_token = self.notebook_token or secrets.token_urlsafe()
        return self.notebook_token

    def check_request(self, path: str, headers: Headers) -> None:
        """Raises APIError unless the request may be served."""
        # The web chat sends X-API-Key, because a notebook's proxy may consume Authorization.
        scheme, _, bearer_token = headers.get("authorization", "").partition(" ")
        key = headers.get("x-api-key") or (bearer_token if scheme.lower() == "bearer" else "")
        is_page = PAGE_PATHS.fullmatch(path)
        if self.notebook_token and is_page:
            self.page_requested.set()
            return
        if self.notebook_token and _is_equal(key, self.notebook_token):
            return
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_allowed_host(host):
            message = f"The Host {host!r:.100} is not allowed. Add its name to --allowed-hosts."
            raise APIError(403, message, code="invalid_host")
        if origin not in (
            None,
            f"http://{host}",
            f"https://{host}",
            *self.settings.allowed_origins,
        ):
            message = f"The Origin {origin!r:.100} is not allowed. Add it to --allowed-origins."
            raise APIError(403, message, code="invalid_origin")
        if self.api_key and not is_page and not _is_equal(key, self.api_key):
            message = "The API key is missing or incorrect. Send `Authorization: Bearer KEY`."
            raise APIError(401, message, code="invalid_api_key")

    def _is_allowed_host(self, header: str) -> bool:
        if not (match := _HOST_HEADER.fullmatch(header)):
            return False
        name, patterns = match[1].strip("[]"), (self.settings.host, *self.settings.allowed_hosts)
        if is_loopback(name) or any(fnmatch.fnmatchcase(name, x.lower()) for x in patterns):
            return True
        try:
            ipaddress.ip_address(name)  # Only a name can be rebound.
        except ValueError:
            return False
        return not is_loopback(self.settings.host)


class AccessMiddleware:
    """Applies a policy to every request, before its body is read."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self.app, self.policy = app, policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self.policy.check_request(scope["path"], Headers(scope=scope))
        except APIError as error:
            await error.build_response()(scope, receive, send)
        else:
            await self.app(scope, receive, send)


def _is_equal(key: str, expected: str) -> bool:
    return secrets.compare_digest(key.encode(), expected.encode())


def create_app(
    engine: Engine, worker: DecodeWorker, policy: AccessPolicy, model_name: str
) -> FastAPI:
    """Returns the application. The caller starts and stops `worker`."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # Its docs pages would use a CDN.
    app.add_middleware(AccessMiddleware, policy=policy)
    if origins := policy.settings.allowed_origins:
        options = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=origins, **options)  # type: ignore[arg-type]
    for error_type in (APIError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_type, _handle_error)
    static_files = {x.name: x for x in STATIC_DIRECTORY.iterdir() if x.suffix in MEDIA_TYPES}
    model_payload: Payload = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "keras-nanochat",
        "context_length": engine.lm.backbone.max_sequence_length,
        "is_chat_model": bool(engine.lm.is_chat_model),
    }

    def check_model(name: str | None) -> None:
        if name not in (None, model_name):
            message = f"The model {name!r:.100} does not exist. This server has {model_name!r}."
            raise APIError(404, message, "model", "model_not_found")

    def create_job(body: bytes, job_class: type[DecodeJob]) -> DecodeJob:
        request = job_class.schema.parse_body(body)
        check_model(request.model)
        return job_class(request, engine, model_name)

    async def create_response(job_class: type[DecodeJob], request: Request) -> Response:
        if len(body := await _read_body(request)) <= MAX_INLINE_BYTES:
            return GenerationResponse(worker, create_job(body, job_class))
        return GenerationResponse(worker, await run_in_threadpool(create_job, body, job_class))

    for path, job_class in JOB_CLASSES.items():
        app.add_route(path, functools.partial(create_response, job_class), ["POST"])

    @app.get("/v1/models")
    async def list_models() -> Payload:
        return {"object": "list", "data": [model_payload]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Payload:
        check_model(name)
        return model_payload

    @app.get("/health")
    async def get_health() -> Payload:
        return {"status": "ok", "sequences": len(worker.reserved_indices)}

    @app.get("/")
    @app.get("/static/{name}")
    async def get_static_file(name: str = "index.html") -> Response:
        if not (path := static_files.get(name)):
            raise HTTPException(404)
        return FileResponse(path, headers=PAGE_HEADERS, media_type=MEDIA_TYPES[path.suffix])

    return app


class GenerationResponse(Response):
    """Sends a completion as JSON or as server-sent events.

    It submits and releases the sequences itself, so a disconnect frees their batch slots whether
    they are streamed or not, and whether they are running or waiting.
    """

    def __init__(self, worker: DecodeWorker, job: DecodeJob) -> None:
        self.worker, self.job, self.choices, self.background = worker, job, job.choices, None
        self.job_headers = {"X-Dropped-Messages": str(job.dropped_count)}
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
        for prompt in self.job.scored_prompts:
            self.job.prompt_records.append(await self.worker.score_prompt(prompt))
        if not self.job.max_tokens:
            yield self.choices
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

    async def _send_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._iterate_updates():
                pass
        except APIError as error:
            return await error.build_response()(scope, receive, send)
        await JSONResponse(self.job.build_body(), headers=self.job_headers)(scope, receive, send)

    async def _send_stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_events(events: Iterable[Event], is_last: bool = False) -> None:
            body = "".join(map(_format_event, events)).encode()
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        self.media_type, self.status_code = "text/event-stream", 200
        self.init_headers(STREAM_HEADERS | self.job_headers)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send_events(self.job.build_start_events())
        try:
            async for choices in self._iterate_updates():
                deltas = [choice.pop_delta() for choice in choices]
                if deltas := [x for x in deltas if x.text or x.tokens or x.finish_reason]:
                    await send_events(map(self.job.build_delta_event, deltas))
        except APIError as error:
            return await send_events(self.job.build_end_events(error), is_last=True)
        await send_events(self.job.build_end_events(None), is_last=True)


def _format_event(event: Event) -> str:
    """Only the Responses API names its events, by their "type"."""
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name_line = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name_line}data: {json.dumps(event)}\n\n"


async def _read_body(request: Request) -> bytes:
    """Stops at the limit. FastAPI's own limit would answer in plain text."""
    body = bytearray()
    if int(request.headers.get("content-length", 0)) <= MAX_BODY_BYTES:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                break
        else:
            return bytes(body)
    message = f"The request body exceeds the limit of {MAX_BODY_BYTES:,} bytes."
    raise APIError(413, message, code="request_too_large")


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case APIError():
            return error.build_response()
        case HTTPException():
            message = f"{request.method} {request.url.path:.100}: {error.detail}."
            return APIError(error.status_code, message).build_response()
        case ClientDisconnect():
            return APIError(400, "The request body is incomplete.").build_response()
    return APIError(500, "Internal error. See the server's log.").build_response()
