"""Prepares a JSON Schema for llguidance, and refuses what that would ignore."""

import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from cudarun.checks import brief
from cudarun.errors import RequestError

_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_HOLD_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_ASSERTIONS = {
    *("$ref", "type", "enum", "const", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *(*_BOUNDS, "multipleOf"),
}
# These say nothing about which values are valid. Nor does a keyword that begins with "x-".
_ANNOTATIONS = {
    *("$schema", "$id", "$anchor", "$comment", "title", "description", "default", "example", "examples"),
    *("deprecated", "readOnly", "writeOnly", "contentEncoding", "contentMediaType", "discriminator"),
}
_KEYWORDS = _HOLD_SCHEMAS | _HOLD_SCHEMAS_BY_NAME | _ASSERTIONS | _ANNOTATIONS

_SIDES = (("exclusiveMinimum", "minimum", max), ("exclusiveMaximum", "maximum", min))
_MARGIN = 1e-4  # the share of a narrow range that is given up beside its exclusive bound
_MAX_EXACT_INTEGER = 2**53  # llguidance holds a schema's numbers as doubles

# With free whitespace, a model that wants to write something else can pad its answer until max_tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def schema_for_llguidance(schema: Mapping[str, Any]) -> str:
    """The JSON that follows `%json` in a Lark grammar."""
    root = json.loads(json.dumps(schema))
    parts = list(_walk(root, "#"))
    for path, part in parts:
        _check_keywords(part, path)
    _tighten_exclusive_bounds([part for _, part in parts])
    return json.dumps(root | {"x-guidance": _LAYOUT})


def _walk(schema: object, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The schema and all those inside it, each with its JSON Pointer."""
    if not isinstance(schema, dict):
        return
    yield path, schema
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS_BY_NAME and isinstance(value, dict):
            for name, inner in value.items():
                yield from _walk(inner, f"{path}/{keyword}/{name[:64]}")
        elif keyword in _HOLD_SCHEMAS and isinstance(value, list):
            for index, inner in enumerate(value):
                yield from _walk(inner, f"{path}/{keyword}/{index}")
        elif keyword in _HOLD_SCHEMAS:
            yield from _walk(value, f"{path}/{keyword}")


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
        if keyword in ("const", "enum") and _has_huge_integer(value):
            raise RequestError(
                f"json_schema: {keyword!r} at {path[-200:]} has an integer beyond 2**53, whose last digits "
                "could be lost; make it a string"
            )


def _has_huge_integer(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_huge_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER


def _tighten_exclusive_bounds(parts: list[dict[str, Any]]) -> None:
    """Works around llguidance 1.9, which allows 3 as a number above 3 and up to 3.5.

    That happens when an exclusive bound is whole and the other bound has the same whole part. It then gets
    an inclusive bound just inside it. The other bound may be in any part, since allOf and $ref join them.
    """
    bounds = (part.get(keyword) for part in parts for keyword in _BOUNDS)
    # By whole part, the bound whose fraction is the smallest.
    fractional = [bound for bound in bounds if isinstance(bound, float) and not bound.is_integer()]
    nearest: dict[tuple[float, bool], float] = {
        (int(bound), bound > 0): bound for bound in sorted(fractional, key=abs, reverse=True)
    }
    for part in parts:
        for exclusive, inclusive, tighter in _SIDES:
            whole = part.get(exclusive)
            if isinstance(whole, int | float) and (other := nearest.get((whole, inclusive == "minimum"))):
                inside = whole + (other - whole) * _MARGIN
                if isinstance(given := part.get(inclusive, inside), int | float):
                    part[inclusive] = tighter(given, inside)
