"""Replies become reasoning, content and calls, the same whole as streamed."""

import random

import pytest

from cudarun.checkpoint import open_checkpoint
from cudarun.text import encode_chat, load_tokenizer
from cudarun.text.calls.syntaxes import syntax_of
from cudarun.text.calls.tools import read_tool_use
from cudarun.text.reply_formats import find_reply_format
from cudarun.text.reply_parts import Parts
from tests.text.calling import TEMPLATES, TOOLS, calls_of, parse, real_template, spelt, tokenizer_with, tool

ARGUMENTS = {"city": 'Tromsø "N" \\\n}] 😀', "zip": "9008", "days": 3, "metric": True, "hours": [1, 2.5]}
# The folder models/templates of llama.cpp's source holds these.
REAL_TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": "Hermes",
    "Qwen-Qwen3-0.6B": "Hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "Hermes",
    "ibm-granite-granite-4.0": "Hermes",
    "Qwen3-Coder": "Qwen XML",
    "Qwen3.5-4B": "Qwen XML",
    "meta-llama-Llama-3.1-8B-Instruct": "Llama 3",
    "meta-llama-Llama-3.2-3B-Instruct": "Llama 3",
    "meta-llama-Llama-3.3-70B-Instruct": "Llama 3",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral list",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Mistral",
    "unsloth-mistral-Devstral-Small-2507": "Mistral",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral with ids",
    "ibm-granite-granite-3.3-2B-Instruct": "Granite 3",
    "google-gemma-4-31B-it": "Gemma 4",
}
HERMES = tokenizer_with(TEMPLATES["Hermes"])
CALL = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'


def check_round_trip(tokenizer, name):
    """Has the template write calls, and reads them back, whole and cut at every token."""
    syntax = syntax_of(tokenizer)
    assert syntax.name == name
    markers = [marker for marker in syntax.markers if marker != syntax.quote]  # no string can hold that
    calls = [("weather", ARGUMENTS), ("time", {"city": " ".join(markers)})][: 1 + syntax.parallel]
    sent = [
        {"id": "abcdefghi", "type": "function", "function": {"name": n, "arguments": a}} for n, a in calls
    ]
    messages = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "tool_calls": sent}]
    text = spelt(tokenizer, encode_chat(tokenizer, messages, TOOLS, {"add_generation_prompt": False}))
    text = text.partition("QUESTION")[2]
    text = text[text.index("{" if syntax.bare else syntax.opener) :]
    for end in "<|eot_id|>", "<|im_end|>", "<|end_of_text|>", "</s>", "<|tool_response>":
        text = text.partition(end)[0]
    ids = tokenizer.encode(text.rstrip())
    for skip in True, False:
        parts = parse(tokenizer, ids, skip_special_tokens=skip)
        assert (parts.content, calls_of(parts)) == ("", calls)
        assert len({call.id for call in parts.calls}) == len(calls)
    for cut in range(len(ids)):
        parts, written = parse(tokenizer, ids[:cut], cut_off=True), spelt(tokenizer, ids[:cut])
        assert calls_of(parts) == calls[: len(parts.calls)]
        assert written.rstrip().endswith(parts.content.rstrip())
        if parts.calls:
            assert parts.content or written.count("weather") + written.count("time") == len(parts.calls)
        else:
            assert parts.content == written


@pytest.mark.parametrize(
    ("name", "markers_are_tokens"),
    [
        *((name, True) for name in TEMPLATES),
        ("Hermes", False),
        ("Qwen XML", False),
        ("Mistral", False),
        ("Gemma 4", False),
    ],
)
def test_calls_come_back_as_a_template_wrote_them(name, markers_are_tokens):
    check_round_trip(tokenizer_with(TEMPLATES[name], markers_are_tokens), name)


@pytest.mark.parametrize("file", REAL_TEMPLATES)
def test_calls_come_back_as_a_real_template_wrote_them(file):
    check_round_trip(tokenizer_with(real_template(file)), REAL_TEMPLATES[file])


