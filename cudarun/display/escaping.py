"""Keeps a model's text from acting on the terminal or the page that shows it."""

import html


def visible(text: str) -> str:
    """Escapes the characters that are not printable, as Python does: \\n, \\x1b, \\u202e."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def escaped(text: str) -> str:
    return html.escape(visible(text))
