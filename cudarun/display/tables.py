"""Tables, as plain text and as HTML."""

from collections.abc import Sequence

from cudarun.display.escaping import escaped, visible

Cells = Sequence[Sequence[str]]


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
