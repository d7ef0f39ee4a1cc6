"""Writes a batch's output file, or resumes it.

Rows are written in the order of the lines, so an unfinished output is a prefix of the finished one.
"""

import contextlib
import itertools
import json
import re
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from cudarun.batch.lines import Line, count_lines, read_lines
from cudarun.errors import CudarunError, RequestError
from cudarun.json_input import read_object

RowMaker = Callable[[Iterator[Line]], Generator[str, None, None]]  # yields the JSON of each line's row


def run_file(source: Path, target: Path, job: str, make_rows: RowMaker) -> None:
    """Runs the lines that have no row yet. Raises a RequestError at the end if any line was bad."""
    if target.is_file() and source.samefile(target):
        raise RequestError(f"{target} is the input too; choose another output")
    with contextlib.ExitStack() as stack:
        total = count_lines(stack.enter_context(source.open("rb"))) if source.is_file() else None
        lines = read_lines(stack.enter_context(source.open("rb")), job)
        output = stack.enter_context(target.open("ab", buffering=0))
        tally = _Tally()
        if target.is_file():
            _lock(output, target)
            length, unended = _check_rows(target, lines, tally)
            output.truncate(length)
            _write(output, target, b"\n" * unended)
        if first := next(lines, None):  # a finished output needs no model
            rows = stack.enter_context(contextlib.closing(make_rows(itertools.chain([first], lines))))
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
    """Checks the rows that the output already has, and consumes the input line of each.

    Returns the length of the whole rows in bytes, and whether the last of them lacks its newline.
    """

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
