"""What the commands write to the terminal."""

import sys
from collections.abc import Iterable

from cudarun.results import Delta


def print_stream(deltas: Iterable[Delta]) -> str:
    """Prints a reply as it comes, and returns its text."""
    pieces = []
    try:
        for delta in deltas:
            pieces.append(delta.text)
            print(delta.text, end="", flush=True)
    finally:
        print()
    return "".join(pieces)


def say(kind: str, message: object) -> None:
    """Prints an error or a warning, as one line on standard error."""
    print(f"cudarun: {kind}: {' '.join(str(message).split())}", file=sys.stderr)
