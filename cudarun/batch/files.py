"""Writes a batch's output file, or resumes it.

Rows are written in the order of the lines, so an unfinished output is a prefix of the finished one.
"""

import contextlib
import datetime
import io
import itertools
import json
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import BinaryIO, cast

from tqdm import tqdm

from cudarun.batch.fingerprints import Job, fingerprint
from cudarun.batch.formats import SAMPLE_LINES, check_first_lines, check_signature
from cudarun.batch.lines import Line, count_lines, read_lines
from cudarun.batch.pins import Pins
from cudarun.batch.resuming import check_rows
from cudarun.errors import CudarunError, RequestError

# Takes the lines and the job's pins, and yields the JSON of each line's row.
RowMaker = Callable[[Iterator[Line], Pins], Generator[str, None, None]]


def run_file(source: Path | None, target: Path | None, job: Job, pins: Pins, make_rows: RowMaker) -> None:
    """Runs the lines that have no row yet. Raises a RequestError at the end if any line was bad.

    A `source` of None is standard input, and a `target` of None standard output.
    """
    resumes = bool(target and target.is_file() and target.stat().st_size)
    if source and target and target.is_file() and source.samefile(target):
        raise RequestError(f"{target} is the input too; choose another output")
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(source.open("rb")) if source else cast(io.BufferedReader, sys.stdin.buffer)
        lines = read_lines(file) if resumes else _checked_lines(file)
        total = count_lines(stack.enter_context(source.open("rb"))) if source and source.is_file() else None
        output = stack.enter_context(target.open("ab", buffering=0)) if target else sys.stdout.buffer
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # whatever a library prints is not a row
        tally, digest = _Tally(), job.digest
        if target and target.is_file():
            _lock(output, target)
            digest, pins, length, unended = check_rows(target, lines, job, pins, tally.add)
            output.truncate(length)
            _write(output, target, b"\n" * unended)
        pins = pins._replace(date=pins.date or datetime.date.today().isoformat())
        lines = (line._replace(fingerprint=fingerprint(digest, line.text)) for line in lines)
        if first := next(lines, None):  # a finished output needs no model
            rows = make_rows(itertools.chain([first], lines), pins)
            stack.callback(rows.close)
            pause = 0.25 if sys.stderr.isatty() else 30  # a log gets a line now and then
            for row in tqdm(
                rows, total=total, initial=tally.rows, unit="line", mininterval=pause, delay=pause
            ):
                _write(output, target, f"{row}\n".encode())
                tally.add(json.loads(row))
    if tally.errors:
        raise RequestError(
            f"{tally.errors:,} of {tally.rows:,} lines failed, and their rows in {target or 'the output'} "
            f"say why; the first is {tally.first_error}"
        )


def _checked_lines(file: io.BufferedReader) -> Iterator[Line]:
    """Refuses an input of another format now, before there is an output."""
    check_signature(file.name, file.peek())
    lines = read_lines(file)
    first = list(itertools.islice(lines, SAMPLE_LINES))
    check_first_lines(file.name, [line.text for line in first])
    return itertools.chain(first, lines)


class _Tally:
    rows = errors = 0
    first_error = ""

    def add(self, row: dict[str, object]) -> None:
        self.rows += 1
        if (error := row.get("error")) is not None:
            self.errors += 1
            message = error.get("message") if isinstance(error, dict) else error
            self.first_error = self.first_error or f"line {row['line']}: {message}"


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


def _write(output: BinaryIO, target: Path | None, data: bytes) -> None:
    try:
        while data:
            data = data[output.write(data) :]
        output.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        if target is None:
            raise CudarunError(f"standard output cannot be written ({error.strerror})") from None
        raise CudarunError(
            f"{target} cannot be written ({error.strerror}); mend that, and run the same command to resume"
        ) from None
