"""`cudarun serve` and `cudarun batch`. Each imports its extra only when it runs."""

import os
import re
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Generator, Iterator
from pathlib import Path

from cudarun.checks import check_integer
from cudarun.errors import CudarunError, RequestError
from cudarun.flags import load_keywords, sampling_keywords
from cudarun.llm import session_of
from cudarun.loading import check_kernel_dir, load, model_name
from cudarun.sampling import Sampling
from cudarun.serve.batch import run_file
from cudarun.serve.rows import Line, job_digest, make_rows


def add_serve_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help="the bearer token that /v1 requires")


def serve(arguments: Namespace) -> int:
    """Serves a model over OpenAI's HTTP interface."""
    if arguments.api_key is not None and not re.fullmatch(r"[!-~]+", arguments.api_key):
        raise RequestError("--api-key must be one or more ASCII characters, without spaces")
    try:
        from cudarun.serve.server import bind, make_server
    except ImportError as error:
        raise CudarunError(f"{error}; install cudarun with its serve extra") from None
    with bind(arguments.host, arguments.port) as listener, load(**load_keywords(arguments)) as llm:
        server = make_server(session_of(llm), arguments.api_key)
        # uvicorn raises the signal again once it has finished what was running.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen()
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        print(f"cudarun: serving {session_of(llm).name} at {url}", file=sys.stderr, flush=True)
        server.run([listener])
    return 0


def add_batch_flags(parser: ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="JSON Lines, each with a prompt or messages")
    parser.add_argument("output", type=Path, help="JSON Lines; an unfinished one is resumed")
    parser.add_argument("--workers", type=int, metavar="N", help="run on this many GPUs, with Ray")
    parser.add_argument("--ray-address", metavar="A", help="a running Ray cluster (default: a private one)")


def batch(arguments: Namespace) -> int:
    """Runs a file of prompts, and resumes where an earlier run stopped."""
    if arguments.workers is not None:
        check_integer("--workers", arguments.workers, 1, 4096)
    elif arguments.ray_address:
        raise RequestError("--ray-address needs --workers")
    options, settings = load_keywords(arguments), sampling_keywords(arguments)
    sampling = Sampling(**settings)
    model = os.fspath(model_name(options.get("model")))

    def run(lines: Iterator[Line]) -> Generator[str, None, None]:
        if arguments.workers:
            from cudarun.serve.ray_batch import rows_from_workers

            path = os.path.abspath(model) if os.path.exists(model) else model  # a worker starts elsewhere
            kernels = check_kernel_dir(options.get("kernel_dir"))  # an absolute path too
            keywords = options | settings | {"model": path, "kernel_dir": kernels}
            yield from rows_from_workers(lines, arguments.workers, arguments.ray_address, keywords)
        else:
            with load(**options) as llm:
                yield from make_rows(session_of(llm), sampling, lines)

    run_file(
        arguments.input.expanduser(),
        arguments.output.expanduser(),
        job_digest(model, options | settings),
        run,
    )
    return 0
