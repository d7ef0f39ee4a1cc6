"""The HTTP routes."""

import asyncio
import hashlib
import hmac
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from cudarun.engine.engine import Engine
from cudarun.errors import CudarunError
from cudarun.serve.bodies import check_model
from cudarun.serve.dispatch import Dispatcher, Mailbox
from cudarun.serve.errors import Refusal, error_body, status_of
from cudarun.serve.queries import Query, read_chat, read_completion
from cudarun.serve.replies import Json, Reply
from cudarun.session import Session

MAX_BODY_BYTES = 8 << 20

_INLINE_BYTES = 8 << 10  # a longer body is read on a thread, so that it does not hold up the streams
_JSON = "application/json"
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def make_app(session: Session, api_key: str | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # a redirect puts the request's text in a header
    dispatcher = Dispatcher(session.worker)
    card = {"id": session.name, "object": "model", "created": int(time.time()), "owned_by": "cudarun"}
    card["max_model_len"] = session.context

    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if api_key is not None and not (_same(key.strip(), api_key) and scheme.lower() == "bearer"):
            raise Refusal("the API key is missing or wrong; send 'Authorization: Bearer KEY'", 401)

    async def complete(request: Request, read: Callable[[Session, bytes], Query]) -> Response:
        dispatcher.check_room(1)
        body = await _read_body(request)
        if len(body) <= _INLINE_BYTES:
            return _Answer(dispatcher, read(session, body))
        return _Answer(dispatcher, await asyncio.to_thread(read, session, body))

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(check_key)])

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, read_completion)

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, read_chat)

    @v1.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Json:
        check_model(name, session.name)
        return card

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Json:
        if session.engine.failure:
            raise Refusal(str(session.engine.failure), 503)
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(_Metrics(session.engine)), media_type=CONTENT_TYPE_LATEST)

    async def on_error(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(f"{request.method} {request.url.path}: {error.detail}", error.status_code)
        return _error_response(error)

    app.include_router(v1)
    for kind in CudarunError, HTTPException, ClientDisconnect, Exception:  # only the last is also logged
        app.add_exception_handler(kind, on_error)
    return app


def _same(given: str, key: str) -> bool:
    """Compares in constant time. Comparing digests hides the key's length too."""
    return hmac.compare_digest(*(hashlib.sha256(text.encode()).digest() for text in (given, key)))


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise Refusal(f"the body is over the limit of {MAX_BODY_BYTES:,} bytes; split the request", 413)
    return bytes(body)


def _error_response(error: BaseException) -> Response:
    status = status_of(error)
    return Response(error_body(error), status, _ERROR_HEADERS.get(status), _JSON)


class _Answer(Response):
    """Runs a query and sends its reply. If the client disconnects, the query is aborted."""

    def __init__(self, dispatcher: Dispatcher, query: Query) -> None:
        super().__init__()
        self._dispatcher, self._query, self._reply = dispatcher, query, Reply(query)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._dispatcher.running(self._query.requests) as mailbox:

            async def watch() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                mailbox.error = mailbox.error or ClientDisconnect()
                mailbox.changed.set()

            watcher = asyncio.create_task(watch())
            try:
                if self._query.stream:
                    await self._stream(mailbox, send)
                else:
                    await (await self._whole(mailbox))(scope, receive, send)
            finally:
                watcher.cancel()

    async def _whole(self, mailbox: Mailbox) -> Response:
        while mailbox.unfinished and not mailbox.error:
            await mailbox.take()
        if mailbox.error:
            return _error_response(mailbox.error)
        return Response(await asyncio.to_thread(self._reply.whole), media_type=_JSON)

    async def _stream(self, mailbox: Mailbox, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        more = True
        while more:
            text = self._reply.events(await mailbox.take())
            more = bool(mailbox.unfinished) and not mailbox.error
            if mailbox.error:
                text += f"data: {error_body(mailbox.error)}\n\n"
            elif not more:
                text += self._reply.last_events()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})


class _Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        for name, value in asdict(self._engine.counters()).items():
            family = GaugeMetricFamily if name.endswith(("_sequences", "_pages")) else CounterMetricFamily
            yield family(f"cudarun_{name}", name.replace("_", " ").capitalize(), value)
