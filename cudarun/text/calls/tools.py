"""The tools that a request offers, and which calls it allows."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cudarun.checks import brief, check_flag
from cudarun.errors import RequestError
from cudarun.sampling import GRAMMAR_KEYWORDS, Sampling
from cudarun.text.calls.syntaxes import CallSyntax, syntax_of
from cudarun.text.messages import function_of, plain_tools
from cudarun.text.tokenizer import Tokenizer

_UNKNOWN_SYNTAX = "this model's chat template writes tool calls in no syntax that cudarun knows"


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Any  # a JSON schema, or None
    strict: bool


@dataclass(frozen=True)
class ToolUse:
    """What a reply may call, and in which syntax."""

    syntax: CallSyntax
    tools: Mapping[str, Tool]  # by name
    required: bool
    parallel: bool

    @property
    def needs_grammar(self) -> bool:
        return self.required or not self.parallel or any(tool.strict for tool in self.tools.values())

    def is_enforced_with(self, sampling: Sampling) -> bool:
        """A schema for the answer brings the calls under a grammar too."""
        return self.needs_grammar or sampling.json_schema is not None


def read_tool_use(
    tokenizer: Tokenizer | None,
    tools: object,
    tool_choice: object = "auto",
    parallel_tool_calls: object = True,
) -> ToolUse | None:
    """None if the reply's calls are not to be read: there are no tools, or the model's syntax is unknown."""
    parallel = check_flag("parallel_tool_calls", parallel_tool_calls)
    if tool_choice == "none" or tokenizer is None:
        return None
    offered = _by_name(plain_tools(tools) or [])
    required = tool_choice != "auto"
    if required and tool_choice != "required":
        name = _chosen_name(tool_choice)
        if name not in offered:
            raise RequestError(
                f"tool_choice is {brief(name)}, which is not 'auto', 'none', 'required' or the name of one "
                f"of the tools, {brief(list(offered))}"
            )
        offered, parallel = {name: offered[name]}, False
    if not offered:
        if required:
            raise RequestError("tool_choice='required' needs tools, each with a name; give at least one")
        return None
    if syntax := syntax_of(tokenizer):
        return ToolUse(syntax, offered, required, parallel)
    if required or not parallel:
        raise RequestError(
            f"{'tool_choice' if required else 'parallel_tool_calls'} cannot be enforced, because "
            f"{_UNKNOWN_SYNTAX}; leave it out, and read the calls from the text"
        )
    if any(tool.strict for tool in offered.values()):  # release 0.1.0 ran such requests
        warnings.warn(
            f"a tool's 'strict' is not enforced, because {_UNKNOWN_SYNTAX}; calls stay in the text, so "
            "check their arguments as you read them",
            stacklevel=1,
        )
    return None


def check_room_for_calls(sampling: Sampling, use: ToolUse | None) -> None:
    """For a prompt with tools. Only a JSON schema can be joined with calls, and only in a known syntax."""
    for keyword in GRAMMAR_KEYWORDS:
        if getattr(sampling, keyword) is not None and not (use and keyword == "json_schema"):
            cure = "use json_schema" if use else "leave it out"
            raise RequestError(f"{keyword} would rule out every tool call; {cure}, or give no tools")


def _by_name(schemas: list[dict[str, Any]]) -> dict[str, Tool]:
    """Entries without a name go to the template like the others, but no call can name them."""
    tools: dict[str, Tool] = {}
    for function in map(function_of, schemas):
        name, strict = function.get("name"), function.get("strict")
        if isinstance(name, str) and name:
            strict = strict is not None and check_flag(f"'strict' of the tool {brief(name)}", strict)
            tool = Tool(name, function.get("parameters"), strict)
            if tools.setdefault(name, tool) != tool:
                raise RequestError(f"two different tools are named {brief(name)}; rename one")
    return tools


def _chosen_name(tool_choice: object) -> str:
    match tool_choice:
        case str(name) | {"type": "function", "function": {"name": str(name)}}:
            return name
    raise RequestError(
        "tool_choice must be 'auto', 'none', 'required', a tool's name, or "
        f"{{'type': 'function', 'function': {{'name': ...}}}}, not {brief(tool_choice)}"
    )
