"""Checks that an existing output is the beginning of this run's, and finds where to go on."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cudarun.batch.fingerprints import Job, fingerprints_of
from cudarun.batch.lines import Line
from cudarun.batch.pins import Pins, resume_pins
from cudarun.errors import RequestError
from cudarun.json_input import read_object

_SPARE_FRAMES = 200


class Resumption(NamedTuple):
    digest: str  # of the job, as the run that began the output spelt its flags
    pins: Pins
    length: int  # of the whole rows, in bytes
    unended: bool  # the last of them lacks its newline


def check_rows(
    target: Path, lines: Iterator[Line], job: Job, pins: Pins, on_row: Callable[[dict[str, Any]], None]
) -> Resumption:
    """Checks the rows that the output already has, and consumes the input line of each."""

    def refuse(reason: str) -> RequestError:
        return RequestError(
            f"{target} belongs to another run: its row {count:,} {reason}. "
            "It is untouched; choose another output, or delete it to start over"
        )

    found = Resumption(job.digest, pins, 0, False)
    with target.open("rb") as file, _deeper_recursion():
        for count, data in enumerate(file, 1):
            data = data.rstrip(b"\0")  # a power cut can leave zeros
            try:
                row = read_object("the row", data)
                number, mark = row["line"], row["fingerprint"]
            except (RequestError, KeyError) as error:
                if isinstance(error, RequestError) and _is_half_a_row(data):
                    break
                raise refuse("was not written by cudarun") from None
            if not (line := next(lines, None)):
                raise refuse("is past the end of the input")
            marks = fingerprints_of(line.text)
            digests: Iterable[str] = [found.digest]
            if count == 1:
                try:
                    pins, weights = resume_pins(row, pins)
                except RequestError as error:
                    raise refuse(str(error)) from None
                digests = job.equivalent_digests(weights)
            digest = next((digest for digest in digests if mark in marks(digest)), None)
            if number != line.number or digest is None:
                raise refuse(f"was not made from the input's line {line.number:,} with this model and flags")
            on_row(row)
            found = Resumption(digest, pins, found.length + len(data), not data.endswith(b"\n"))
    return found


def _is_half_a_row(data: bytes) -> bool:
    begins_as_one = b'{"line": '.startswith(data) or re.match(rb'\{"line": \d+(,|$)', data)
    return bool(begins_as_one) and not data.endswith(b"\n")


@contextlib.contextmanager
def _deeper_recursion() -> Iterator[None]:
    """Release 0.1.0 took JSON as deep as its stack allowed, so reading that back needs some more."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + _SPARE_FRAMES)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
