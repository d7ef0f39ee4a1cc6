"""The HTTP routes."""

import asyncio
import hashlib
import hmac
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import chain
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from cudarun.engine.engine import Engine
from cudarun.errors import CudarunError
from cudarun.json_input import Json
from cudarun.openai_api.bodies import check_model
from cudarun.openai_api.errors import Refusal, error_body, status_of
from cudarun.openai_api.queries import Compiling, Query, read_chat, read_completion, read_response
from cudarun.openai_api.replies import Reply
from cudarun.openai_api.responses import ResponsesReply
from cudarun.serve.dispatch import Dispatcher, Mailbox
from cudarun.serve.intake import Intake
from cudarun.serve.options import Options
from cudarun.serve.pacing import Pacer
from cudarun.serve.tokens import detokenize, tokenize
from cudarun.session import Session

_UNCHUNKED_BYTES = 256 << 10
_JSON = "application/json"
_WHOLE_HEADERS = [(b"content-type", _JSON.encode())]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

_Result = TypeVar("_Result")
_Reader = Callable[[Session, Options, bytes], _Result]


def make_app(session: Session, options: Options) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # a redirect puts the request's text in a header
    dispatcher, pacer = Dispatcher(session.worker), Pacer()
    intake, api_key, served = Intake(pacer), options.api_key, options.model_name(session)
    card = {"id": served, "object": "model", "created": int(time.time()), "owned_by": "cudarun"}
    card["max_model_len"] = session.context

    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if api_key is not None and not (_same(key.strip(), api_key) and scheme.lower() == "bearer"):
            raise Refusal("the API key is missing or wrong; send 'Authorization: Bearer KEY'", 401)

    async def check_connection(request: Request) -> None:
        if refusal := getattr(request.state, "refusal", None):  # it found no room
            raise Refusal(str(refusal), refusal.status)

    async def complete(request: Request, read: _Reader[Query | Compiling[Query]]) -> Response:
        dispatcher.check_room(1)
        parse, may_render = partial(read, session, options), read is not read_completion
        query: Query = await intake.read(request.stream(), parse, may_render=may_render)
        return _Answer(dispatcher, pacer, query)

    async def convert(request: Request, read: _Reader[str]) -> Response:
        parse, may_render = partial(read, session, options), read is tokenize
        return Response(await intake.read(request.stream(), parse, may_render=may_render), media_type=_JSON)

    guards = [Depends(check_key), Depends(check_connection)]
    v1 = APIRouter(prefix="/v1", dependencies=guards)

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, read_completion)

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, read_chat)

    @v1.post("/responses")
    async def responses(request: Request) -> Response:
        return await complete(request, read_response)

    @app.post("/tokenize", dependencies=guards)
    async def to_tokens(request: Request) -> Response:
        return await convert(request, tokenize)

    @app.post("/detokenize", dependencies=guards)
    async def to_text(request: Request) -> Response:
        return await convert(request, detokenize)

    @v1.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Json:
        check_model(name, served)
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
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],  # OpenAI's clients send many of their own
        )
    return app


def _same(given: str, key: str) -> bool:
    """Compares in constant time. Comparing digests hides the key's length too."""
    return hmac.compare_digest(*(hashlib.sha256(text.encode()).digest() for text in (given, key)))


def _error_response(error: BaseException) -> Response:
    status = status_of(error)
    return Response(error_body(error), status, _ERROR_HEADERS.get(status), _JSON)


class _Answer(Response):
    """Runs a query and sends its reply. If the client disconnects, the query is aborted."""

    def __init__(self, dispatcher: Dispatcher, pacer: Pacer, query: Query) -> None:
        super().__init__()
        self._dispatcher, self._pacer, self._query = dispatcher, pacer, query
        self._reply = ResponsesReply(query) if query.kind == "response" else Reply(query)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._dispatcher.running(self._query.requests) as mailbox:

            async def watch() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                mailbox.error = ClientDisconnect()
                mailbox.changed.set()

            watcher = asyncio.create_task(watch())
            try:
                if self._query.stream:
                    await self._stream(mailbox, send)
                else:
                    await self._whole(mailbox, scope, receive, send)
            finally:
                watcher.cancel()

    async def _whole(self, mailbox: Mailbox, scope: Scope, receive: Receive, send: Send) -> None:
        while mailbox.unfinished and not mailbox.error:
            await mailbox.take()
        if mailbox.error:
            await _error_response(mailbox.error)(scope, receive, send)
            return
        # A short reply goes in one piece, with its length. A long one is sent as it is formatted.
        opening, fragments = "", self._reply.whole()
        async for text, last in self._pacer.bursts(fragments):
            opening += text
            if last:
                await Response(opening, media_type=_JSON)(scope, receive, send)
                return
            if len(opening) > _UNCHUNKED_BYTES:
                break
        await send({"type": "http.response.start", "status": 200, "headers": _WHOLE_HEADERS})
        await self._send(mailbox, send, chain([opening], fragments), more=False)

    async def _stream(self, mailbox: Mailbox, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        more = True
        while more:
            events = self._reply.events(await mailbox.take())
            more = bool(mailbox.unfinished) and not mailbox.error
            if mailbox.error:
                events = chain(events, self._reply.error_events(mailbox.error))
            elif not more:
                events = chain(events, self._reply.last_events())
            await self._send(mailbox, send, events, more)

    async def _send(self, mailbox: Mailbox, send: Send, fragments: Iterator[str], more: bool) -> None:
        """Formats no faster than the client reads, and not at all once it has left."""
        async for text, last in self._pacer.bursts(fragments):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more or not last})
            if not last and isinstance(mailbox.error, ClientDisconnect):
                return


class _Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        for name, value in asdict(self._engine.counters()).items():
            family = GaugeMetricFamily if name.endswith(("_sequences", "_pages")) else CounterMetricFamily
            yield family(f"cudarun_{name}", name.replace("_", " ").capitalize(), value)
