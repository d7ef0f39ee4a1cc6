"""The ways in which models write tool calls, and which of them a chat template uses."""

from dataclasses import dataclass
from typing import Literal

from cudarun.errors import RequestError
from cudarun.text import harmony
from cudarun.text.stream import decode_with_markers
from cudarun.text.tokenizer import Tokenizer, encode_chat, once_per_tokenizer


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """Markers around a body, which has one of these forms.

    - "object": {"name": ..., "arguments": {...}}
    - "list": a JSON list of such objects
    - "named": the name, `arguments_marker`, and the arguments as JSON
    - "xml": <function=name><parameter=key>value</parameter></function>
    - "gemma": call:name{key:value}; see gemma_values.py
    - "harmony": a message to the function, whose body is the arguments as JSON; see harmony.py
    """

    name: str
    example: str  # what its templates make of the probe's call, without whitespace
    body: Literal["object", "list", "named", "xml", "gemma", "harmony"]
    opener: str = ""  # a message in Harmony has a header instead
    other_openers: tuple[str, ...] = ()  # which models write too
    closer: str = ""  # without one, a call runs to the next opener or to the end of the reply
    padding: str = ""  # inside the markers, and between two calls
    arguments_key: str = "arguments"
    arguments_marker: str = ""
    id_marker: str = ""  # between a "named" call's name and an id that the model makes up
    quote: str = ""  # around strings, which then have no escapes
    has_id_key: bool = False  # an object may end with such an id
    bare: bool = False  # a reply that is one JSON object is a call, even without the opener
    parallel: bool = True  # a reply may hold several calls

    @property
    def markers(self) -> tuple[str, ...]:
        if self.body == "harmony":
            return harmony.MARKERS
        markers = (
            self.opener,
            *self.other_openers,
            self.closer,
            self.arguments_marker,
            self.id_marker,
            self.quote,
        )
        return tuple(filter(None, markers))


SYNTAXES = (
    CallSyntax(
        name="Hermes",
        example='<tool_call>{"name":"probe","arguments":{"key":"value"}}</tool_call>',
        body="object",
        opener="<tool_call>",
        closer="</tool_call>",
        padding="\n",
    ),
    CallSyntax(
        name="Qwen XML",
        example="<tool_call><function=probe><parameter=key>value</parameter></function></tool_call>",
        body="xml",
        opener="<tool_call>",
        closer="</tool_call>",
        padding="\n",
    ),
    CallSyntax(
        name="Llama 3",
        example='{"name":"probe","parameters":{"key":"value"}}<|eot_id|>',
        body="object",
        opener="<|python_tag|>",
        arguments_key="parameters",
        bare=True,
        parallel=False,
    ),
    CallSyntax(
        name="Mistral list",
        example='[TOOL_CALLS][{"name":"probe","arguments":{"key":"value"}',
        body="list",
        opener="[TOOL_CALLS]",
        has_id_key=True,
    ),
    CallSyntax(
        name="Mistral",
        example='[TOOL_CALLS]probe[ARGS]{"key":"value"}',
        body="named",
        opener="[TOOL_CALLS]",
        arguments_marker="[ARGS]",
    ),
    CallSyntax(
        name="Mistral with ids",
        example='[TOOL_CALLS]probe[CALL_ID]probe1234[ARGS]{"key":"value"}',
        body="named",
        opener="[TOOL_CALLS]",
        arguments_marker="[ARGS]",
        id_marker="[CALL_ID]",
    ),
    CallSyntax(
        name="Granite 3",
        example='<|tool_call|>[{"name":"probe","arguments":{"key":"value"}}]',
        body="list",
        opener="<|tool_call|>",
        other_openers=("<tool_call>",),
    ),
    CallSyntax(
        name="Gemma 4",
        example='<|tool_call>call:probe{key:<|"|>value<|"|>}<tool_call|>',
        body="gemma",
        opener="<|tool_call>",
        closer="<tool_call|>",
        quote='<|"|>',
    ),
    CallSyntax(
        name="Harmony",
        example="to=functions.probe<|channel|>commentary",
        body="harmony",
        parallel=False,
    ),
)

_PROBE_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_PROBE_TOOLS = [
    {"type": "function", "function": {"name": "probe", "description": "A.", "parameters": _PROBE_PARAMETERS}}
]
_PROBE_CALL = {
    "id": "probe1234",
    "type": "function",
    "function": {"name": "probe", "arguments": {"key": "value"}},
}
_PROBE_MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [_PROBE_CALL]}]


@once_per_tokenizer
def syntax_of(tokenizer: Tokenizer) -> CallSyntax | None:
    """The syntax in which the chat template writes an earlier call, if it is a known one.

    Searching the template's source would not do: several families put other bodies in the same markers.
    """
    written = "".join(_render_probe(tokenizer).split())
    in_messages = harmony.marker_ids(tokenizer) is not None  # which decides the parser
    fitting = (syntax for syntax in SYNTAXES if (syntax.body == "harmony") == in_messages)
    return next((syntax for syntax in fitting if syntax.example in written), None)


def _render_probe(tokenizer: Tokenizer) -> str:
    try:
        ids = encode_chat(tokenizer, _PROBE_MESSAGES, _PROBE_TOOLS, refuse_ignored_tools=True)
    except RequestError:
        return ""
    return decode_with_markers(tokenizer, ids)
