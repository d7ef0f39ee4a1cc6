"""The grammar of a call's arguments in Qwen's XML, where strings stand without quotes or escapes."""

import json
import re
from typing import Any

from cudarun.checks import brief
from cudarun.text.calls.bodies import PARAMETER_CLOSER, PARAMETER_OPENER
from cudarun.text.calls.lark import ANY_TEXT, NULL, containing, json_rule, literal
from cudarun.text.calls.parameters import json_type, json_types
from cudarun.text.calls.schema_checks import SchemaChecks
from cudarun.text.schema import asserting_keywords, schema_for_llguidance
from cudarun.text.schema_parts import DEFINITIONS, resolve

_CHECKS = SchemaChecks("this model's XML calls")
_OF_THE_OBJECT = {"type", "properties", "required", "additionalProperties", *DEFINITIONS}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_NARROWING = {"enum", "const", "$ref", "allOf", "anyOf", "oneOf"}  # may rule out a value of the right type
_AS_PYTHON = {"boolean": '"True" | "False"', "null": '"None"'}  # as Qwen's templates print them
_MAX_DEPTH = 4  # of unions and references around a string
_END = literal(f"\n{PARAMETER_CLOSER}\n")
_NO_TAGS = f"~{containing(PARAMETER_OPENER)} & ~{containing(PARAMETER_CLOSER)}"


def xml_arguments(rule: str, schema: dict[str, Any]) -> list[str]:
    """The lines that define `rule`. The parameters come in the schema's order."""
    if _OTHER_REFERENCE.search(schema_for_llguidance(schema)):  # which also checks the keywords
        raise _CHECKS.unenforceable("a $ref to anything but $defs")
    _CHECKS.allow_only(schema, _OF_THE_OBJECT)
    properties, required = _CHECKS.members(schema)
    if not properties and schema.get("additionalProperties", True) in (True, {}):
        key = rf"{literal(PARAMETER_OPENER)} /[^>\n]+>\n/"
        return [f"{rule}: ({key} {rule.upper()})*", f"{rule.upper()}: {_text(ANY_TEXT)}"]
    if not properties and schema["additionalProperties"] is not False:
        raise _CHECKS.unenforceable("a schema in 'additionalProperties', without 'properties',")
    items, rules = [], []
    for index, (key, value) in enumerate(properties.items()):
        if not re.fullmatch(r"[^>\n]+", key):
            raise _CHECKS.unenforceable(f"the parameter name {brief(key)}")
        name, opening = f"{rule}_{index}", literal(f"{PARAMETER_OPENER}{key}>\n")
        items.append(f"({opening} {name}){'' if key in required else '?'}")
        rules += _value(name, {} if value is True else value, schema)
    return [f"{rule}: {' '.join(items)}", *rules]


def _value(rule: str, schema: Any, root: dict[str, Any]) -> list[str]:
    """A value with its closing tag."""
    types = json_types(schema, root)
    if types and "string" not in types:
        definitions = {keyword: root[keyword] for keyword in DEFINITIONS & root.keys()}
        spellings = " | ".join([f"{rule}_json", *_python_constants(schema)])
        return [f"{rule}: ({spellings}) {_END}", f"{rule}_json: {json_rule(schema | definitions)}"]
    if types - {"string", "null"}:
        raise _CHECKS.unenforceable("a parameter that may be a string or another type")
    options = " | ".join(map(_text, _strings(schema, root, _MAX_DEPTH)))
    return [f"{rule}: {rule.upper()}", f"{rule.upper()}: {options}"]


def _python_constants(schema: dict[str, Any]) -> list[str]:
    """The model has learnt these from its template. Barring "True" would leave it to guess true or false."""
    is_union = asserting_keywords(schema) == {"anyOf"} and isinstance(schema["anyOf"], list)
    options = schema["anyOf"] if is_union else [schema]
    plain = (option for option in options if isinstance(option, dict) and not option.keys() & _NARROWING)
    types = {name for option in plain for name in json_types(option, None)}
    return [pattern for name, pattern in _AS_PYTHON.items() if name in types]


def _strings(schema: Any, root: dict[str, Any], depth: int) -> list[str]:
    """Patterns for the texts of a value that is a string or null."""
    if not isinstance(schema, dict) or not depth:
        raise _CHECKS.unenforceable(f"the schema {brief(schema)}")
    if "$ref" in schema:
        _CHECKS.allow_only(schema, {"$ref"})
        return _strings(resolve(schema["$ref"], root), root, depth - 1)
    if isinstance(schema.get("anyOf"), list) and depth == _MAX_DEPTH:
        _CHECKS.allow_only(schema, {"anyOf"})
        return [pattern for option in schema["anyOf"] for pattern in _strings(option, root, depth - 1)]
    types = json_types(schema, root) or {"string"}
    if "const" in schema or isinstance(schema.get("enum"), list):
        _CHECKS.allow_only(schema, {"type", "const" if "const" in schema else "enum"})
        values = [schema["const"]] if "const" in schema else schema["enum"]
        return [_constant(value) for value in values if json_type(value) in types]
    _CHECKS.allow_only(schema, {"type", "minLength", "maxLength"})
    shortest, longest = schema.get("minLength", 0), schema.get("maxLength", "")
    if type(shortest) is not int or not (type(longest) is int or longest == ""):
        raise _CHECKS.unenforceable("a length that is not an integer")
    patterns = {"string": f"/(?s:.{{{shortest},{longest}}})/", "null": NULL}
    return [pattern for name, pattern in patterns.items() if name in types]


def _constant(value: Any) -> str:
    if value is None:
        return NULL
    return literal(value if isinstance(value, str) else json.dumps(value)) or '""'


def _text(pattern: str) -> str:
    return f"({pattern} & {_NO_TAGS}) {_END}"
