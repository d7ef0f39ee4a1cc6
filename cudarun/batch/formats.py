"""Recognises an input that is not JSON Lines at all, which would otherwise get an error row for each line."""

import contextlib
import re
from collections.abc import Sequence

from cudarun.errors import RequestError
from cudarun.json_input import read_object

SAMPLE_LINES = 16  # a text is refused if none of its first lines is a JSON object

_WITH_PANDAS = "convert it, as with pandas.{}(path).to_json('in.jsonl', orient='records', lines=True)"
_SIGNATURES = {
    b"PAR1": ("a Parquet file", _WITH_PANDAS.format("read_parquet")),
    b"ARROW1": ("an Arrow file", _WITH_PANDAS.format("read_feather")),
    b"PK\x03\x04": ("a ZIP archive or a workbook", "unpack it, or " + _WITH_PANDAS.format("read_excel")),
    b"\x1f\x8b": ("compressed with gzip", "decompress it, or pipe it in with - as the input"),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", "decompress it, or pipe it in with - as the input"),
}


def check_signature(name: str, opening: bytes) -> None:
    for signature, (kind, cure) in _SIGNATURES.items():
        if opening.startswith(signature):
            raise _refusal(name, kind, cure)


def check_first_lines(name: str, texts: Sequence[str]) -> None:
    """Damaged JSON Lines pass, since the rows of their bad lines say more."""
    if not texts:
        return
    first = texts[0]
    if first == "{":
        raise _refusal(name, "JSON spread over several lines", "put each object on one, as jq -c . does")
    has_objects = any(map(_is_object, texts))
    if first.startswith("[") and (first.endswith(("[", "{", ",")) or not has_objects):
        raise _refusal(name, "a JSON array", "put each item on a line of its own, as jq -c '.[]' does")
    if has_objects or first.startswith("{"):
        return
    if re.search("[,;\t]", first):
        raise _refusal(name, "CSV or other text", _WITH_PANDAS.format("read_csv"))
    raise _refusal(name, "plain text or CSV", "make an object of each line, as jq -Rc '{prompt: .}' does")


def _is_object(text: str) -> bool:
    with contextlib.suppress(RequestError):
        read_object("the line", text)
        return True
    return False


def _refusal(name: str, kind: str, cure: str) -> RequestError:
    return RequestError(f'{name} is {kind}, not JSON Lines such as {{"prompt": "Hi"}}; {cure}')
