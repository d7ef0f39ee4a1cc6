"""Reads a batch's input, and writes or resumes its output.

Rows are written in the order of the lines, so an unfinished output is a prefix of the finished one.
"""

import codecs
import contextlib
import io
import itertools
import json
import re
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from cudarun.errors import CudarunError, RequestError
from cudarun.serve.inputs import read_object
from cudarun.serve.rows import Line, fingerprint

MAX_LINE_CHARACTERS = 8 << 20

Runner = Callable[[Iterator[Line]], Generator[str, None, None]]  # from lines to their rows

_UNDECODABLE = "\udcff"  # no decoder gives a lone surrogate
codecs.register_error("cudarun.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


def run_file(source: Path, target: Path, job: str, run: Runner) -> None:
    """Runs the lines that have no row yet. Raises a RequestError at the end if any line was bad."""
    if target.is_file() and source.samefile(target):
        raise RequestError(f"{target} is the input too; choose another output")
    with contextlib.ExitStack() as stack:
        total = sum(1 for _ in _texts(stack.enter_context(source.open("rb")))) if source.is_file() else None
        lines = (
            Line(number, rank, text, fault, fingerprint(job, text))
            for rank, (number, text, fault) in enumerate(_texts(stack.enter_context(source.open("rb"))))
        )
        output = stack.enter_context(target.open("ab", buffering=0))
        tally = _Tally()
        if target.is_file():
            _lock(output, target)
            length, unended = _check_rows(target, lines, tally)
            output.truncate(length)
            _write(output, target, b"\n" * unended)
        if first := next(lines, None):  # otherwise no model need load
            rows = stack.enter_context(contextlib.closing(run(itertools.chain([first], lines))))
            pause = 0.25 if sys.stderr.isatty() else 30  # a log gets a line now and then
            for row in tqdm(
                rows, total=total, initial=tally.rows, unit="line", mininterval=pause, delay=pause
            ):
                _write(output, target, f"{row}\n".encode())
                tally.add(json.loads(row))
    if tally.errors:
        raise RequestError(
            f"{tally.errors:,} of {tally.rows:,} lines failed, and their rows in {target} say why; "
            f"the first is {tally.first_error}"
        )


class _Tally:
    rows = errors = 0
    first_error = ""

    def add(self, row: dict[str, object]) -> None:
        self.rows += 1
        if "error" in row:
            self.errors += 1
            self.first_error = self.first_error or f"line {row['line']}: {row['error']}"


def _texts(file: io.BufferedReader) -> Iterator[tuple[int, str, str | None]]:
    """The number, the text and any fault of each line that is not blank."""
    with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "cudarun.mark") as reader:
        for number, text in enumerate(iter(lambda: reader.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            fault = (
                "the line is not UTF-8 or UTF-16; save the file as UTF-8" if _UNDECODABLE in text else None
            )
            rest = text
            while len(rest) > MAX_LINE_CHARACTERS and not rest.endswith("\n"):
                fault = f"the line is over the limit of {MAX_LINE_CHARACTERS:,} characters"
                rest = reader.readline(MAX_LINE_CHARACTERS + 1)
            text = text.removeprefix("\ufeff").strip()  # files that were joined have several marks
            if text or fault:
                yield number, text, fault


def _lock(output: BinaryIO, target: Path) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise RequestError(f"another run is writing {target}; wait for it, or stop it") from None
    except OSError:  # some network file systems have no locks
        pass


def _check_rows(target: Path, lines: Iterator[Line], tally: _Tally) -> tuple[int, bool]:
    """Takes a line for each whole row. Returns the rows' bytes, and whether the last lacks its line end."""

    def refuse(reason: str) -> RequestError:
        return RequestError(
            f"{target} belongs to another run: its row {tally.rows + 1:,} {reason}. "
            "It is untouched; choose another output, or delete it to start over"
        )

    length, unended = 0, False
    with target.open("rb") as file:
        for data in file:
            data = data.rstrip(b"\0")  # a power cut can leave zeros
            try:
                row = read_object("the row", data)
                made_from = row["line"], row["fingerprint"]
            except (RequestError, KeyError) as error:
                if isinstance(error, RequestError) and _is_half_a_row(data):
                    break
                raise refuse("was not written by cudarun") from None
            if not (line := next(lines, None)):
                raise refuse("is past the end of the input")
            if made_from != (line.number, line.fingerprint):
                raise refuse(f"was not made from the input's line {line.number:,} with this model and flags")
            tally.add(row)
            length, unended = length + len(data), not data.endswith(b"\n")
    return length, unended


def _is_half_a_row(data: bytes) -> bool:
    begins_as_one = b'{"line": '.startswith(data) or re.match(rb'\{"line": \d+(,|$)', data)
    return bool(begins_as_one) and not data.endswith(b"\n")


def _write(output: BinaryIO, target: Path, data: bytes) -> None:
    try:
        while data:
            data = data[output.write(data) :]
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CudarunError(
            f"{target} cannot be written ({error.strerror}); mend that, and run the same command to resume"
        ) from None
