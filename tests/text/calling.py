"""Small chat templates, one for each syntax of calls but Harmony, and tokenizers with their markers."""

import functools
import os
from pathlib import Path

import pytest

from cudarun.text import TextStream, Tokenizer
from cudarun.text.calls.tools import read_tool_use
from cudarun.text.reply_formats import find_reply_format
from cudarun.text.reply_parts import Parts
from tests.text.vocabularies import GEMMA_MARKERS, byte_level

_OBJECT = '{{ {"name": c.function.name, "arguments": c.function.arguments} | tojson }}'
_EACH = "{% for c in m.tool_calls %}"
_CALLS = {
    "Hermes": _EACH + "<tool_call>\n" + _OBJECT + "{{ '\\n</tool_call>\\n' }}{% endfor %}",
    "Qwen XML": _EACH + "<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for key, value in c.function.arguments.items() %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is mapping or (value is sequence and value is not string) else value }}"
    "\n</parameter>\n{% endfor %}</function>\n</tool_call>\n{% endfor %}",
    "Llama 3": _EACH + _OBJECT.replace('"arguments"', '"parameters"') + "{% endfor %}",
    "Mistral list": "[TOOL_CALLS][" + _EACH + _OBJECT + "{{ ', ' if not loop.last }}{% endfor %}]",
    "Mistral": _EACH
    + "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
    "Mistral with ids": _EACH + "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]"
    "{{ c.function.arguments | tojson }}{% endfor %}",
    "Granite 3": "{# <|tool_call|> #}",
    "Gemma 4": """{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}"""
    "{% for key in v %}{{ key }}:{{ show(v[key]) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    + _EACH
    + "<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}<tool_call|>{% endfor %}",
}
TEMPLATES = {
    name: "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% if m.tool_calls %}" + calls + "{% endif %}<|eot_id|>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}{{ tail }}"
    for name, calls in _CALLS.items()
}
SPECIAL = [
    "<|eot_id|>",
    "<|end_of_text|>",
    "<|python_tag|>",
    "<|tool_call|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
]

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "A city."},
        "zip": {"type": "string", "description": "Its code."},
        "days": {"type": "integer", "description": "How long."},
        "metric": {"type": "boolean", "description": "The units."},
        "hours": {"type": "array", "items": {"type": "number"}, "description": "When."},
    },
    "required": ["city"],
    "additionalProperties": False,
}


def tool(name, parameters=PARAMETERS, **fields):
    return {
        "type": "function",
        "function": {"name": name, "description": "A.", "parameters": parameters, **fields},
    }


TOOLS = [tool("weather"), tool("time")]
BOUNDED = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "minLength": 1, "maxLength": 5},
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
    },
    "required": ["text", "days"],
    "additionalProperties": False,
    "$defs": {"unit": {"type": "string", "enum": ["C", "12"]}},
}
STRICT = [tool("a", BOUNDED, strict=True), tool("ab", None, strict=True)]


@functools.cache
def tokenizer_with(template, markers_are_tokens=True):
    backend = byte_level()
    backend.add_special_tokens(SPECIAL if markers_are_tokens else SPECIAL[:2])
    if markers_are_tokens and "<tool_call>" in template:
        backend.add_tokens(["<tool_call>", "</tool_call>"])
    if markers_are_tokens and "<|tool_call>" in template:
        backend.add_special_tokens(GEMMA_MARKERS)
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    return Tokenizer(backend, eos_token_ids=[0], named_tokens=named, templates={"default": template})


def parse(tokenizer, ids, tools=TOOLS, prompt="a", cut_off=False, stop=(), skip_special_tokens=True):
    """The parts of a reply, which must be the same whole as streamed."""
    prompt_ids, use = tokenizer.encode(prompt), read_tool_use(tokenizer, tools)
    form = find_reply_format(tokenizer, prompt_ids, skip_special_tokens, use)
    decoder = TextStream(tokenizer, prompt_ids, stop, skip_special_tokens)
    parser, texts, pieces = form.new_parser(), [], []
    for token in ids:
        texts.append(decoder.push(token))
        pieces.append(parser.push([token], texts[-1]))
        if decoder.stopped:
            break
    used = ids[: len(texts)]
    texts.append(decoder.flush())
    pieces.append(parser.push([], texts[-1], last=True, cut_off=cut_off))
    whole = Parts.joined(list(form.parse(used, "".join(texts), cut_off)))
    assert Parts.joined(pieces) == whole
    return whole


def spelt(tokenizer, ids):
    decoder = TextStream(tokenizer, [1], (), skip_special_tokens=False)
    return "".join(map(decoder.push, ids)) + decoder.flush()


def real_template(name):
    if "CHAT_TEMPLATES" not in os.environ:
        pytest.skip("CHAT_TEMPLATES names no folder of templates")
    return Path(os.environ["CHAT_TEMPLATES"], f"{name}.jinja").read_text("utf-8")


def calling(*names, ids=True, **fields):
    """A message that calls these tools. Their ids are their names in capitals."""
    calls = [
        {"function": {"name": name, "arguments": {}}} | ({"id": name.upper()} if ids else {})
        for name in names
    ]
    return {"role": "assistant", "tool_calls": calls, **fields}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls_of(parts):
    return [(call.name, call.arguments) for call in parts.calls]
