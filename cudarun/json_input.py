"""Reads the JSON objects that users send: a request's body, a batch line, a tool call's arguments."""

import json
import math
from typing import Any

from cudarun.checks import brief
from cudarun.errors import RequestError

Json = dict[str, Any]

MAX_NESTING = 128  # of arrays and objects


def read_object(name: str, text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except json.JSONDecodeError as error:
        raise RequestError(f"{name} is not valid JSON: {error.msg} (character {error.pos + 1:,})") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError(f"{name} must be a JSON object, not {brief(value)}")
    return value


def read_leading_value(text: str) -> tuple[Any, str]:
    """The JSON value with which a model's text begins, and the text after it. Else raises a ValueError."""
    text = text.lstrip()
    try:
        value, end = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).raw_decode(text)
    except RecursionError:
        raise ValueError("the value is nested too deeply") from None
    check_nesting("the value", value)
    return value, text[end:]


def check_nesting(name: str, value: object) -> None:
    """Python's own limit on nesting depends on its stack, so this has a lower one."""
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in members for item in items if isinstance(item, (dict, list))]
        if not level:
            return
    raise RequestError(f"{name} nests arrays and objects beyond the limit of {MAX_NESTING} levels")


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{brief(text)} is not a finite number")
    return number
