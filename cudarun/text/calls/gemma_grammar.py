"""The grammar of a call's arguments in Gemma 4's syntax. See gemma_values.py."""

import json
from typing import Any

from cudarun.checks import brief
from cudarun.text.calls.gemma_values import BARE_KEY
from cudarun.text.calls.lark import NULL, json_rule, literal
from cudarun.text.calls.parameters import json_type
from cudarun.text.calls.schema_checks import SchemaChecks
from cudarun.text.schema import schema_for_llguidance
from cudarun.text.schema_parts import DEFINITIONS, has_inner_ids, resolve
from cudarun.text.schema_workarounds import BOUNDS

_CHECKS = SchemaChecks("Gemma's calls")
_NUMBER_KEYWORDS = {*BOUNDS, "multipleOf"}
_KEYWORDS_BY_TYPE: dict[str, set[str]] = {
    "string": {"minLength", "maxLength"},
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
    "boolean": set(),
    "null": set(),
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_TYPED_KEYWORDS = {"type"}.union(*_KEYWORDS_BY_TYPE.values())
_ANY_KEY = r"/\w[\w.-]*/"
_ANYTHING: dict[str, Any] = {}


def gemma_arguments(rule: str, schema: dict[str, Any], quote: str) -> list[str]:
    """The lines that define `rule`. `quote` is the marker around strings, in Lark."""
    schema_for_llguidance(schema)  # checks the keywords
    if has_inner_ids(schema):
        raise _CHECKS.unenforceable("an $id within the parameters")
    return _Rules(rule, schema, quote).write()


class _Rules:
    """Each schema gets one rule, so references may form circles."""

    def __init__(self, prefix: str, root: dict[str, Any], quote: str) -> None:
        self._prefix, self._root, self._quote = prefix, root, quote
        self._names = {id(root): prefix}
        self._unwritten = [root]
        self._lines: list[str] = []

    def write(self) -> list[str]:
        while self._unwritten:
            schema = self._unwritten.pop()
            options = self._options(schema)
            if not options:
                raise _CHECKS.unenforceable(f"the schema {brief(schema)}, which no value fits,")
            self._lines.append(f"{self._names[id(schema)]}: {' | '.join(options)}")
        return self._lines

    def _rule_of(self, schema: Any) -> str:
        schema = _ANYTHING if schema is True else schema
        if not isinstance(schema, dict):
            raise _CHECKS.unenforceable(f"the schema {brief(schema)}")
        if id(schema) not in self._names:
            self._names[id(schema)] = f"{self._prefix}_{len(self._names)}"
            self._unwritten.append(schema)
        return self._names[id(schema)]

    def _define(self, body: str) -> str:
        name = f"{self._prefix}_part_{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _options(self, schema: dict[str, Any]) -> list[str]:
        if "$ref" in schema:
            _allow_only(schema, {"$ref", "type"} if schema is self._root else {"$ref"})
            return [self._rule_of(resolve(schema["$ref"], self._root))]
        if isinstance(schema.get("anyOf"), list):
            _allow_only(schema, {"anyOf"})
            return [self._rule_of(option) for option in schema["anyOf"]]
        types = schema.get("type", list(_KEYWORDS_BY_TYPE))
        types = types if isinstance(types, list) else [types]
        if any(not isinstance(name, str) or name not in _KEYWORDS_BY_TYPE for name in types):
            raise _CHECKS.unenforceable(f"the type {brief(schema['type'])}")
        if "const" in schema or isinstance(schema.get("enum"), list):
            _allow_only(schema, {"type", "const" if "const" in schema else "enum"})
            values = [schema["const"]] if "const" in schema else schema["enum"]
            allowed = {*types, "integer"} if "number" in types else types
            return [self._constant(value) for value in values if json_type(value) in allowed]
        _allow_only(schema, _TYPED_KEYWORDS)
        return [self._of_type(name, schema) for name in types]

    def _constant(self, value: Any) -> str:
        if isinstance(value, dict | list):
            raise _CHECKS.unenforceable(f"the constant {brief(value)}")
        if isinstance(value, str):
            return f"{self._quote} {literal(value)} {self._quote}"
        return NULL if value is None else literal(json.dumps(value))

    def _of_type(self, name: str, schema: dict[str, Any]) -> str:
        if name == "string":
            shortest, longest = _bounds(schema, "minLength", "maxLength")
            return f"{self._quote} /(?s:.{{{shortest},{'' if longest is None else longest}}})/ {self._quote}"
        if name == "null":
            return NULL
        if name == "array":
            return f'"[" {self._items(schema)} "]"'
        if name == "object":
            return f'"{{" {self._members(schema)} "}}"'
        own = {keyword: schema[keyword] for keyword in sorted(_KEYWORDS_BY_TYPE[name] & schema.keys())}
        return self._define(json_rule({"type": name, **own}))

    def _items(self, schema: dict[str, Any]) -> str:
        fewest, most = _bounds(schema, "minItems", "maxItems")
        if most == 0:
            return ""
        item = self._rule_of(schema.get("items", True))
        more = f'("," {item}){{{max(fewest - 1, 0)},{"" if most is None else most - 1}}}' if most != 1 else ""
        return f"({item} {more}){'' if fewest else '?'}"

    def _members(self, schema: dict[str, Any]) -> str:
        """Listed keys come in alphabetical order, as Gemma's template writes them, and no others follow."""
        properties, required = _CHECKS.members(schema)
        if not properties and (others := schema.get("additionalProperties", True)) is not False:
            member = f'{_ANY_KEY} ":" {self._rule_of(others)}'
            return f'({member} ("," {member})*)?'
        # From the last key back: the members from here on, as the first ones, and after an earlier one.
        as_first = as_later = ""
        for key in sorted(properties, key=str.lower, reverse=True):
            if not BARE_KEY.fullmatch(key) or key != key.rstrip():
                raise _CHECKS.unenforceable(f"the parameter name {brief(key)}")
            member = f"{literal(f'{key}:')} {self._rule_of(properties[key])}"
            if key in required:
                as_first = self._define(f"{member} {as_later}")
                as_later = self._define(f'"," {as_first}')
            else:
                with_key = f"{member} {as_later}"
                as_first = self._define(f"{with_key} | {as_first}" if as_first else f"({with_key})?")
                as_later = self._define(f'("," {member})? {as_later}')
        return as_first


def _bounds(schema: dict[str, Any], lower: str, upper: str) -> tuple[int, int | None]:
    least, most = schema.get(lower, 0), schema.get(upper)
    if type(least) is not int or least < 0 or not (most is None or (type(most) is int and most >= least)):
        raise _CHECKS.unenforceable(f"{lower}={brief(least)} with {upper}={brief(most)}")
    return least, most


def _allow_only(schema: dict[str, Any], keywords: set[str]) -> None:
    """Definitions may stand in any part of a schema."""
    _CHECKS.allow_only(schema, keywords | DEFINITIONS)
