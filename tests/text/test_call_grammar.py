"""What the grammar of tool calls allows is what the parser reads, and is valid."""

import functools
import random

import numpy as np
import pytest
from jsonschema import validate

from cudarun import RequestError, Sampling
from cudarun.text.calls.grammar import compile_with_calls
from cudarun.text.calls.tools import read_tool_use
from cudarun.text.grammar import GrammarCompiler
from tests.text.calling import BOUNDED, STRICT, TEMPLATES, TOOLS, calls_of, parse, tokenizer_with, tool

CALL = '<tool_call>\n{"name": "time", "arguments": {"city": "Oslo"}}\n</tool_call>'
HERMES, XML = tokenizer_with(TEMPLATES["Hermes"]), tokenizer_with(TEMPLATES["Qwen XML"])


@functools.cache
def compiler_of(tokenizer):
    return GrammarCompiler(tokenizer, tokenizer.vocab_size, tokenizer.eos_token_ids)


def grammar_of(tokenizer, tools, choice="auto", parallel=True, **sampling):
    use = read_tool_use(tokenizer, tools, choice, parallel)
    return compile_with_calls(compiler_of(tokenizer), tokenizer, Sampling(**sampling), use)


def allows(grammar, tokenizer, text):
    matcher = grammar.start.deep_copy()
    return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()


def random_reply(grammar, draw):
    matcher, ids = grammar.start.deep_copy(), []
    while not (matcher.is_accepting() and draw.random() < 0.5):
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(mask[: grammar.vocabulary.size]).tolist()
        if not allowed:
            break
        ids.append(draw.choice(allowed))
        assert matcher.consume_token(ids[-1])
    return ids


@pytest.mark.parametrize(("choice", "parallel"), [("required", True), ("required", False), ("a", True)])
@pytest.mark.parametrize("name", TEMPLATES)
def test_every_forced_reply_is_read_as_valid_calls(name, choice, parallel):
    tokenizer, draw = tokenizer_with(TEMPLATES[name]), random.Random(0)
    grammar, counts, names = grammar_of(tokenizer, STRICT, choice, parallel), set(), set()
    for _ in range(20):
        parts = parse(tokenizer, random_reply(grammar, draw), STRICT)
        assert parts.content == ""
        counts.add(min(len(parts.calls), 2))
        for called, arguments in calls_of(parts):
            names.add(called)
            validate(arguments, BOUNDED if called == "a" else {"maxProperties": 0})
    assert counts == ({1, 2} if parallel and choice == "required" and name != "Llama 3" else {1})
    assert names == ({"a", "ab"} if choice == "required" else {"a"})


@pytest.mark.parametrize("markers_are_tokens", [True, False])
def test_text_stays_free_around_a_single_call(markers_are_tokens):
    tokenizer = tokenizer_with(TEMPLATES["Hermes"], markers_are_tokens)
    grammar = grammar_of(tokenizer, TOOLS, parallel=False)
    for text in "", "Hello <b> é\n", CALL, f"Hello\n{CALL}":
        assert allows(grammar, tokenizer, text), text
    for text in f"{CALL}\n{CALL}", CALL.replace('"Oslo"', "1"), CALL.replace("time", "date"), "a<tool_call>b":
        assert not allows(grammar, tokenizer, text), text


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("Llama 3", '{"name": "time", "parameters": {"city": "Oslo"}}'),
        ("Granite 3", '<|tool_call|>[{"name": "time", "arguments": {"city": "Oslo"}}]'),
        ("Granite 3", 'So <tool_call>[{"name": "time", "arguments": {"city": "Oslo"}}]'),
    ],
)
def test_no_way_of_opening_a_call_escapes_a_strict_schema(name, call):
    tokenizer = tokenizer_with(TEMPLATES[name])
    grammar = grammar_of(tokenizer, [tool("time", strict=True)])
    assert calls_of(parse(tokenizer, tokenizer.encode(call))) == [("time", {"city": "Oslo"})]
    assert allows(grammar, tokenizer, call)
    assert not allows(grammar, tokenizer, call.replace("city", "town"))


def test_a_schema_with_tools_allows_a_call_or_the_answer():
    grammar = grammar_of(HERMES, TOOLS, json_schema={"type": "integer"})
    assert [allows(grammar, HERMES, text) for text in (CALL, "12", "a")] == [True, True, False]
    grammar = grammar_of(HERMES, TOOLS, "required", json_schema={"type": "integer"})
    assert [allows(grammar, HERMES, text) for text in (CALL, "12")] == [True, False]


