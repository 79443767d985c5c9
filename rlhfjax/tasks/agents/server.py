"""The HTTP endpoint, on a thread of its own. It only checks requests and carries them to the sampler's thread."""

import asyncio
import hashlib
import json
import resource
import secrets
import socket
import threading
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import uvicorn
from openai.types import Model
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from rlhfjax.errors import UserError, first_line
from rlhfjax.tasks.agents.wire import Answer, ApiError, ChatRequest, Delta, Writer, read_request
from rlhfjax.user_code.credentials import HIDDEN

MOST_BODY_BYTES = 8 * 2**20
HEARTBEAT_SECONDS = 0.25
"""The sampler's thread is woken this often, to see whether an agent has been silent for too long."""
LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")
Event = Delta | Answer | ApiError


class Exchange:
    """One request, between the two threads."""

    def __init__(self, request: ChatRequest) -> None:
        self.request, self.has_hung_up = request, False
        self.events: asyncio.Queue[Event] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def send(self, event: Event) -> None:
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self.events.put_nowait, event)


Inbox = deque[Exchange]


class Bell:
    """Wakes the sampler's thread."""

    def __init__(self) -> None:
        self._lock, self._rung = threading.Lock(), Future[None]()

    def ring(self, *_: Any) -> None:
        with self._lock:
            if not self._rung.done():
                self._rung.set_result(None)

    def next_ring(self) -> Future[None]:
        """Take it before looking for news, so that none is missed."""
        with self._lock:
            self._rung = Future() if self._rung.done() else self._rung
            return self._rung


class Endpoint:
    def __init__(self, model: str, host: str = "127.0.0.1", port: int = 0) -> None:
        """Listens at once; on any free port, if that is 0."""
        self._model, self.bell = model, Bell()
        self._inboxes: dict[bytes | None, Inbox] = {}
        try:
            listener = socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
            )
        except (OSError, OverflowError) as error:
            raise UserError(f"Cannot listen on {host}, port {port}: {first_line(error)}") from error
        self.base_url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        routes = [Route("/v1/models", self._models), Route("/v1/chat/completions", self._chat, methods=["POST"])]
        app = Starlette(routes=routes, exception_handlers={ApiError: _refusal, HTTPException: _refusal})
        # Agents seldom close their clients, whose idle connections would use up the process's files.
        options: Any = {
            "lifespan": "off",
            "ws": "none",
            "headers": [("connection", "close")],
            "timeout_graceful_shutdown": 1,
        }
        with suppress(ValueError, OSError):  # each waiting call takes two
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._server = uvicorn.Server(
            uvicorn.Config(app, log_config=None, log_level="critical", backlog=4096, **options)
        )
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(listener)], name="rlhfjax-http", daemon=True
        )
        self._thread.start()

    def admit(self, key: str | None, inbox: Inbox) -> None:
        """The requests that bear this key go to that inbox. With None, any request from this machine does."""
        self._inboxes[None if key is None else _digest(key)] = inbox

    def revoke(self, key: str) -> None:
        self._inboxes.pop(_digest(key), None)

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()

    async def _serve(self, listener: socket.socket) -> None:
        serving = asyncio.create_task(self._server.serve([listener]))
        while not (await asyncio.wait([serving], timeout=HEARTBEAT_SECONDS))[0]:
            self.bell.ring()

    def _inbox(self, request: Request) -> Inbox:
        if None in self._inboxes:
            # With no key, nothing else keeps out a page in the user's browser.
            if request.url.hostname not in LOOPBACK_NAMES or "origin" in request.headers:
                raise ApiError(403, "Without a key, only programs on this machine are served.", "forbidden")
            return self._inboxes[None]
        if (inbox := self._inboxes.get(_digest(_key(request)))) is None:
            raise ApiError(401, "Incorrect API key: it is unknown, or its episode has ended.", "invalid_api_key")
        return inbox

    async def _models(self, request: Request) -> Response:
        self._inbox(request)
        model = Model(id=self._model, created=0, object="model", owned_by="rlhfjax")
        return JSONResponse({"object": "list", "data": [model.to_dict()]})

    async def _chat(self, request: Request) -> Response:
        self._inbox(request)
        body = await _body(request)
        if None not in self._inboxes:  # or it could reach the tokens, and so the logs and checkpoints
            body = body.replace(_key(request).encode(), HIDDEN.encode())
        exchange = Exchange(read_request(body))
        self._inbox(request).append(exchange)  # the key may have died meanwhile
        self.bell.ring()
        writer = Writer(exchange.request, secrets.token_hex(12), self._model)
        if isinstance(event := await self._first_event(request, exchange), ApiError):
            raise event
        if isinstance(event, Answer) and not exchange.request.stream:
            return Response(json.dumps(writer.completion(event)), media_type="application/json")
        return StreamingResponse(self._stream(exchange, event, writer), media_type="text/event-stream")

    async def _first_event(self, request: Request, exchange: Exchange) -> Event:
        """A stream too waits for it, so that a refusal has its status."""
        event, hang_up = asyncio.create_task(exchange.events.get()), asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([event, hang_up], return_when=asyncio.FIRST_COMPLETED)
            exchange.has_hung_up = not event.done()
            return event.result() if event.done() else ApiError(400, "The client has hung up.")
        finally:
            event.cancel()
            hang_up.cancel()
            self.bell.ring()

    async def _stream(self, exchange: Exchange, event: Event, writer: Writer) -> AsyncIterator[str]:
        try:
            while True:
                for chunk in [event.body] if isinstance(event, ApiError) else writer.chunks(event):
                    yield f"data: {json.dumps(chunk)}\n\n"
                if not isinstance(event, Delta):
                    break
                event = await exchange.events.get()
            yield "data: [DONE]\n\n"
        finally:
            exchange.has_hung_up = isinstance(event, Delta)
            self.bell.ring()


def _key(request: Request) -> str:
    return request.headers.get("authorization", "").partition(" ")[2].strip()


def _digest(key: str) -> bytes:
    """Keys are looked up by it, so that the time of a lookup tells nothing of them."""
    return hashlib.sha256(key.encode()).digest()


async def _body(request: Request) -> bytes:
    body = bytearray()
    with suppress(ClientDisconnect):
        async for part in request.stream():
            body += part
            if len(body) > MOST_BODY_BYTES:
                raise ApiError(413, f"The body is larger than {MOST_BODY_BYTES >> 20} MiB.", "request_too_large")
        return bytes(body)
    raise ApiError(400, "The client has hung up.")


async def _refusal(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        offered = "This server has POST /v1/chat/completions and GET /v1/models."
        error = ApiError(error.status_code, f"Invalid URL ({request.method} {request.url.path}). {offered}")
    return Response(json.dumps(error.body), error.status, media_type="application/json")
