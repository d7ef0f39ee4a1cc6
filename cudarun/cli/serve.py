"""`cudarun serve`. It imports the serve extra only when it runs."""

import signal
import sys
from argparse import ArgumentParser, Namespace

from cudarun.cli.flags import add_load_flags, load_keywords
from cudarun.errors import CudarunError, RequestError
from cudarun.llm import session_of
from cudarun.loading import load
from cudarun.serve.options import Options


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help="the bearer token that clients must send")
    parser.add_argument("--served-model-name", metavar="NAME", help="what clients call it (default: MODEL)")
    parser.add_argument(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let web pages of this origin call the server; may be repeated (default: none)",
    )
    replies = parser.add_mutually_exclusive_group()
    replies.add_argument(
        "--raw-replies", action="store_true", help="leave calls and reasoning in the content"
    )
    replies.add_argument("--split-reasoning", action="store_true", help="always take reasoning out of it")
    add_load_flags(parser)


def run(arguments: Namespace) -> int:
    """Serves a model over OpenAI's HTTP interface."""
    options = Options(
        api_key=arguments.api_key,
        served_model_name=arguments.served_model_name,
        allowed_origins=arguments.allow_origin,
        raw_replies=arguments.raw_replies,
        split_reasoning=arguments.split_reasoning,
    )
    keywords, model = load_keywords(arguments), arguments.named_model
    if model is not None and keywords.setdefault("model", model) != model:
        raise RequestError(f"MODEL is {model!r} and --model is {keywords['model']!r}; give only one")
    try:
        from cudarun.serve.server import bind, make_server
    except ImportError as error:
        raise CudarunError(f"{error}; install cudarun with its serve extra") from None
    with bind(arguments.host, arguments.port) as listener, load(**keywords) as llm:
        session = session_of(llm)
        server = make_server(session, options)
        # uvicorn raises SIGTERM again after it has shut down. Without a handler, that would kill the process.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen()
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        print(f"cudarun: serving {options.model_name(session)} at {url}", file=sys.stderr, flush=True)
        server.run([listener])
    return 0
