"""Puts the routes on a socket."""

import socket

import uvicorn

from cudarun.checks import brief, check_integer
from cudarun.errors import CudarunError
from cudarun.serve.app import make_app
from cudarun.session import Session

GRACE_SECONDS = 600  # after SIGTERM, for a client that has stopped reading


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


def make_server(session: Session, api_key: str | None = None) -> uvicorn.Server:
    config = uvicorn.Config(
        make_app(session, api_key),
        loop="asyncio",  # this loop releases the interpreter at every write, which lets the engine run
        ws="none",
        lifespan="off",
        log_level="warning",
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    return uvicorn.Server(config)
