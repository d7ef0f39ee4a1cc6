"""Flattens the schemas of tools, for the chat templates that declare each parameter by its own `type`.

Those of gpt-oss and Gemma 4 do. To them, a `$ref` or an `anyOf` has no type, no fields and no choices, and
that is how pydantic writes every nested class, enum and optional value. Only the prompt gets the flat
schemas: calls are read and enforced with those that were given.
"""

import json
from collections.abc import Callable
from typing import Any

from cudarun.text.messages import function_of
from cudarun.text.schema_parts import resolve
from cudarun.text.template import ChatTemplate

Schema = dict[str, Any]

_MAX_DEPTH = 24  # of schemas within schemas; deeper ones stay as they are
_MAX_COPIED_CHARACTERS = 1 << 17  # for all tools together, as references can multiply without bound
_NULL = {"type": "null"}


def flat_functions(
    template: ChatTemplate, tools: list[Schema], rename: Callable[[str], str] = str
) -> list[Schema]:
    """Each tool's function. `rename` gives the name by which the template is to know a property."""
    knows_only_types = template.mentions("nullable") and not any(map(template.mentions, ("$ref", "anyOf")))
    flattener = _Flattener(rename, knows_only_types)
    return [flattener.function(function_of(tool)) for tool in tools]


class _Flattener:
    def __init__(self, rename: Callable[[str], str], expands: bool) -> None:
        self._rename, self._expands = rename, expands
        self._root: Any = None
        self._characters_left = _MAX_COPIED_CHARACTERS

    def function(self, function: Schema) -> Schema:
        self._root = function.get("parameters")
        return function | {"parameters": self._flat(self._root, ())} if self._root else function

    def _flat(self, schema: Any, around: tuple[Schema, ...]) -> Any:
        """`around` holds the schemas through which this one was reached."""
        if not isinstance(schema, dict) or len(around) > _MAX_DEPTH:
            return schema
        around = (*around, schema)
        flat = dict(schema)
        if isinstance(properties := schema.get("properties"), dict):
            flat["properties"] = {
                self._rename(name): self._flat(inner, around) for name, inner in properties.items()
            }
        if "items" in schema:
            flat["items"] = self._flat(schema["items"], around)
        match schema if self._expands else None:
            case {"$ref": str(reference)} if isinstance(target := resolve(reference, self._root), dict):
                del flat["$ref"]
                return self._copy(target, around) | flat
            case {"anyOf": [dict(first), dict(second)]} if _NULL in (first, second):
                del flat["anyOf"]
                return self._flat(first if second == _NULL else second, around) | flat | {"nullable": True}
        return flat

    def _copy(self, target: Schema, around: tuple[Schema, ...]) -> Any:
        """Within itself, or past the limit, a schema is only its type."""
        if self._characters_left > 0 and not any(target is outer for outer in around):
            self._characters_left -= len(json.dumps(target, ensure_ascii=False))
            return self._flat(target, around)
        return {"type": target["type"]} if target.get("type") in ("object", "array", "string") else {}
