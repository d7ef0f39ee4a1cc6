"""`cudarun serve`. It imports the serve extra only when it runs."""

import re
import signal
import sys
from argparse import ArgumentParser, Namespace

from cudarun.cli.flags import add_load_flags, load_keywords
from cudarun.errors import CudarunError, RequestError
from cudarun.llm import session_of
from cudarun.loading import load


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help="the bearer token that /v1 requires")
    add_load_flags(parser)


def run(arguments: Namespace) -> int:
    """Serves a model over OpenAI's HTTP interface."""
    if arguments.api_key is not None and not re.fullmatch(r"[!-~]+", arguments.api_key):
        raise RequestError("--api-key must be one or more ASCII characters, without spaces")
    try:
        from cudarun.serve.server import bind, make_server
    except ImportError as error:
        raise CudarunError(f"{error}; install cudarun with its serve extra") from None
    with bind(arguments.host, arguments.port) as listener, load(**load_keywords(arguments)) as llm:
        session = session_of(llm)
        server = make_server(session, arguments.api_key)
        # uvicorn raises SIGTERM again after it has shut down. Without a handler, that would kill the process.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen()
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        print(f"cudarun: serving {session.name} at {url}", file=sys.stderr, flush=True)
        server.run([listener])
    return 0
