"""Escaped text, tables and axes: what the displays are made of."""

import html
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cudarun.errors import CudarunError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Cells = Sequence[Sequence[str]]


def visible(text: str) -> str:
    """Spells out what a terminal or a browser would act on or hide, as Python does: \\n, \\x1b, \\u202e."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def escaped(text: str) -> str:
    return html.escape(visible(text))


def size(nbytes: float) -> str:
    unit, name = (1e9, "GB") if nbytes >= 1e9 else (1e6, "MB") if nbytes >= 1e6 else (1e3, "kB")
    return f"{nbytes / unit:,.1f} {name}"


def text_table(title: str, rows: Cells, numeric: bool = False) -> str:
    """With `numeric`, the columns after the first align right."""
    rows = [[visible(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [visible(title)]
    for first, *rest in rows:
        cells = map(str.rjust if numeric else str.ljust, rest, widths[1:])
        lines.append("  ".join(["", first.ljust(widths[0]), *cells]).rstrip())
    return "\n".join(lines)


def html_table(title: str, rows: Cells, numeric: bool = False) -> str:
    """As `text_table`. The classes keep Jupyter from reading dollar signs as mathematics."""
    cell = f'<td style="text-align:{"right" if numeric else "left"}">{{}}</td>'.format
    body = "".join(
        f'<tr><th style="text-align:left">{escaped(first)}</th>{"".join(cell(escaped(c)) for c in rest)}</tr>'
        for first, *rest in rows
    )
    return f'<div class="tex2jax_ignore mathjax_ignore"><b>{escaped(title)}</b><table>{body}</table></div>'


def new_axes(width: float, height: float) -> "Axes":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise CudarunError("plots need matplotlib; install it, or cudarun's notebook extra") from error
    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]
