"""Reads the examples out of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def examples(page, language="python"):
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert blocks, f"{page} has no {language} example"
    return blocks
