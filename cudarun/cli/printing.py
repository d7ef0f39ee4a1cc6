"""What the commands write to the terminal."""

import sys
from collections.abc import Iterable

from cudarun.results import Delta
from cudarun.text.reply_parts import Parts


def print_stream(deltas: Iterable[Delta]) -> str:
    """Prints a reply as it comes, and returns its text."""
    return print_parts(Parts(content=delta.text) for delta in deltas)


def print_parts(stream: Iterable[Parts]) -> str:
    """Prints a reply as it comes, with an empty line after its reasoning, and returns its content."""
    pieces, gap = [], ""
    try:
        for parts in stream:
            gap = "\n\n" if parts.reasoning else gap
            print(parts.reasoning, parts.content and gap + parts.content, sep="", end="", flush=True)
            gap = "" if parts.content else gap
            pieces.append(parts.content)
    finally:
        print()
    return "".join(pieces)


def say(kind: str, message: object) -> None:
    """Prints an error or a warning, as one line on standard error."""
    print(f"cudarun: {kind}: {' '.join(str(message).split())}", file=sys.stderr)