@pytest.mark.hub
def test_calls_come_back_through_granites_template_and_tokenizer():
    checkpoint = open_checkpoint("ibm-granite/granite-3.1-1b-a400m-instruct", random_weights=True)
    check_round_trip(load_tokenizer(checkpoint), "Granite 3")


def test_a_known_marker_around_another_body_is_not_taken_for_its_syntax():
    assert syntax_of(tokenizer_with(TEMPLATES["Hermes"].replace('"name"', '"tool"'))) is None


@pytest.mark.parametrize(
    ("reply", "reasoning", "content", "calls"),
    [
        ("  plain \n", "", "  plain \n", 0),
        ("\n<think>\n a\n\nb \n</think>\n\n c ", "a\n\nb", "c ", 0),
        ("<think>unfinished", "unfinished", "", 0),
        ("a <think>b</think>", "", "a <think>b</think>", 0),
        (f"<think>{CALL}</think>", CALL, "", 0),
        (f"<think>a\n{CALL}\n{CALL}\n", "a", "", 2),
        (f"<think>a {CALL} or not", f"a {CALL} or not", "", 0),
        ("<think>a <tool_call>{", "a <tool_call>{", "", 0),
        (f"<think>a</think>\n\n{CALL}\n{CALL}\n", "a", "", 2),
        (f"Before.\n{CALL}\nAfter.", "", "Before.\nAfter.", 1),
        (CALL.removesuffix("</tool_call>"), "", "", 1),
        (CALL.replace("{}", '"{}"'), "", "", 1),
    ],
)
def test_a_reply_is_split(reply, reasoning, content, calls):
    parts = parse(HERMES, HERMES.encode(reply))
    assert (parts.reasoning, parts.content, calls_of(parts)) == (reasoning, content, [("time", {})] * calls)


@pytest.mark.parametrize(
    "arguments", ["{", "[]", '{"a": NaN}', '{"a": 1e999}', "{}} x", '{"a":' * 200 + "1" + "}" * 200]
)
def test_a_malformed_call_stays_text_and_the_next_is_read(arguments):
    bad = CALL.replace("{}", arguments)
    parts = parse(HERMES, HERMES.encode(bad + CALL))
    assert (parts.content, calls_of(parts)) == (bad, [("time", {})])


def test_a_call_to_a_tool_that_was_not_offered_stays_text():
    assert parse(HERMES, HERMES.encode(CALL), tools=TOOLS[:1]) == Parts(content=CALL)


def test_the_letters_of_a_marker_are_not_its_token():
    reply = f"<think>a</think>{CALL}"
    ids = [token for letter in reply for token in HERMES.encode(letter)]
    assert parse(HERMES, ids) == Parts(content=reply)


def test_a_call_that_ends_an_unclosed_thought_is_not_read_if_it_was_cut_off_or_had_to_be_enforced():
    ids = HERMES.encode(f"<think>{CALL}")
    assert parse(HERMES, ids, cut_off=True) == Parts(reasoning=CALL)
    assert parse(HERMES, ids, [*TOOLS, tool("exact", strict=True)]) == Parts(reasoning=CALL)


def test_a_prompt_may_leave_a_thought_open_or_closed():
    ids = HERMES.encode("<think>a</think>b")
    assert parse(HERMES, ids[1:], prompt="<think>\n") == Parts("a", "b")
    assert parse(HERMES, ids, prompt="<think></think>") == Parts(content="<think>a</think>b")


def test_a_stop_string_cuts_the_parts_as_it_cuts_the_text():
    ids = HERMES.encode(f"<think>a</think>one two{CALL} three")
    assert parse(HERMES, ids, stop=[" two"]) == Parts("a", "one")
    assert parse(HERMES, ids, stop=["_call>"]) == Parts("a", "one two<tool")
    assert calls_of(parse(HERMES, ids, stop=["</tool_call>", "two<tool_call>x"])) == [("time", {})]