def test_an_xml_tool_that_takes_a_mapping_is_not_left_without_arguments():
    mapping = {"type": "object", "additionalProperties": {"type": "integer"}}
    call = "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    with pytest.warns(UserWarning, match="cannot be enforced"):
        grammar = grammar_of(XML, [tool("f", mapping)], "required")
    assert allows(grammar, XML, call)
    with pytest.raises(RequestError, match=r"'additionalProperties'.*cannot be enforced"):
        grammar_of(XML, [tool("f", mapping, strict=True)])


@pytest.mark.parametrize(
    ("schema", "allowed"),
    [
        ({"type": "boolean"}, {"true": True, "True": True, "False": False}),
        ({"type": ["integer", "null"], "minimum": 1}, {"null": None, "None": None}),
        ({"anyOf": [{"const": True}, {"type": "null"}]}, {"true": True, "null": None, "None": None}),
        ({"type": "boolean", "enum": [True]}, {"true": True}),
        ({"enum": ["a", None]}, {"null": None, "None": None}),
        ({"type": ["string", "null"], "maxLength": 1}, {"null": None, "None": None}),
    ],
)
def test_xml_constants_may_be_spelt_as_the_template_prints_them(schema, allowed):
    tools = [tool("f", {"properties": {"a": schema}}, strict=True)]
    grammar = grammar_of(XML, tools, "required")
    for text in ("true", "True", "False", "null", "None"):
        call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
        assert allows(grammar, XML, call) == (text in allowed)
        if text in allowed:
            assert calls_of(parse(XML, XML.encode(call), tools)) == [("f", {"a": allowed[text]})]


def test_ordinary_tools_need_no_grammar():
    assert grammar_of(HERMES, TOOLS) is None


@pytest.mark.parametrize(
    ("tokenizer", "city", "message"),
    [
        (HERMES, {"not": {"type": "null"}}, "strict tool 'time'.*'not'"),
        (HERMES, {"$ref": "other.json"}, "strict tool 'time'.*nothing is fetched"),
        (HERMES, {"type": "string", "format": "town"}, r"strict tools \['time'\].*town"),
        (XML, {"type": "string", "pattern": "a+"}, "strict tool 'time'.*'pattern'"),
        (XML, {"type": ["string", "integer"]}, "strict tool 'time'.*another type"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(tokenizer, city, message):
    parameters = {"properties": {"city": city}}
    with pytest.raises(RequestError, match=message) as refusal:
        grammar_of(tokenizer, [tool("time", parameters, strict=True)])
    assert str(refusal.value).count("leave out 'strict'") == 1
    xml_call = "<tool_call>\n<function=time>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
    with pytest.warns(UserWarning, match="cannot be enforced"):
        grammar = grammar_of(tokenizer, [tool("time", parameters)], "required")
    assert allows(grammar, tokenizer, xml_call if tokenizer is XML else CALL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"choice": "date"}, "tool_choice is 'date'.*'weather', 'time'"),
        ({"choice": {"type": "custom"}}, "tool_choice must be"),
        ({"choice": "required", "tools": None}, "needs tools"),
        ({"parallel": "no"}, "parallel_tool_calls must be"),
        ({"tools": [tool("a"), tool("a", None)]}, "two different tools are named 'a'"),
        ({"tools": [tool("a", strict="yes")]}, "'strict' of the tool 'a'"),
        ({"tools": [tool("a", {"type": "array"}, strict=True)]}, "not the schema of an object"),
        ({"regex": "a"}, "regex would rule out every tool call"),
        ({"json_schema": {"type": "text"}}, "^json_schema"),
        (
            {"tokenizer": tokenizer_with("{{ tools }}"), "choice": "required"},
            "tool_choice cannot be enforced",
        ),
        ({"tokenizer": tokenizer_with("{{ tools }}"), "parallel": False}, "parallel_tool_calls cannot be"),
    ],
)
def test_bad_demands_are_refused_by_name(arguments, message):
    with pytest.raises(RequestError, match=message):
        grammar_of(**{"tokenizer": HERMES, "tools": TOOLS} | arguments)
