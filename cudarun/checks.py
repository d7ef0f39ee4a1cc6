"""Checks of single values that users pass in."""

import reprlib
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from cudarun.errors import RequestError


def brief(value: object) -> str:
    """A value as an error quotes it: short, however large it is."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a number of {value.bit_length():,} bits"
    return reprlib.repr(value)


def check_integer(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise RequestError(f"{name} must be an integer from {low:,} to {high:,}, not {brief(value)}")
    return int(value)


def check_number(name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    """With `above`, `low` itself is refused."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not value <= high  # NaN fails here
        or (value <= low if above else value < low)
    ):
        bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        raise RequestError(f"{name} must be a number {bounds}, not {brief(value)}")
    return float(value)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise RequestError(f"{name} must be True or False, not {brief(value)}")
    return bool(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise RequestError(f"{name} must be {' or '.join(map(repr, choices))}, not {brief(value)}")
    return value


def unwrap(value: Any) -> Any:
    """An array or a tensor as plain lists or a number, and anything else as it is."""
    return value.tolist() if callable(getattr(value, "tolist", None)) else value
