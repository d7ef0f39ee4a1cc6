"""Finds the strings, arrays and objects of a JSON schema whose earlier contents do not matter later.

In {"type": "string", "maxLength": 30}, what may follow depends on the number of characters so far, and not on
which they were. In a plain array it depends on the number of items, and in a plain object on the last key,
because llguidance writes properties in the schema's order. Any keyword that is not named here, and any union
in which two branches could take the same kind of value, makes a value opaque: then all its text matters.
"""

import itertools
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from cudarun.text.schema import asserting_keywords
from cudarun.text.schema_parts import DEFINITIONS, has_inner_ids, resolve

_PLAIN_KEYWORDS = {
    "string": {"type", "minLength", "maxLength"},
    "array": {"type", "items", "minItems", "maxItems"},
    "object": {"type", "properties", "required", "additionalProperties"},
}
_ESCAPED = re.compile(r'["\\\x00-\x1f\x7f]')
_serials = itertools.count()


class Reach(NamedTuple):
    """The most that one token of a vocabulary can add."""

    characters: int
    items: int


@dataclass(frozen=True)
class Bounds:
    """Of a number of characters or items."""

    least: int
    most: float
    reach: int

    def summary(self, count: int) -> int:
        """The counts from which no token can reach a bound have the same mask, and so the same summary."""
        if count + self.reach < self.least:
            return 0
        if self.least <= count < self.most - self.reach:
            return self.least
        return count


@dataclass(frozen=True)
class PlainString:
    bounds: Bounds


@dataclass(frozen=True)
class PlainArray:
    bounds: Bounds
    items: Any


@dataclass(frozen=True)
class PlainObject:
    ranks: dict[bytes, int]  # of the listed keys. Any other key has the rank after the last.
    values: list[Any]  # the schema for each rank


Plain = PlainString | PlainArray | PlainObject


class Outline:
    """A schema that llguidance has accepted. Its parts are examined when an answer first reaches them."""

    def __init__(self, root: dict[str, Any], reach: Reach) -> None:
        self.root, self._reach = root, reach
        self.serial = next(_serials)  # tells it from all other outlines, without keeping it alive
        self._follows_references = not has_inner_ids(root)
        self._found: dict[tuple[int, str], Plain | None] = {}

    def plain(self, schema: Any, kind: str) -> Plain | None:
        """What a part of the root says of a value of this JSON type, or None if the value is opaque."""
        key = id(schema), kind
        if key not in self._found:
            branch = self._only_branch(schema, kind)
            self._found[key] = None if branch is None else _describe(branch, kind, self._reach)
        return self._found[key]

    def _only_branch(self, schema: Any, kind: str) -> dict[str, Any] | None:
        """Looks through references and unions for the one schema that may take a value of this type."""
        pending, seen, branches = [schema], set(), []
        while pending:
            part = pending.pop()
            if part is False or id(part) in seen:
                continue
            seen.add(id(part))
            part = {} if part is True else part
            if not isinstance(part, dict):
                return None
            keywords = asserting_keywords(part) - DEFINITIONS
            if keywords == {"$ref"} and self._follows_references:
                pending.append(resolve(part["$ref"], self.root))
            elif keywords in ({"anyOf"}, {"oneOf"}):
                pending += part[keywords.pop()]
            elif kind in _as_list(part.get("type", kind)):
                branches.append(part)
        return branches[0] if len(branches) == 1 else None


def _describe(schema: dict[str, Any], kind: str, reach: Reach) -> Plain | None:
    if asserting_keywords(schema) - DEFINITIONS - _PLAIN_KEYWORDS[kind]:
        return None
    if kind == "string":
        return PlainString(
            Bounds(schema.get("minLength", 0), schema.get("maxLength", math.inf), reach.characters)
        )
    if kind == "array":
        items = schema.get("items", True)
        bounds = Bounds(schema.get("minItems", 0), schema.get("maxItems", math.inf), reach.items)
        return None if isinstance(items, list) else PlainArray(bounds, items)
    properties = schema.get("properties", {})
    if any(map(_ESCAPED.search, properties)) or not properties.keys() >= set(schema.get("required", ())):
        return None
    ranks = {name.encode(): rank for rank, name in enumerate(properties)}
    return PlainObject(ranks, [*properties.values(), schema.get("additionalProperties", True)])


def _as_list(types: str | list[str]) -> list[str]:
    return [types] if isinstance(types, str) else types
