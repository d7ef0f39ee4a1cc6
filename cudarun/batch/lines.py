"""Reads the lines of a batch's input."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from cudarun.errors import RequestError
from cudarun.json_input import check_nesting, read_object

MAX_LINE_CHARACTERS = 8 << 20
UNDECODABLE = re.compile("[\udc80-\udcff]+")  # bytes that are not text, as "surrogateescape" keeps them


class Line(NamedTuple):
    number: int  # in the file, from 1
    rank: int  # among the lines that are not blank, from 0
    text: str
    fault: str | None  # why the text could not be read
    fingerprint: str = ""  # set once the job's digest is known


def read_lines(file: io.BufferedReader) -> Iterator[Line]:
    """The lines that are not blank."""
    for rank, (number, text, fault) in enumerate(_texts(file)):
        yield Line(number, rank, text, fault)


def parse_line(text: str) -> dict[str, Any]:
    record = read_object("the line", text)
    check_nesting("the line", record)
    return record


def count_lines(file: io.BufferedReader) -> int:
    return sum(1 for _ in _texts(file))


def _texts(file: io.BufferedReader) -> Iterator[tuple[int, str, str | None]]:
    """The number, the text and any fault of each line that is not blank."""
    with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape") as reader:
        for number, text in enumerate(iter(lambda: _next_text(reader), ""), 1):
            fault = None
            if UNDECODABLE.search(text):
                fault = "the line is not UTF-8 or UTF-16; save the file as UTF-8"
            rest = text
            while len(rest) > MAX_LINE_CHARACTERS and not rest.endswith("\n"):
                fault = f"the line is over the limit of {MAX_LINE_CHARACTERS:,} characters"
                rest = _next_text(reader)
            text = text.removeprefix("\ufeff").strip()  # files that were joined have a byte order mark each
            if text or fault:
                yield number, text, fault


def _next_text(reader: io.TextIOWrapper) -> str:
    """The next line, or as much of it as shows that it is too long."""
    try:
        return reader.readline(MAX_LINE_CHARACTERS + 1)
    except UnicodeDecodeError as error:  # never for UTF-8, whose bad bytes can all be escaped
        raise RequestError(
            f"{reader.name} is not valid {error.encoding.upper()} ({error.reason}); save the file as UTF-8"
        ) from None
