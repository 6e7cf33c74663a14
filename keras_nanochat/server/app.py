"""The HTTP routes."""

import time
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from keras_nanochat.generation.engine import Engine
from keras_nanochat.server import jobs
from keras_nanochat.server.access import AccessMiddleware, AccessPolicy
from keras_nanochat.server.payloads import Payload, PayloadBuilder
from keras_nanochat.server.schemas import MAX_BODY_BYTES, APIError, ChatRequest, CompletionRequest
from keras_nanochat.server.streaming import GenerationResponse
from keras_nanochat.server.worker import DecodeWorker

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
MAX_INLINE_BYTES = 2**13  # A larger body is parsed and tokenized outside the event loop.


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

    def create_job(body: bytes, schema: type[ChatRequest | CompletionRequest]) -> jobs.DecodeJob:
        request = schema.parse_body(body)
        check_model(request.model)
        if isinstance(request, ChatRequest):
            return jobs.create_chat_job(request, engine)
        return jobs.create_completion_job(request, engine)

    async def create_response(
        request: Request, schema: type[ChatRequest | CompletionRequest]
    ) -> Response:
        if len(body := await _read_body(request)) <= MAX_INLINE_BYTES:
            job = create_job(body, schema)
        else:
            job = await run_in_threadpool(create_job, body, schema)
        return GenerationResponse(worker, PayloadBuilder(job, model_name, engine.lm.tokenizer))

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: Request) -> Response:
        return await create_response(request, ChatRequest)

    @app.post("/v1/completions")
    async def create_completion(request: Request) -> Response:
        return await create_response(request, CompletionRequest)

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

    @app.get("/static/{name}")
    async def get_static_file(name: str) -> Response:
        if not (path := static_files.get(name)):
            raise HTTPException(404)
        return FileResponse(path, headers=PAGE_HEADERS, media_type=MEDIA_TYPES[path.suffix])

    @app.get("/")
    async def get_page() -> Response:
        return await get_static_file("index.html")

    return app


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
