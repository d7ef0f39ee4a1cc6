"""Pieces of llguidance's Lark syntax."""

from collections.abc import Mapping
from typing import Any

from cudarun.text.grammar import lark_string
from cudarun.text.schema import schema_for_llguidance

ANY_TEXT = "/(?s:.*)/"
NULL = '("null" | "None")'  # the templates of Qwen and Gemma print the second


def literal(text: str) -> str:
    return lark_string(text) if text else ""


def containing(text: str) -> str:
    return f"({ANY_TEXT} {literal(text)} {ANY_TEXT})"


def json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {schema_for_llguidance(schema)}"
