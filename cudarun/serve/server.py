"""Puts the routes on a socket."""

import asyncio
import socket
import time
import warnings
from functools import partial
from typing import Any

import uvicorn

from cudarun.checks import brief, check_integer
from cudarun.errors import CudarunError
from cudarun.serve.app import make_app
from cudarun.serve.connections import (
    ACCEPTED_AT_ONCE,
    MAX_OPEN_REQUESTS,
    Connection,
    Connections,
    make_room_for_connections,
)
from cudarun.serve.options import Options
from cudarun.session import Session

GRACE_SECONDS = 600  # after SIGTERM or Ctrl-C, for the accepted requests to finish

_POLL_SECONDS = 0.05


def bind(host: str, port: int) -> socket.socket:
    """Takes the address without listening, so that a busy port is found before a model loads."""
    check_integer("port", port, 0, 65535)
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise CudarunError(
            f"cannot listen on {brief(host)}, port {port} ({error}); choose another --host or --port"
        ) from None
    return listener


def make_server(session: Session, options: Options | None = None) -> uvicorn.Server:
    connections = Connections(make_room_for_connections())
    protocol: Any = partial(Connection, connections)
    config = uvicorn.Config(
        make_app(session, options or Options()),
        loop="asyncio",  # this loop releases the interpreter at every write, which lets the engine run
        http=protocol,
        ws="none",
        lifespan="off",
        log_level="warning",
        backlog=ACCEPTED_AT_ONCE,
    )
    return _Server(config, connections)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, connections: Connections) -> None:
        super().__init__(config)
        self._connections = connections

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio takes `backlog` both as the length of the kernel's queue, which should be long, and as
        # the number of sockets to accept at once, which must not use up the process's files.
        for listener in sockets or []:
            listener.listen(MAX_OPEN_REQUESTS)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Lets the requests finish, until a second Ctrl-C or the end of the grace period."""
        finishing = asyncio.create_task(super().shutdown(sockets))
        deadline = time.monotonic() + GRACE_SECONDS
        while not (finishing.done() or self.force_exit or time.monotonic() > deadline):
            await asyncio.sleep(_POLL_SECONDS)
        if unfinished := len(self._connections.busy):
            warnings.warn(f"stopped without finishing {unfinished:,} of the requests", stacklevel=1)
        self._connections.drop_all()
        await asyncio.sleep(0)  # lets each request learn that its connection is gone
        for task in self.server_state.tasks:
            task.cancel()
        await asyncio.gather(finishing, *self.server_state.tasks, return_exceptions=True)
