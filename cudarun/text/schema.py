"""Prepares a JSON Schema for llguidance, and refuses what that would ignore."""

import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from cudarun.checks import brief
from cudarun.errors import RequestError

_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_HOLD_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_ASSERTIONS = {
    *("$ref", "type", "enum", "const", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
# These say nothing about which values are valid. Nor does a keyword that begins with "x-".
_ANNOTATIONS = {
    *("$schema", "$id", "$anchor", "$comment", "title", "description", "default", "example", "examples"),
    *("deprecated", "readOnly", "writeOnly", "contentEncoding", "contentMediaType", "discriminator"),
}
_KEYWORDS = _HOLD_SCHEMAS | _HOLD_SCHEMAS_BY_NAME | _ASSERTIONS | _ANNOTATIONS

# With free whitespace, a model that wants to write something else can pad its answer until max_tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def schema_for_llguidance(schema: Mapping[str, Any]) -> str:
    """The JSON that follows `%json` in a Lark grammar."""
    _check_keywords(schema, "#")
    return json.dumps({**schema, "x-guidance": _LAYOUT})


def asserting_keywords(schema: Mapping[str, Any]) -> set[str]:
    """Those of its own keywords that are not annotations."""
    return {keyword for keyword in schema.keys() - _ANNOTATIONS if not keyword.startswith("x-")}


def _check_keywords(schema: Mapping[str, Any], path: str) -> None:
    for keyword, value in schema.items():
        if keyword == "x-guidance" or not (keyword in _KEYWORDS or keyword.startswith("x-")):
            meant = difflib.get_close_matches(keyword[:64], _KEYWORDS, n=1, cutoff=0.85)
            cure = f"did you mean {meant[0]!r}?" if meant else "remove it, and check that in the answer"
            raise RequestError(f"json_schema: {brief(keyword)} at {path[-200:]} is not supported; {cure}")
        if keyword == "$ref" and not (isinstance(value, str) and value.startswith("#")):
            raise RequestError(
                f"json_schema: the $ref {brief(value)} is outside the schema, and nothing is fetched; "
                "copy it into $defs, and refer to '#/$defs/NAME'"
            )
        for place, inner in _subschemas(keyword, value):
            if isinstance(inner, Mapping):
                _check_keywords(inner, f"{path}/{place}")


def _subschemas(keyword: str, value: object) -> Iterator[tuple[str, object]]:
    if keyword in _HOLD_SCHEMAS_BY_NAME and isinstance(value, Mapping):
        yield from ((f"{keyword}/{name}", inner) for name, inner in value.items())
    elif keyword in _HOLD_SCHEMAS and isinstance(value, list):
        yield from ((f"{keyword}/{index}", inner) for index, inner in enumerate(value))
    elif keyword in _HOLD_SCHEMAS:
        yield keyword, value