def test_llamas_json_answer_is_not_a_call():
    tokenizer = tokenizer_with(TEMPLATES["Llama 3"])
    for reply in (
        '{"name": "time"}',
        '{"name": "Ann", "parameters": {}}',
        'Use {"name": "time", "parameters": {}}',
    ):
        assert parse(tokenizer, tokenizer.encode(reply)) == Parts(content=reply)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "\n a\n", "\n a\n"),
        ({"type": "string"}, "a</parameter>b", "a</parameter>b"),
        ({"type": "number"}, "12", 12),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "False", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/properties/a"}, '{"b": 1}', {"b": 1}),
    ],
)
def test_xml_values_take_their_type_from_the_schema(schema, text, value):
    tokenizer = tokenizer_with(TEMPLATES["Qwen XML"])
    reply = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    tools = [tool("f", {"properties": {"a": schema}, "$defs": {"code": {"enum": ["12"]}}})]
    (call,) = parse(tokenizer, tokenizer.encode(reply), tools).calls
    assert (call.arguments, type(call.arguments["a"])) == ({"a": value}, type(value))


def test_xml_values_take_their_type_from_a_schema_that_is_one_reference():
    tokenizer = tokenizer_with(TEMPLATES["Qwen XML"])
    reply = "<tool_call>\n<function=f>\n<parameter=a>\n12\n</parameter>\n</function>\n</tool_call>"
    schema = {"$ref": "#/$defs/Node", "$defs": {"Node": {"properties": {"a": {"type": "string"}}}}}
    assert calls_of(parse(tokenizer, tokenizer.encode(reply), [tool("f", schema)])) == [("f", {"a": "12"})]


def test_content_and_reasoning_are_not_held_back():
    parser = find_reply_format(HERMES, [1], True, read_tool_use(HERMES, TOOLS)).new_parser()
    pushed = [parser.push(HERMES.encode(text), text) for text in ["<think>", "a", "</think>", "b"]]
    assert pushed == [Parts(), Parts("a"), Parts(), Parts(content="b")]


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_markup_without_a_call_loses_no_text(name):
    tokenizer, draw = tokenizer_with(TEMPLATES[name]), random.Random(0)
    words = [*syntax_of(tokenizer).markers, *'{}[]"\\ \nxé<', "<function=x>", "<parameter=a>", "</parameter>"]
    for _ in range(100):
        ids = tokenizer.encode("".join(draw.choices(words, k=12)))
        assert parse(tokenizer, ids) == Parts(content=spelt(tokenizer, ids))


_OBJECT = '{"name": "time", "arguments": {"city": "a</tool_call>"}}'


@pytest.mark.parametrize(
    ("syntax", "opener", "rest"),
    [
        ("Hermes", "<think>so</think>Wait. <tool_call>", f"\n{_OBJECT}\n</tool_call>"),
        ("Llama 3", "{", _OBJECT[1:]),
        ("Granite 3", "<tool_call>", f"[{_OBJECT}]"),
    ],
)
def test_a_call_may_begin_in_the_prompt_and_go_on_from_any_token(syntax, opener, rest):
    tokenizer = tokenizer_with(TEMPLATES[syntax])
    ids = tokenizer.encode(rest)
    for cut in range(len(ids)):
        prompt, own = f"<|eot_id|>{opener}{tokenizer.decode(ids[:cut])}", ids[cut:]
        parts = parse(tokenizer, own, prompt=prompt)
        assert (parts.content, calls_of(parts)) == ("", [("time", {"city": "a</tool_call>"})])
        parts = parse(tokenizer, own[:-1], prompt=prompt, cut_off=True)
        assert (parts.content, parts.calls) == (tokenizer.decode(own[:-1]), [])


@pytest.mark.parametrize(
    "prompt", ["<tool_call><|eot_id|>", "<think><tool_call></think>", "<tool_call>{}</tool_call>"]
)
def test_a_marker_in_an_earlier_turn_or_thought_opens_no_call(prompt):
    parts = parse(HERMES, HERMES.encode(_OBJECT), prompt=prompt)
    assert (parts.content, parts.calls) == (_OBJECT, [])
