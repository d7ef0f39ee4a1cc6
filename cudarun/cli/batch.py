"""`cudarun batch`. It imports Ray only when it has workers."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Generator, Iterator
from pathlib import Path

from cudarun.batch.files import run_file
from cudarun.batch.fingerprints import Job
from cudarun.batch.lines import Line
from cudarun.batch.rows import make_rows
from cudarun.checks import check_integer
from cudarun.cli.flags import (
    add_load_flags,
    add_sampling_flags,
    load_keywords,
    neutral_values,
    sampling_keywords,
)
from cudarun.errors import RequestError
from cudarun.llm import session_of
from cudarun.loading import check_kernel_dir, load, model_name
from cudarun.sampling import Sampling


def _path(text: str) -> Path | None:
    return None if text == "-" else Path(os.path.expanduser(text))


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("input", type=_path, help="JSON Lines of prompts or messages; - is standard input")
    parser.add_argument("output", type=_path, help="JSON Lines, resumed if unfinished; - is standard output")
    parser.add_argument("--workers", type=int, metavar="N", help="run on this many GPUs, with Ray")
    parser.add_argument("--ray-address", metavar="A", help="a running Ray cluster (default: a private one)")
    add_load_flags(parser)
    add_sampling_flags(parser)


def run(arguments: Namespace) -> int:
    """Runs a file of prompts, and resumes where an earlier run stopped."""
    if arguments.workers is not None:
        check_integer("--workers", arguments.workers, 1, 4096)
    elif arguments.ray_address:
        raise RequestError("--ray-address needs --workers")
    options, settings = load_keywords(arguments), sampling_keywords(arguments)
    sampling = Sampling(**settings)
    model = os.fspath(model_name(options.get("model")))

    def rows_of(lines: Iterator[Line]) -> Generator[str, None, None]:
        if arguments.workers:
            from cudarun.batch.ray_rows import rows_from_workers

            path = os.path.abspath(model) if os.path.exists(model) else model  # a worker starts elsewhere
            kernels = check_kernel_dir(options.get("kernel_dir"))  # an absolute path too
            keywords = options | settings | {"model": path, "kernel_dir": kernels}
            yield from rows_from_workers(lines, arguments.workers, arguments.ray_address, keywords)
        else:
            with load(**options) as llm:
                yield from make_rows(session_of(llm), sampling, lines)

    run_file(arguments.input, arguments.output, Job(model, options | settings, neutral_values()), rows_of)
    return 0
