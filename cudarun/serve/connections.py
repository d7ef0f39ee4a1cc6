"""Bounds the number of connections, and the time for which a silent client may hold one."""

import asyncio
import contextlib
import sys
from collections import OrderedDict
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from cudarun.openai_api.errors import Refusal, error_body

MAX_OPEN_REQUESTS = 8192
STALL_SECONDS = 60.0
ACCEPTED_AT_ONCE = 16  # connections, in one turn of the event loop

_SPARE_CONNECTIONS = 128  # when the server is full, these still get /health or a refusal
_OTHER_FILES = 256  # the model's, the driver's, and sockets that are being accepted or closed


def make_room_for_connections() -> int:
    """Raises the process's limit on open files, and returns how many open requests it allows."""
    if sys.platform == "win32":
        return MAX_OPEN_REQUESTS
    import resource

    reserved = _SPARE_CONNECTIONS + _OTHER_FILES
    wanted = MAX_OPEN_REQUESTS + reserved
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return MAX_OPEN_REQUESTS
    with contextlib.suppress(OSError, ValueError):
        raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return max(1, soft - reserved)


class Connections:
    """Up to `limit` connections carry an API request. The others give way to newcomers, the oldest first."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.busy: set[Connection] = set()
        self.others: OrderedDict[Connection, None] = OrderedDict()
        self.refusal = Refusal(
            f"the server has as many open requests as it can hold, {limit:,}; try again shortly", 503
        )

    def add(self, connection: "Connection") -> None:
        self.others[connection] = None
        if len(self.busy) + len(self.others) > self.limit + _SPARE_CONNECTIONS:
            self.others.popitem(last=False)[0].turn_away(self.refusal)

    def remove(self, connection: "Connection") -> None:
        self.busy.discard(connection)
        self.others.pop(connection, None)

    def begin_request(self, connection: "Connection") -> bool:
        """Returns False if there is no room for it."""
        if len(self.busy) >= self.limit or connection not in self.others:
            return False
        del self.others[connection]
        self.busy.add(connection)
        return True

    def end_request(self, connection: "Connection") -> None:
        if connection in self.busy:
            self.busy.remove(connection)
            self.others[connection] = None

    def drop_all(self) -> None:
        for connection in [*self.busy, *self.others]:
            connection.transport.abort()


class Connection(H11Protocol):
    """uvicorn's HTTP connection, which is dropped when the server has waited too long for the client."""

    def __init__(self, connections: Connections, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._all = connections
        self._routes, self.app = self.app, self._answer

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that `pause_writing` reports any unsent output
        self._active_at = self.loop.time()
        self._timer = self.loop.call_later(STALL_SECONDS, self._drop_if_stalled)
        self._all.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._all.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._active_at = self.loop.time()
        super().data_received(data)

    def pause_writing(self) -> None:
        self._active_at = self.loop.time()
        super().pause_writing()

    def on_response_complete(self) -> None:
        self._active_at = self.loop.time()
        self._all.end_request(self)
        super().on_response_complete()

    def turn_away(self, refusal: Refusal) -> None:
        """Closes at once. A client whose first request is still on its way is told why."""
        if self.cycle is None:
            body = error_body(refusal)
            head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(f"HTTP/1.1 503 Service Unavailable\r\n{head}\r\n\r\n{body}".encode())
        self.transport.abort()

    async def _answer(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["method"] == "POST" and not self._all.begin_request(self):
            scope["state"]["refusal"] = self._all.refusal
        with contextlib.suppress(asyncio.CancelledError):  # by a forced stop, which uvicorn would log
            await self._routes(scope, receive, send)

    def _drop_if_stalled(self) -> None:
        request = self.cycle
        awaits_input = request is None or request.response_complete or request.more_body
        left = STALL_SECONDS
        if awaits_input or self.transport.get_write_buffer_size():
            left -= self.loop.time() - self._active_at
        if left > 0:
            self._timer = self.loop.call_later(left, self._drop_if_stalled)
        else:
            self.transport.abort()
