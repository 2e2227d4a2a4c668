"""The HTTP routes, with authentication and the limits on request size and on concurrent requests."""

import asyncio
import hmac
import ipaddress
import json
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import aclosing, suppress
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from detinfuse.inference.serving.completions import CompletionService
from detinfuse.inference.serving.protocol import MAX_BODY_BYTES, ApiError, parse_chat_request

MAX_OPEN_REQUESTS = 64
BODY_TIMEOUT_SECONDS = 60


def is_loopback(host: str | None) -> bool:
    """Return whether `host` is a loopback IP address or "localhost"."""
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


async def _read_body(request: Request) -> bytes:
    # This prevents CSRF: a browser posts other content types cross-origin without a CORS preflight.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "The Content-Type must be application/json")
    too_large_error = ApiError(
        413, f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MB", "request_too_large"
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large_error
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large_error
    except TimeoutError:
        raise ApiError(408, f"The request body did not arrive within {BODY_TIMEOUT_SECONDS} seconds") from None
    return bytes(body)


async def _run_until_disconnect(request: Request, awaitable: Awaitable[Any]) -> Any:
    """Return the result of `awaitable`, or cancel it and raise `ClientDisconnect` if the client disconnects first."""
    result_task = asyncio.ensure_future(awaitable)
    # A disconnect is the only ASGI message that can follow the request body.
    disconnect_task = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([result_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        if not result_task.done():
            raise ClientDisconnect
        return result_task.result()
    finally:
        result_task.cancel()
        disconnect_task.cancel()
        await asyncio.wait([result_task, disconnect_task])


async def _iter_server_sent_events(
    first_chunk: dict[str, Any], remaining_chunks: AsyncIterator[dict[str, Any]]
) -> AsyncIterator[str]:
    yield f"data: {json.dumps(first_chunk)}\n\n"
    try:
        async for chunk in remaining_chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
    except ApiError as error:
        yield f"data: {json.dumps(error.body)}\n\n"
    yield "data: [DONE]\n\n"


class ChatResponse(Response):
    """A response that also reads its request, so that it holds one slot from the first byte in to the last byte out."""

    def __init__(self, request: Request, service: CompletionService, request_slots: asyncio.Semaphore) -> None:
        super().__init__()
        self.request = request
        self.service = service
        self.request_slots = request_slots

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.request_slots.locked():
            message = f"The server is at its limit of {MAX_OPEN_REQUESTS} concurrent requests. Retry later"
            raise ApiError(429, message, "rate_limit_exceeded")
        async with self.request_slots:
            with suppress(ClientDisconnect):
                await self._send_completion(scope, receive, send)

    async def _send_completion(self, scope: Scope, receive: Receive, send: Send) -> None:
        chat_request = parse_chat_request(await _read_body(self.request))
        async with aclosing(self.service.iter_chunks(chat_request)) as chunks:
            # Headers are sent only after the first chunk, so that an earlier error still gets its HTTP status.
            first_chunk = await _run_until_disconnect(self.request, anext(chunks, None))
            if first_chunk is None:
                raise ApiError(502, "The upstream endpoint (model.endpoint.url) sent an empty response")
            response: Response
            if chat_request.stream:
                events = _iter_server_sent_events(first_chunk, chunks)
                response = StreamingResponse(events, media_type="text/event-stream")
            else:
                response = _build_json_response(first_chunk)
            await response(scope, receive, send)


def _build_json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, JSONResponse.media_type)


def build_app(service: CompletionService, api_key: str) -> FastAPI:
    """Build the ASGI application.

    Args:
        api_key: The bearer token that the `/v1` routes require. If it is empty, they require a loopback Host header.
    """
    # FastAPI's documentation pages are disabled, since they load scripts from other sites.
    app = FastAPI(openapi_url=None)
    request_slots = asyncio.Semaphore(MAX_OPEN_REQUESTS)
    model = {"id": service.model_name, "object": "model", "created": int(time.time()), "owned_by": "detinfuse"}

    async def check_authorization(request: Request) -> None:
        if api_key:
            header = request.headers.get("authorization", "")
            if not hmac.compare_digest(header.encode(), f"Bearer {api_key}".encode()):
                raise ApiError(401, "The API key in the Authorization header is missing or wrong", "invalid_api_key")
        # This prevents DNS rebinding, in which another site resolves its host name to this machine.
        elif not is_loopback(request.url.hostname):
            raise ApiError(403, "This server has no API key, so the Host header must be localhost or 127.0.0.1")

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def build_error_response(request: Request, error: Any) -> Response:
        if not isinstance(error, ApiError):
            error = ApiError(error.status_code, error.detail)
        headers = {"Retry-After": "1"} if error.status == 429 else None
        return _build_json_response(error.body, error.status, headers)

    @app.get("/health")
    async def get_health() -> Any:
        if not service.is_healthy:
            return _build_json_response({"status": "error"}, 503)
        return {"status": "ok"}

    @app.get("/v1/models", dependencies=[Depends(check_authorization)])
    async def list_models() -> Any:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}", dependencies=[Depends(check_authorization)])
    async def get_model(name: str) -> Any:
        if name != service.model_name:
            raise ApiError(404, f"Unknown model. This server has only {service.model_name}", "model_not_found")
        return model

    @app.post("/v1/chat/completions", dependencies=[Depends(check_authorization)])
    async def create_chat_completion(request: Request) -> Response:
        return ChatResponse(request, service, request_slots)

    return app
