"""Walks a JSON Schema, also through its references."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

DEFINITIONS = {"$defs", "definitions"}
HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
HOLD_SCHEMAS_BY_NAME = {"properties", "patternProperties", *DEFINITIONS}
_MAX_POINTER_KEYS = 64  # no schema may be nested more deeply


class Part(NamedTuple):
    schema: dict[str, Any]
    path: str  # its JSON Pointer
    base: dict[str, Any]  # what "#" means in it: the root, or the nearest schema around it that has an $id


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
    return any(part.base is not root for part in walk(root))


def walk(root: dict[str, Any]) -> Iterator[Part]:
    """Each schema within the root, once. A $ref can make one of any object, such as an x- keyword's value."""
    seen: set[int] = set()
    targets: deque[tuple[Any, str, dict[str, Any]]] = deque([(root, "#", root)])

    def within(schema: object, path: str, base: dict[str, Any]) -> Iterator[Part]:
        if not isinstance(schema, dict) or id(schema) in seen:
            return
        seen.add(id(schema))
        base = schema if "$id" in schema else base
        yield Part(schema, path, base)
        for keyword, value in schema.items():
            if keyword == "$ref" and isinstance(value, str):
                targets.append((resolve(value, base), value, base))
            elif keyword in HOLD_SCHEMAS_BY_NAME and isinstance(value, dict):
                for name, inner in value.items():
                    yield from within(inner, f"{path}/{keyword}/{name[:64]}", base)
            elif keyword in HOLD_SCHEMAS and isinstance(value, list):
                for index, inner in enumerate(value):
                    yield from within(inner, f"{path}/{keyword}/{index}", base)
            elif keyword in HOLD_SCHEMAS:
                yield from within(value, f"{path}/{keyword}", base)

    while targets:
        yield from within(*targets.popleft())


def find_endless(parts: list[Part]) -> Part | None:
    """A part whose every value would have to contain another without end, if there is one.

    A part can end once each of its needs is met, and a need is met once one of its options can end.
    """
    unmet: dict[int, set[int]] = {}  # by the id of a part, the numbers of its needs
    meets: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by the id of an option
    for part in parts:
        needs = [options for options in _needs(part) if all(isinstance(each, dict) for each in options)]
        unmet[id(part.schema)] = set(range(len(needs)))
        for number, options in enumerate(needs):
            for option in options:
                meets[id(option)].append((id(part.schema), number))
    can_end = [key for key, needs in unmet.items() if not needs]
    for option in can_end:  # which grows meanwhile
        for key, number in meets.pop(option, ()):
            if unmet[key] == {number}:
                can_end.append(key)
            unmet[key].discard(number)
    return next((part for part in parts if unmet[id(part.schema)]), None)


def _needs(part: Part) -> Iterator[list[Any]]:
    """Lists of schemas. A value of the part is, or contains, a value of one from each list."""
    match part.schema:
        case {"$ref": str(reference)}:
            yield [resolve(reference, part.base)]
    for keyword in ("allOf", "anyOf", "oneOf"):
        if isinstance(branches := part.schema.get(keyword), list) and branches:
            yield from ([branch] for branch in branches) if keyword == "allOf" else [branches]
    match part.schema:
        case {"type": "object", "required": list(required), "properties": dict(properties)}:
            yield from ([properties.get(name)] for name in required if isinstance(name, str))
        case {"type": "array", "minItems": int(least)} if least > 0:
            first = part.schema.get("prefixItems") or part.schema.get("items")
            yield from ([item] for item in (first[:least] if isinstance(first, list) else [first]))
