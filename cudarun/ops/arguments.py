"""Checks of an op's arguments."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudarun.checks import check_choice
from cudarun.errors import RequestError
from cudarun.model.formats import WEIGHT_FORMATS, WeightFormat
from cudarun.model.limits import (
    MAX_EXPERTS,
    MAX_GPU_HIDDEN,
    MAX_HEAD_SIZE,
    MAX_VOCAB,
    MAX_WIDTH,
    WIDE_HEAD_SIZE,
)

Array = Any  # of NumPy or of CuPy

_FLOATS = ("float32", "float64", "float16", "bfloat16")
_MAX_TOKENS = 1 << 14  # a grid has 65,535 rows of blocks
# By the name of an axis. Any other may have MAX_WIDTH.
_AXIS_LIMITS = {
    "tokens": _MAX_TOKENS,
    "batch": _MAX_TOKENS,
    "hidden": MAX_GPU_HIDDEN,
    "experts": MAX_EXPERTS,
    "heads": MAX_WIDTH // MAX_HEAD_SIZE,
    "head_size": WIDE_HEAD_SIZE,
    "classes": MAX_VOCAB,
}


def is_cupy(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def to_host(array: Array) -> NDArray[Any]:
    return np.ascontiguousarray(array.get() if is_cupy(array) else array)


def check_format(format: str) -> WeightFormat:
    return WEIGHT_FORMATS[check_choice("format", format, WEIGHT_FORMATS)]


class Arguments:
    """Axes of the same name must have the same size throughout a call. `xp` is NumPy or CuPy."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp
        self._sizes: dict[str, tuple[int, str]] = {}  # each with the argument that set it
        self._leading: tuple[int, ...] = (-1,)

    def check_shape(self, name: str, shape: tuple[int, ...], *axes: str) -> None:
        wrong = f"{name} must be [{', '.join(axes)}]"
        if len(shape) != len(axes):
            raise RequestError(f"{wrong}, not {list(shape)}")
        for axis, size in zip(axes, shape, strict=True):
            expected, source = self._sizes.setdefault(axis, (size, name))
            if size != expected:
                raise RequestError(f"{wrong} with {axis} = {expected:,} as in {source}, not {list(shape)}")
            limit = _AXIS_LIMITS.get(axis, MAX_WIDTH)
            if not 1 <= size <= limit:
                raise RequestError(f"{wrong} with {axis} from 1 to {limit:,}, not {list(shape)}")

    def floats(self, name: str, value: object, *axes: str) -> Array:
        """A checked argument as float32, where it is. A first axis of "..." flattens into "tokens"."""
        array = self._array(name, value)
        if array.dtype.name not in _FLOATS:
            raise RequestError(f"{name} must hold floats, not {array.dtype}; use .astype('float32')")
        if axes[0] == "...":
            axes = ("tokens", axes[1])
            if array.ndim:
                self._leading = array.shape[:-1]
                array = array.reshape(math.prod(self._leading), array.shape[-1])
        self.check_shape(name, array.shape, *axes)
        return array.astype(np.float32, copy=False)

    def integers(self, name: str, value: object, axis: str, low: int, high: int) -> NDArray[np.int32]:
        """A checked vector, on the host."""
        array = self._array(name, value)
        if array.dtype.kind not in "iu":
            raise RequestError(f"{name} must hold integers, not {array.dtype}")
        self.check_shape(name, array.shape, axis)
        array = to_host(array)
        if array.min() < low or array.max() > high:
            raise RequestError(f"{name} must be from {low} to {high:,}, not {array.min()} to {array.max()}")
        return np.asarray(array, np.int32)

    def _array(self, name: str, value: Array) -> Array:
        if isinstance(value, np.ndarray):
            return np.asarray(value)
        if not is_cupy(value):
            raise RequestError(f"{name} must be a NumPy or CuPy array, not a {type(value).__name__}")
        if (index := value.device.id) != self.xp.cuda.runtime.getDevice():
            raise RequestError(
                f"{name} is not on the current GPU; call under `with cupy.cuda.Device({index})`"
            )
        return value

    def result(self, rows: Array) -> Array:
        """Gives rows the leading axes of the argument that was flattened."""
        return self.xp.ascontiguousarray(rows).reshape(*self._leading, rows.shape[-1])
