"""The HTTP routes, and the `Host`, `Origin` and API key checks that precede them."""

import asyncio
import contextlib
import fnmatch
import ipaddress
import json
import mimetypes
import re
import secrets
import threading
import time
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

from fastapi import Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, JSONResponse, Response, StreamingResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from keras_nanochat.config.commands.inference import ServeSettings, is_loopback
from keras_nanochat.generation.engine import Engine
from keras_nanochat.server import jobs
from keras_nanochat.server.jobs import DecodeJob, Event, Payload
from keras_nanochat.server.schemas import ERROR_HEADERS, MAX_BODY_BYTES, APIError
from keras_nanochat.server.worker import DecodeWorker

_HOST_HEADER = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+)(?::\d+)?")
PAGE_PATHS = re.compile(r"/|/static/[\w.-]+")  # The web chat's files hold no secret.
JOB_CLASSES: dict[str, type[DecodeJob]] = {
    "/v1/chat/completions": jobs.ChatJob,
    "/v1/completions": jobs.CompletionJob,
    "/v1/responses": jobs.ResponseJob,
}
STATIC_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
# Unlike the module's functions, it ignores the Windows registry, where ".js" may be text/plain.
MEDIA_TYPES = mimetypes.MimeTypes()
PAGE_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
# X-Accel-Buffering keeps a reverse proxy from holding back the events.
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
DROPPED_HEADER = "X-Dropped-Messages"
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
        own_origins = f"http://{host}", f"https://{host}"
        if origin not in (None, *own_origins, *self.settings.allowed_origins):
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


def _is_equal(key: str, expected: str) -> bool:
    return secrets.compare_digest(key.encode(), expected.encode())


def create_app(
    engine: Engine, worker: DecodeWorker, policy: AccessPolicy, model_name: str
) -> FastAPI:
    """Returns the application. The caller starts and stops `worker`."""

    async def check_access(request: Request) -> None:
        policy.check_request(request.scope["path"], request.headers)

    # The dependency precedes every route. FastAPI's docs pages would use a CDN.
    app = FastAPI(dependencies=[Depends(check_access)], openapi_url=None, redirect_slashes=False)
    if origins := policy.settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[DROPPED_HEADER],
        )
    for error_type in (APIError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_type, _handle_error)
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

    async def create_response(request: Request) -> Response:
        body, job_class = await _read_body(request), JOB_CLASSES[request.scope["path"]]
        if len(body) <= MAX_INLINE_BYTES:
            job = create_job(body, job_class)
        else:
            job = await run_in_threadpool(create_job, body, job_class)
        worker.submit_job(job)
        # The body has been read, so the next message is a disconnect or the end of the response.
        # It frees the job's sequences, whether they are streamed or not, and running or waiting.
        listener = asyncio.ensure_future(request.receive())
        listener.add_done_callback(lambda _: worker.update_job(job, APIError(400, "Disconnected.")))
        headers = {DROPPED_HEADER: str(job.dropped_count)}
        if job.request.stream:
            headers |= STREAM_HEADERS
            return StreamingResponse(_stream_events(job), 200, headers, "text/event-stream")
        async for _ in job.iterate_updates():
            pass
        return JSONResponse(job.build_body(), headers=headers)

    for path in JOB_CLASSES:
        app.post(path)(create_response)

    @app.get("/v1/models")
    async def list_models() -> Payload:
        return {"object": "list", "data": [model_payload]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Payload:
        check_model(name)
        return model_payload

    @app.get("/health")
    async def get_health() -> Payload:
        return {"status": "ok", "sequences": len(worker.reservations)}

    @app.get("/")
    @app.get("/static/{name}")
    async def get_static_file(name: str = "index.html") -> Response:
        if not (path := STATIC_FILES.get(name)):
            raise HTTPException(404)
        return FileResponse(path, headers=PAGE_HEADERS, media_type=MEDIA_TYPES.guess_type(name)[0])

    return app


async def _stream_events(job: DecodeJob) -> AsyncIterator[str]:
    """Yields the server-sent events of each update as one HTTP chunk."""
    yield _format_events(job.build_start_events())
    with contextlib.suppress(APIError):  # It is `job.error`, which the last events report.
        async for choices in job.iterate_updates():
            deltas = [choice.pop_delta() for choice in choices]
            deltas = [delta for delta in deltas if delta.text or delta.finish_reason]
            yield _format_events(map(job.build_delta_event, deltas))
    yield _format_events(job.build_end_events(job.error))


def _format_events(events: Iterable[Event]) -> str:
    lines = []
    for event in events:
        if isinstance(event, dict) and "type" in event:  # Only the Responses API names its events.
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
    return "".join(lines)


async def _read_body(request: Request) -> bytes:
    """Stops at the limit. FastAPI's own limit would answer in plain text."""
    body, declared_length = bytearray(), int(request.headers.get("content-length", 0))
    async for chunk in request.stream():
        body += chunk
        if max(len(body), declared_length) > MAX_BODY_BYTES:
            message = f"The request body exceeds the limit of {MAX_BODY_BYTES:,} bytes."
            raise APIError(413, message, code="request_too_large")
    return bytes(body)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path:.100}: {error.detail}."
        error = APIError(error.status_code, message)
    elif isinstance(error, ClientDisconnect):
        error = APIError(400, "The request body is incomplete.")
    elif not isinstance(error, APIError):
        error = APIError(500, "Internal error. See the server's log.")
    return JSONResponse(error.body, error.status, ERROR_HEADERS.get(error.status))
