"""Reads names and arguments from what stands between a call's markers."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from cudarun.json_input import read_leading_value
from cudarun.text.calls.gemma_values import ValueReader
from cudarun.text.calls.parameters import json_type, json_types, property_schema
from cudarun.text.calls.syntaxes import CallSyntax
from cudarun.text.calls.tools import Tool, ToolUse
from cudarun.text.harmony import TOOL_PREFIX
from cudarun.text.marked_text import Signs

PARAMETER_OPENER, PARAMETER_CLOSER = "<parameter=", "</parameter>"

_ESCAPE = re.compile(r"\\.", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>")
_FUNCTION_END = re.compile(r"\s*</function>")
# A value may hold its own closing tag, as long as no further tag of the call follows that.
_PARAMETER_END = re.compile(r"</parameter>(?=\s*(?:<parameter=|</function>))")
_GEMMA_NAME = re.compile(r"\s*call:([^{]+)(?={)")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as Qwen's templates print them


class Function(NamedTuple):
    name: str
    arguments: dict[str, Any]


def read_body(use: ToolUse, marked: str, signs: Signs) -> tuple[list[Function], str]:
    """The calls at the start of a body, and the text after them. There are none if any is malformed."""
    body = signs.spell_out(marked)
    try:
        if use.syntax.body == "gemma":
            return _read_gemma(use, marked, signs)
        if use.syntax.body == "xml":
            return _read_xml(use, body)
        return _read_named(use, body) if use.syntax.body == "named" else _read_objects(use, body)
    except ValueError:
        return [], body


def read_message(use: ToolUse, recipient: str, body: str) -> list[Function]:
    """The call that a message in Harmony makes, unless it is malformed."""
    try:
        if not recipient.startswith(TOOL_PREFIX):
            raise ValueError("the recipient is no function")
        return [_function(use, recipient.removeprefix(TOOL_PREFIX), body)]
    except ValueError:
        return []


def ends_inside_value(syntax: CallSyntax, signs: Signs, text: str, began_inside: bool) -> bool:
    """Whether a stretch of a body ends within an argument's value, where a marker is only text."""
    if syntax.body == "xml":
        opened, closed = text.rfind(PARAMETER_OPENER), text.rfind(PARAMETER_CLOSER)
        return began_inside if opened == closed else opened > closed
    if syntax.quote:
        return began_inside != bool(text.count(signs[syntax.quote]) % 2)
    return began_inside != bool(_ESCAPE.sub("", text).count('"') % 2)


def _read_objects(use: ToolUse, body: str) -> tuple[list[Function], str]:
    value, rest = read_leading_value(body)
    return [_from_object(use, item) for item in (value if isinstance(value, list) else [value])], rest


def _from_object(use: ToolUse, item: object) -> Function:
    match item:
        case {"name": name, "arguments": arguments} | {"name": name, "parameters": arguments}:
            return _function(use, name, arguments)
        case {"name": name, **others} if not others and not use.syntax.bare:
            return _function(use, name, {})
    raise ValueError("not a call")


def _read_named(use: ToolUse, body: str) -> tuple[list[Function], str]:
    head, _, tail = body.partition(use.syntax.arguments_marker)
    name = head.partition(use.syntax.id_marker)[0] if use.syntax.id_marker else head
    arguments, rest = read_leading_value(tail)
    return [_function(use, name.strip(), arguments)], rest


def _read_gemma(use: ToolUse, marked: str, signs: Signs) -> tuple[list[Function], str]:
    opening = _GEMMA_NAME.match(marked)
    if not opening:
        raise ValueError("no call:name{")
    reader = ValueReader(marked, opening.end(), signs[use.syntax.quote], signs.spell_out)
    return [_function(use, opening[1].strip(), reader.value())], signs.spell_out(marked[reader.at :])


def _function(use: ToolUse, name: object, arguments: object) -> Function:
    if isinstance(arguments, str):  # as OpenAI's own replies hold them, which some models have learnt
        arguments, rest = read_leading_value(arguments)
        if rest.strip():
            raise ValueError("text follows the arguments")
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return Function(_tool(use, name).name, arguments)


def _tool(use: ToolUse, name: object) -> Tool:
    if not isinstance(name, str) or name not in use.tools:
        raise ValueError("no such tool was offered")
    return use.tools[name]


def _read_xml(use: ToolUse, body: str) -> tuple[list[Function], str]:
    opening = _FUNCTION.match(body)
    if not opening:
        raise ValueError("no <function=...>")
    tool, at, arguments = _tool(use, opening[1].strip()), opening.end(), {}
    for key, text, end in _parameters(body, at):
        arguments[key], at = _typed(tool, key, text), end
    closing = _FUNCTION_END.match(body, at)
    if not closing:
        raise ValueError("no </function>")
    return [Function(tool.name, arguments)], body[closing.end() :]


def _parameters(body: str, at: int) -> Iterator[tuple[str, str, int]]:
    """The key, the text and the end of each parameter."""
    while (opening := _PARAMETER.match(body, at)) and (closing := _PARAMETER_END.search(body, opening.end())):
        at = closing.end()
        yield opening[1], body[opening.end() : closing.start()].removeprefix("\n").removesuffix("\n"), at


def _typed(tool: Tool, key: str, text: str) -> Any:
    """XML leaves strings unquoted, so only the tool's schema can tell the number 3 from the string "3"."""
    types = json_types(property_schema(tool.parameters, key), tool.parameters)
    if types == {"string"}:
        return text
    try:
        value, rest = read_leading_value(_PYTHON_CONSTANTS.get(text.strip(), text))
    except ValueError:
        return text
    kind = json_type(value)
    allowed = kind in types or (kind == "integer" and "number" in types)
    return text if rest.strip() or kind == "string" or ("string" in types and not allowed) else value
