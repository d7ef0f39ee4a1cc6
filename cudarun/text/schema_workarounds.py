"""Narrows a JSON Schema where llguidance 1.9 would allow values that it does not."""

import math
import re
from typing import Any

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
MAX_EXACT_INTEGER = 2**53  # llguidance holds a schema's numbers as doubles

_SIDES = (("exclusiveMinimum", "minimum", max), ("exclusiveMaximum", "maximum", min))
_MARGIN = 1e-4  # the share of a narrow range that is given up beside its exclusive bound
_MAX_ROUNDED_INTEGER = 10**308  # a larger one is no double
# In a regex: a class in brackets, which may hold simple ones; a Unicode class; or another escape. A class
# that is not closed matches too, since trying again from each of its brackets would take minutes.
_CLASS = re.compile(
    r"\[\^?+\]?+(?:\\.|\[[^\[\]]*+\]|[^\[\]\\])*+(?P<closed>\])?|(?P<unicode>\\[pP]\{[^{}]*+\})|\\.",
    re.DOTALL,
)


def narrow(parts: list[dict[str, Any]]) -> None:
    """Changes all the parts of one schema in place."""
    for part in parts:
        _round_bounds_inwards(part)
        if isinstance(pattern := part.get("pattern"), str):
            part["pattern"] = _without_one_control_character(pattern)
        if isinstance(by_pattern := part.get("patternProperties"), dict):
            part["patternProperties"] = {
                _without_one_control_character(pattern): inner for pattern, inner in by_pattern.items()
            }
    _tighten_exclusive_bounds(parts)


def _without_one_control_character(pattern: str) -> str:
    """If a class has every control character, llguidance adds the quote and the backslash to it."""
    return _CLASS.sub(lambda found: rf"[{found[0]}&&[^\x01]]" if found.lastgroup else found[0], pattern)


def _round_bounds_inwards(part: dict[str, Any]) -> None:
    """The nearest double to a huge integer may lie outside the range."""
    for keyword in BOUNDS:
        bound = part.get(keyword)
        if not (isinstance(bound, int) and MAX_EXACT_INTEGER < abs(bound) < _MAX_ROUNDED_INTEGER):
            continue
        nearest, is_lower = float(bound), keyword in ("minimum", "exclusiveMinimum")
        if is_lower and nearest < bound:
            part[keyword] = math.nextafter(nearest, math.inf)
        elif not is_lower and nearest > bound:
            part[keyword] = math.nextafter(nearest, -math.inf)


def _tighten_exclusive_bounds(parts: list[dict[str, Any]]) -> None:
    """llguidance allows 3 as a number above 3 and up to 3.5.

    That happens when an exclusive bound is whole and the other bound has the same whole part. It then gets
    an inclusive bound just inside it. The other bound may be in any part, since allOf and $ref join them.
    """
    bounds = (part.get(keyword) for part in parts for keyword in BOUNDS)
    # By whole part, the bound whose fraction is the smallest.
    fractional = [bound for bound in bounds if isinstance(bound, float) and not bound.is_integer()]
    nearest: dict[tuple[float, bool], float] = {
        (int(bound), bound > 0): bound for bound in sorted(fractional, key=abs, reverse=True)
    }
    for part in parts:
        for exclusive, inclusive, tighter in _SIDES:
            whole = part.get(exclusive)
            if isinstance(whole, int | float) and (other := nearest.get((whole, inclusive == "minimum"))):
                inside = whole + (other - whole) * _MARGIN
                if isinstance(given := part.get(inclusive, inside), int | float):
                    part[inclusive] = tighter(given, inside)
