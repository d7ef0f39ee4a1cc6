"""Sends a query's reply, whole or as a stream of events, or else its error."""

import asyncio
from collections.abc import Iterator
from itertools import chain

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from cudarun.openai_api.errors import error_body, status_of
from cudarun.openai_api.queries import Query
from cudarun.openai_api.replies import Reply
from cudarun.openai_api.responses import ResponsesReply
from cudarun.serve.dispatch import Dispatcher, Mailbox
from cudarun.serve.pacing import Pacer

JSON_TYPE = "application/json"

_UNCHUNKED_BYTES = 256 << 10
_WHOLE_HEADERS = [(b"content-type", JSON_TYPE.encode())]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def error_response(error: BaseException) -> Response:
    status = status_of(error)
    return Response(error_body(error), status, _ERROR_HEADERS.get(status), JSON_TYPE)


class Answer(Response):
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
            await error_response(mailbox.error)(scope, receive, send)
            return
        # A short reply goes in one piece, with its length. A long one is sent as it is formatted.
        opening, fragments = "", self._reply.whole()
        async for text, last in self._pacer.bursts(fragments):
            opening += text
            if last:
                await Response(opening, media_type=JSON_TYPE)(scope, receive, send)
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
