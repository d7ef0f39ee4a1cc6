"""Prepares a JSON Schema for llguidance, and refuses what that would ignore."""

import difflib
import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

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
_MAX_POINTER_KEYS = 64  # no schema may be nested more deeply

# With free whitespace, a model that wants to write something else can pad its answer until max_tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class _Part(NamedTuple):
    schema: dict[str, Any]
    path: str  # its JSON Pointer
    base: dict[str, Any]  # what "#" means in it: the root, or the nearest schema around it that has an $id


def schema_for_llguidance(schema: Mapping[str, Any]) -> str:
    """The JSON that follows `%json` in a Lark grammar."""
    root = json.loads(json.dumps(schema))
    parts = list(_walk(root))
    for part in parts:
        _check_keywords(part.schema, part.path)
    _tighten_exclusive_bounds([part.schema for part in parts])
    return json.dumps(root | {"x-guidance": _LAYOUT})


def resolve(reference: str, root: Any) -> Any:
    """The target of a reference such as "#/$defs/Name", or None if it is no pointer into `root`."""
    start, *keys = unquote(reference).split("/", _MAX_POINTER_KEYS)
    target = root if start == "#" else None
    for key in keys:
        if isinstance(target, list) and re.fullmatch("[0-9]{1,9}", key) and int(key) < len(target):
            target = target[int(key)]
        elif isinstance(target, dict):
            target = target.get(key.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return target


def has_inner_ids(root: dict[str, Any]) -> bool:
    """Whether "#" means anything but the root in some of its references."""
    return any(part.base is not root for part in _walk(root))


def _walk(root: dict[str, Any]) -> Iterator[_Part]:
    """Each schema within the root, once. A $ref can make one of any object, such as an x- keyword's value."""
    seen: set[int] = set()
    targets: deque[tuple[Any, str, dict[str, Any]]] = deque([(root, "#", root)])

    def within(schema: object, path: str, base: dict[str, Any]) -> Iterator[_Part]:
        if not isinstance(schema, dict) or id(schema) in seen:
            return
        seen.add(id(schema))
        base = schema if "$id" in schema else base
        yield _Part(schema, path, base)
        for keyword, value in schema.items():
            if keyword == "$ref" and isinstance(value, str):
                targets.append((resolve(value, base), value, base))
            elif keyword in _HOLD_SCHEMAS_BY_NAME and isinstance(value, dict):
                for name, inner in value.items():
                    yield from within(inner, f"{path}/{keyword}/{name[:64]}", base)
            elif keyword in _HOLD_SCHEMAS and isinstance(value, list):
                for index, inner in enumerate(value):
                    yield from within(inner, f"{path}/{keyword}/{index}", base)
            elif keyword in _HOLD_SCHEMAS:
                yield from within(value, f"{path}/{keyword}", base)

    while targets:
        yield from within(*targets.popleft())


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
