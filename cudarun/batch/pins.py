"""What a job's rows depend on that its flags may leave open: the format of the weights, and the date.

The output's first row records both under "job", so that a resumed run goes on as the first one began.
That key is a stored format. Release 0.1.0 did not write it. Its default format was Q8_0, and it did not
enforce strict tools.
"""

from typing import Any, NamedTuple

from cudarun.errors import RequestError
from cudarun.loading import WEIGHT_CHOICES
from cudarun.session import Session

_KEY = "job"
_FIRST_RELEASE_WEIGHTS = "q8_0"


class Pins(NamedTuple):
    weights: str  # "auto" in a job that has no rows yet, and in one that keeps a GGUF's tensors as stored
    date: str | None  # None is today
    enforces_tools: bool = True


def record_pins(session: Session, date: str | None) -> dict[str, Any]:
    """The first row's extra key. `date` is None unless it can matter, so that other outputs repeat."""
    weights = "auto" if session.options.stored else session.options.weights
    return {_KEY: {"weights": weights} | ({"date": date} if date else {})}


def resume_pins(first_row: dict[str, Any], given: Pins) -> tuple[Pins, list[str | None]]:
    """The pins to go on with, and each way in which the first run may have given --weights, if at all.

    Raises a RequestError, whose message says what the row has that does not agree with the flags.
    """
    match first_row.get(_KEY):
        case None if given.weights in ("auto", _FIRST_RELEASE_WEIGHTS):
            begun = given._replace(weights=_FIRST_RELEASE_WEIGHTS, enforces_tools=False)
            return begun, [None, _FIRST_RELEASE_WEIGHTS]
        case None:
            return given._replace(enforces_tools=False), [given.weights]
        case {"weights": str(weights), "date": str(date)} if weights in WEIGHT_CHOICES:
            recorded = Pins(weights, date)
        case {"weights": str(weights)} if weights in WEIGHT_CHOICES:
            recorded = Pins(weights, given.date)
        case _:
            raise RequestError(f"has a {_KEY!r} that this release cannot read")
    if given.weights not in ("auto", recorded.weights):
        raise RequestError(f"was made with --weights {recorded.weights}")
    if given.date not in (None, recorded.date):
        raise RequestError(f"was made with --date {recorded.date}")
    return recorded, ["auto", recorded.weights]
