"""Shows tokens shaded by their probability."""

import math
import os
import sys
from codecs import utf_8_decode
from collections.abc import Iterator, Sequence

from cudarun.display.escaping import escaped, visible
from cudarun.text.tokenizer import Tokenizer, decode_token

# From likely to unlikely, each as an xterm colour and its RGB. Text on them is black in any theme.
_SHADES = ((231, "#ffffff"), (230, "#ffffd7"), (223, "#ffd7af"), (216, "#ffaf87"), (209, "#ff875f"))
_FLOORS = (0.8, 0.5, 0.2, 0.05)


def decode_for_display(tokenizer: Tokenizer | None, ids: Sequence[int]) -> list[bytes]:
    """Each token's bytes. A special token shows its name instead, and a token with neither shows its id."""
    if tokenizer is None:
        return [b"[%d]" % token for token in ids]
    shown = []
    for token in ids:
        data, name = decode_token(tokenizer, token)
        shown.append(data or (name or f"[{token}]").encode())
    return shown


def _runs(tokens: Sequence[bytes], logprobs: Sequence[float]) -> Iterator[tuple[str, float]]:
    """Each token's text and probability. Tokens that share a character count as one, with their product."""
    data, total = b"", 0.0
    for index, (token, logprob) in enumerate(zip(tokens, logprobs, strict=False), 1):
        data, total = data + token, total + logprob
        text, used = utf_8_decode(data, "backslashreplace", index == len(tokens))
        if used == len(data):
            yield text, math.exp(total)
            data, total = b"", 0.0


def _shade(probability: float) -> tuple[int, str]:
    return _SHADES[sum(probability < floor for floor in _FLOORS)]


def shaded_html(tokens: Sequence[bytes], logprobs: Sequence[float]) -> str:
    spans = "".join(
        f'<span title="p = {probability:.3g}" style="color:#000;background:{_shade(probability)[1]};'
        f'border-right:1px solid #ccc">{escaped(text)}</span>' + "\n" * text.count("\n")
        for text, probability in _runs(tokens, logprobs)
    )
    return f'<pre style="white-space:pre-wrap">{spans}</pre>'


def shaded_text(tokens: Sequence[bytes], logprobs: Sequence[float]) -> str:
    """One line, in colour if standard output is a terminal or a notebook and NO_COLOR is not set."""
    runs = _runs(tokens, logprobs)
    if os.environ.get("NO_COLOR") or not ("ipykernel" in sys.modules or (sys.stdout and sys.stdout.isatty())):
        return "".join(visible(text) for text, _ in runs)
    return "".join(f"\x1b[38;5;16;48;5;{_shade(p)[0]}m{visible(text)}\x1b[0m" for text, p in runs)
