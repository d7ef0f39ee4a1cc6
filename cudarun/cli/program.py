"""Picks the subcommand, and turns its errors into one line and an exit status."""

import os
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NoReturn

from cudarun.cli import batch, chat, doctor, generate, serve
from cudarun.cli.printing import say
from cudarun.errors import CudarunError, RequestError

_COMMANDS = {"generate": generate, "chat": chat, "batch": batch, "serve": serve, "doctor": doctor}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 after an error, 2 after bad input and 130 after Ctrl-C."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say("warning", message)
            arguments = _parser().parse_args(argv)
            status: int = arguments.run(arguments)
            sys.stdout.flush()
            return status
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (CudarunError, OSError, MemoryError, UnicodeError) as error:
        say("error", str(error) or type(error).__name__)
        return 2 if isinstance(error, RequestError) else 1
    except KeyboardInterrupt:
        return 130


class _Parser(ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False)  # a new flag can make an abbreviation ambiguous

    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message}; see '{self.prog} --help'")


def _version() -> str:
    try:
        return metadata.version("cudarun")
    except metadata.PackageNotFoundError:
        return "(from a source tree that is not installed)"


def _parser() -> ArgumentParser:
    parser = _Parser(prog="cudarun", description="Runs language models on hand-written CUDA kernels.")
    parser.add_argument("--version", action="version", version=f"cudarun {_version()}")
    commands = parser.add_subparsers(title="commands", required=True, dest="command")

    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.run.__doc__, description=module.run.__doc__)
        command.set_defaults(run=module.run)
        module.add_flags(command)
    return parser
