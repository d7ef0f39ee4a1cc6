"""`cudarun batch`. It imports Ray only when it has workers."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from cudarun.batch.files import run_file
from cudarun.batch.fingerprints import Job
from cudarun.batch.lines import Line
from cudarun.batch.pins import Pins
from cudarun.batch.rows import RowSettings, make_rows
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
from cudarun.openai_api.options import ApiOptions
from cudarun.sampling import Sampling
from cudarun.text.chat import check_date


def _path(text: str) -> Path | None:
    return None if text == "-" else Path(os.path.expanduser(text))


def _absolute(name: str) -> str:
    """A Hub id as it is, and a path in a form that holds for a worker, which starts elsewhere."""
    return os.path.abspath(name) if os.path.exists(name) else name


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("input", type=_path, help="JSON Lines of prompts or messages; - is standard input")
    parser.add_argument("output", type=_path, help="JSON Lines, resumed if unfinished; - is standard output")
    parser.add_argument("--workers", type=int, metavar="N", help="run on this many GPUs, with Ray")
    parser.add_argument("--ray-address", metavar="A", help="a running Ray cluster (default: a private one)")
    parser.add_argument(
        "--date", metavar="YYYY-MM-DD", help="for chat templates (default: the job's first day)"
    )
    parser.add_argument("--served-model-name", metavar="NAME", help="what OpenAI's lines call the model")
    add_load_flags(parser)
    add_sampling_flags(parser)


def run(arguments: Namespace) -> int:
    """Runs a file of prompts, and resumes where an earlier run stopped."""
    if arguments.workers is not None:
        check_integer("--workers", arguments.workers, 1, 4096)
    elif arguments.ray_address:
        raise RequestError("--ray-address needs --workers")
    if arguments.date is not None:
        check_date("--date", arguments.date)
    # "auto" is spelt out, as a fingerprint without --weights stands for Q8_0, the first release's default.
    options: dict[str, Any] = {"weights": "auto"} | load_keywords(arguments)
    settings = sampling_keywords(arguments)
    Sampling(**settings)  # refuses a bad flag before there is an output
    api = ApiOptions(served_model_name=arguments.served_model_name)
    model = os.fspath(model_name(options.get("model")))

    def rows_of(lines: Iterator[Line], pins: Pins) -> Generator[str, None, None]:
        options["weights"], row_settings = pins.weights, RowSettings(pins, settings, api)
        if arguments.workers:
            from cudarun.batch.ray_rows import rows_from_workers

            keywords = options | {
                "model": _absolute(model),
                "adapter": options.get("adapter") and _absolute(options["adapter"]),
                "kernel_dir": check_kernel_dir(options.get("kernel_dir")),
            }
            if not api.served_model_name and keywords["model"] != model and model.isprintable():
                # OpenAI's lines name the model by the path as it was given.
                row_settings = row_settings._replace(api=ApiOptions(served_model_name=model))
            yield from rows_from_workers(
                lines, arguments.workers, arguments.ray_address, keywords, row_settings
            )
        else:
            with load(**options) as llm:
                yield from make_rows(session_of(llm), row_settings, lines)

    named = {"served_model_name": api.served_model_name} if api.served_model_name else {}
    job = Job(model, options | settings | named, neutral_values())
    run_file(arguments.input, arguments.output, job, Pins(options["weights"], arguments.date), rows_of)
    return 0
