"""Reads the JSON objects that users send: a request's body, a batch line, a tool call's arguments."""

import json
import math
from typing import Any

from cudarun.checks import brief
from cudarun.errors import RequestError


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


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{brief(text)} is not a finite number")
    return number
