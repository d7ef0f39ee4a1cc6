"""Prepares a JSON Schema for llguidance, and refuses what that would ignore."""

import difflib
import json
from collections.abc import Mapping
from typing import Any

from cudarun.checks import brief
from cudarun.errors import RequestError
from cudarun.text.schema_parts import HOLD_SCHEMAS, HOLD_SCHEMAS_BY_NAME, find_endless, walk
from cudarun.text.schema_workarounds import BOUNDS, MAX_EXACT_INTEGER, narrow

_ASSERTIONS = {
    *("$ref", "type", "enum", "const", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *(*BOUNDS, "multipleOf"),
}
# These say nothing about which values are valid. Nor does a keyword that begins with "x-".
_ANNOTATIONS = {
    *("$schema", "$id", "$anchor", "$comment", "title", "description", "default", "example", "examples"),
    *("deprecated", "readOnly", "writeOnly", "contentEncoding", "contentMediaType", "discriminator"),
}
_KEYWORDS = HOLD_SCHEMAS | HOLD_SCHEMAS_BY_NAME | _ASSERTIONS | _ANNOTATIONS

# With free whitespace, a model that wants to write something else can pad its answer until max_tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def schema_for_llguidance(schema: Mapping[str, Any]) -> str:
    """The JSON that follows `%json` in a Lark grammar."""
    root = json.loads(json.dumps(schema))
    parts = list(walk(root))
    for part in parts:
        _check_keywords(part.schema, part.path)
    if endless := find_endless(parts):
        raise RequestError(
            f"json_schema: no value can satisfy the schema at {endless.path[-200:]}, whose required parts "
            "recur without end; make one of them optional, or allow null there"
        )
    narrow([part.schema for part in parts])
    return json.dumps(root | {"x-guidance": _LAYOUT})


def asserting_keywords(schema: Mapping[str, Any]) -> set[str]:
    """Those of its own keywords that are not annotations."""
    return {keyword for keyword in schema.keys() - _ANNOTATIONS if not keyword.startswith("x-")}


def _check_keywords(schema: Mapping[str, Any], path: str) -> None:
    for keyword, value in schema.items():
        if keyword == "x-guidance" or not (keyword in _KEYWORDS or keyword.startswith("x-")):
            meant = difflib.get_close_matches(keyword[:64], _KEYWORDS, n=1, cutoff=0.85)
            cure = f"did you mean {meant[0]!r}?" if meant else "remove it, and check that in the answer"
            raise RequestError(f"json_schema: {brief(keyword)} at {path[-200:]} is not supported; {cure}")
        if keyword == "additionalItems" and "prefixItems" in schema:
            raise RequestError(
                f"json_schema: 'additionalItems' at {path[-200:]} has no meaning beside 'prefixItems'; "
                "call it 'items'"
            )
        if keyword == "$ref" and not (isinstance(value, str) and value.startswith("#")):
            raise RequestError(
                f"json_schema: the $ref {brief(value)} is outside the schema, and nothing is fetched; "
                "copy it into $defs, and refer to '#/$defs/NAME'"
            )
        if keyword in ("const", "enum") and _has_huge_integer(value):
            raise RequestError(
                f"json_schema: {keyword!r} at {path[-200:]} has an integer beyond 2**53, whose last digits "
                "could be lost; make it a string"
            )


def _has_huge_integer(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_huge_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER
