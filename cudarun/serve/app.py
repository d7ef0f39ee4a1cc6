"""The HTTP routes."""

import hashlib
import hmac
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from cudarun.errors import CudarunError
from cudarun.json_input import Json
from cudarun.openai_api.bodies import check_model
from cudarun.openai_api.errors import Refusal
from cudarun.openai_api.queries import Compiling, Query, read_chat, read_completion, read_response
from cudarun.serve.answers import JSON_TYPE, Answer, error_response
from cudarun.serve.dispatch import Dispatcher
from cudarun.serve.intake import Intake
from cudarun.serve.metrics import Metrics
from cudarun.serve.options import Options
from cudarun.serve.pacing import Pacer
from cudarun.serve.tokens import detokenize, tokenize
from cudarun.session import Session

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

    async def complete(
        request: Request, read: _Reader[Query | Compiling[Query]], may_render: bool
    ) -> Response:
        dispatcher.check_room(1)
        parse = partial(read, session, options)
        query: Query = await intake.read(request.stream(), parse, may_render=may_render)
        return Answer(dispatcher, pacer, query)

    async def convert(request: Request, read: _Reader[str], may_render: bool) -> Response:
        text = await intake.read(request.stream(), partial(read, session, options), may_render=may_render)
        return Response(text, media_type=JSON_TYPE)

    guards = [Depends(check_key), Depends(check_connection)]
    v1 = APIRouter(prefix="/v1", dependencies=guards)

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, read_completion, may_render=False)

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, read_chat, may_render=True)

    @v1.post("/responses")
    async def responses(request: Request) -> Response:
        return await complete(request, read_response, may_render=True)

    @app.post("/tokenize", dependencies=guards)
    async def to_tokens(request: Request) -> Response:
        return await convert(request, tokenize, may_render=True)

    @app.post("/detokenize", dependencies=guards)
    async def to_text(request: Request) -> Response:
        return await convert(request, detokenize, may_render=False)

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
        return Response(generate_latest(Metrics(session.engine)), media_type=CONTENT_TYPE_LATEST)

    async def on_error(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(f"{request.method} {request.url.path}: {error.detail}", error.status_code)
        return error_response(error)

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
