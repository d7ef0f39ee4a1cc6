"""Matplotlib, which is imported only when a plot is drawn."""

from typing import TYPE_CHECKING

from cudarun.errors import CudarunError

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def new_axes(width: float, height: float) -> "Axes":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise CudarunError("plots need matplotlib; install it, or cudarun's notebook extra") from error
    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]
