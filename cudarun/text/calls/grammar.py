"""The grammar that enforces `tool_choice`, `parallel_tool_calls` and `strict`, in llguidance's Lark."""

import json
import warnings
from dataclasses import replace
from typing import Any

from cudarun.checks import brief
from cudarun.errors import RequestError
from cudarun.sampling import Sampling
from cudarun.text.calls.gemma_grammar import gemma_arguments
from cudarun.text.calls.harmony_grammar import harmony_call_header, harmony_reply
from cudarun.text.calls.lark import ANY_TEXT, containing, json_rule, literal
from cudarun.text.calls.syntaxes import CallSyntax
from cudarun.text.calls.tools import Tool, ToolUse, check_room_for_calls
from cudarun.text.calls.xml_grammar import xml_arguments
from cudarun.text.grammar import Grammar, GrammarCompiler
from cudarun.text.tokenizer import Tokenizer, added_token_id

_ANY_ARGUMENTS = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_GAP = r"/[ \n]{1,2}/?"  # bounded, so that a model cannot pad its reply until max_tokens
_LOOSENED = (
    "a tool's schema cannot be enforced, so tools that are not strict may get any arguments; "
    "check them, or mark the tools 'strict' to learn the cause"
)


def compile_with_calls(
    compiler: GrammarCompiler, tokenizer: Tokenizer, sampling: Sampling, use: ToolUse
) -> Grammar | None:
    """The grammar of a reply that may call tools, or else answers as `sampling` asks."""
    check_room_for_calls(sampling, use)
    if not use.is_enforced_with(sampling):
        return None
    writer = _Writer(tokenizer, use.syntax)
    tools = [writer.enforceable(tool) for tool in use.tools.values()]
    loosened = [tool if tool.strict else replace(tool, parameters=_ANY_ARGUMENTS) for tool in tools]
    # Compiling takes a while, so a schema that only the compiler rejects loosens all the tools at once.
    for attempt in [tools] if tools == loosened else [tools, loosened]:
        try:
            grammar = compiler.compile(Sampling(grammar=writer.reply(use, attempt, sampling.json_schema)))
        except RequestError as error:
            fault = error
        else:
            if attempt != list(use.tools.values()):
                warnings.warn(_LOOSENED, stacklevel=1)
            return grammar and replace(grammar, keyword="the grammar of the tool calls")
    compiler.compile(sampling)  # raises if the fault is in the answer's schema
    if strict := [tool.name for tool in tools if tool.strict]:
        raise _strict_refusal(f"tools {brief(strict)}", f"their {fault}")
    raise RequestError(f"calls to these tools cannot be enforced: their {fault}")


def _strict_refusal(culprits: str, reason: str) -> RequestError:
    return RequestError(
        f"the strict {culprits} cannot be enforced, so leave out 'strict' or change the parameters: {reason}"
    )


def _schema_of(tool: Tool) -> dict[str, Any]:
    if tool.parameters is None:
        return _NO_ARGUMENTS
    if not isinstance(tool.parameters, dict) or tool.parameters.get("type", "object") != "object":
        raise RequestError(f"{brief(tool.parameters)} is not the schema of an object; give it that type")
    schema = Sampling(json_schema=_ANY_ARGUMENTS | tool.parameters).json_schema  # checks its size
    assert isinstance(schema, dict)
    return schema


class _Writer:
    def __init__(self, tokenizer: Tokenizer, syntax: CallSyntax) -> None:
        self._syntax = syntax
        self._token_ids = {marker: added_token_id(tokenizer, marker) for marker in syntax.markers}
        if syntax.quote and self._token_ids[syntax.quote] is None:
            raise RequestError(f"calls cannot be enforced, as this vocabulary has no token {syntax.quote}")

    def enforceable(self, tool: Tool) -> Tool:
        """A tool that is not strict takes any arguments if no rule can be written for its schema."""
        try:
            self._call("call", tool)
        except RequestError as error:
            if tool.strict:
                raise _strict_refusal(f"tool {brief(tool.name)}", str(error)) from None
            return replace(tool, parameters=_ANY_ARGUMENTS)
        return tool

    def reply(self, use: ToolUse, tools: list[Tool], answer: Any) -> str:
        syntax, parallel = self._syntax, use.parallel and self._syntax.parallel
        rules = [f"call: {' | '.join(f'call_{index}' for index in range(len(tools)))}"]
        for index, tool in enumerate(tools):
            rules += self._call(f"call_{index}", tool)
        if syntax.body == "harmony":
            return "\n".join([*harmony_reply(self._marker, use.required, answer), *rules])
        opener = self._marker(syntax.opener)
        if syntax.body == "list":
            rules.append(f'calls: " "? "[" call {"(/, ?/ call)*" if parallel else ""} "]"')
        else:
            padding, closer = literal(syntax.padding), self._marker(syntax.closer)
            rules.append(f"closed: {padding} call {padding} {closer}")
            rules.append(f"calls: closed {f'({_GAP} {opener} closed)*' if parallel else ''}")
        replies = [f"{opener}{'?' if syntax.bare else ''} calls"]
        if answer is not None:
            rules.append(f"answer: {json_rule(answer)}")
            replies += [] if use.required else ["answer"]
        elif not use.required:
            replies, rules = ["text_or_calls"], rules + self._text_or_calls()
        return "\n".join([f"start: {' | '.join(replies)}", *rules])

    def _text_or_calls(self) -> list[str]:
        """Free text, within which anything that the parser takes for an opener leads into the calls."""
        syntax = self._syntax
        text = rf"{ANY_TEXT} & ~/\s*\{{(?s:.*)/" if syntax.bare else ANY_TEXT
        options, rules = ["TEXT?", *(["calls"] if syntax.bare else [])], []
        openers = syntax.opener, *syntax.other_openers
        for index, opener in enumerate(openers):
            if self._token_ids[opener] is None:
                options.append(f"lead_{index} calls")
                rules.append(f"lead_{index}[lazy]: TEXT {literal(opener)}")
            else:
                options.append(f"TEXT? {self._marker(opener)} calls")
        text += "".join(f" & ~{containing(opener)}" for opener in openers)
        return [f"text_or_calls: {' | '.join(options)}", f"TEXT: {text}", *rules]

    def _call(self, rule: str, tool: Tool) -> list[str]:
        syntax, schema = self._syntax, _schema_of(tool)
        if syntax.body == "xml":
            opening = literal(f"<function={tool.name}>\n")
            return [f'{rule}: {opening} {rule}_in "</function>"', *xml_arguments(f"{rule}_in", schema)]
        if syntax.body == "gemma":
            arguments = gemma_arguments(f"{rule}_in", schema, self._marker(syntax.quote))
            return [f"{rule}: {literal(f'call:{tool.name}')} {rule}_in", *arguments]
        if syntax.body == "harmony":
            call = f"{harmony_call_header(self._marker, tool.name)} {rule}_in"
        elif syntax.body == "named":
            call_id = f"{self._marker(syntax.id_marker)} /[a-zA-Z0-9]{{9}}/" if syntax.id_marker else ""
            call = f"{literal(tool.name)} {call_id} {self._marker(syntax.arguments_marker)} {rule}_in"
        else:
            opening = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{syntax.arguments_key}": '
            call_id = '/, "id": "[a-zA-Z0-9]{9}"/?' if syntax.has_id_key else ""
            call = f'{literal(opening)} {rule}_in {call_id} "}}"'
        return [f"{rule}: {call}", f"{rule}_in: {json_rule(schema)}"]

    def _marker(self, marker: str) -> str:
        token = self._token_ids.get(marker)
        return literal(marker) if token is None else f"<[{token}]>"
