"""What the grammars of XML's and Gemma's arguments share: each can enforce only a part of JSON Schema."""

from dataclasses import dataclass
from typing import Any

from cudarun.checks import brief
from cudarun.errors import RequestError
from cudarun.text.schema import asserting_keywords


@dataclass(frozen=True)
class SchemaChecks:
    calls: str  # how an error names the calls of this syntax

    def unenforceable(self, what: str) -> RequestError:
        return RequestError(f"{what} cannot be enforced in {self.calls}; remove it")

    def allow_only(self, schema: dict[str, Any], keywords: set[str]) -> None:
        if others := asserting_keywords(schema) - keywords:
            raise self.unenforceable(f"{brief(min(others))} in {brief(schema)}")

    def members(self, schema: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """An object's properties, and the names of those that are required."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise self.unenforceable("'properties' that is no object, or 'required' that is no list,")
        if any(not isinstance(key, str) or key not in properties for key in required):
            raise self.unenforceable("a required parameter that is not among the properties")
        return properties, required
