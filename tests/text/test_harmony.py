"""gpt-oss's messages become reasoning, content and calls, and grammars keep to their headers."""

import json
import random
import re

import numpy as np
import pytest
from jsonschema import validate

from cudarun import RequestError
from cudarun.engine.masks import build_masks
from cudarun.prompts import PromptReader
from cudarun.text import Tokenizer, encode_chat, harmony
from cudarun.text.calls.syntaxes import syntax_of
from cudarun.text.calls.tools import read_tool_use
from cudarun.text.effort import with_effort
from cudarun.text.reply_formats import find_reply_format
from cudarun.text.reply_parts import Parts
from tests.text.calling import (
    BOUNDED,
    STRICT,
    TOOLS,
    calling,
    calls_of,
    parse,
    real_template,
    said,
    spelt,
    tool,
)
from tests.text.vocabularies import byte_level, save_tokenizer

TEMPLATE = (
    "{{ reasoning_effort }}{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    "{% for p in t.function.parameters.properties.values() if 'default' in p %}"
    "{{ 'default: ' + p.default }},{% endfor %}{% endfor %}"
    "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
PROMPT = "<|start|>user<|message|>Hi<|end|><|start|>assistant"
NEXT = "<|end|><|start|>assistant"
THOUGHT, ANSWER = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
ARGUMENTS = '{"city": "Tromsø <|end|>"}'
CALL = '<|channel|>commentary to=functions.time <|constrain|>json<|message|>{"city": "Oslo"}'


def harmony_backend():
    backend = byte_level()
    backend.add_special_tokens(list(harmony.MARKERS))
    return backend


TOKENIZER = Tokenizer(harmony_backend(), templates={"default": TEMPLATE})
STOPS = frozenset(TOKENIZER.encode("<|return|><|call|>"))
READER = PromptReader(TOKENIZER, TOKENIZER.vocab_size, 4096, STOPS)


def read(reply, prompt=PROMPT, **keywords):
    return parse(TOKENIZER, TOKENIZER.encode(reply), prompt=prompt, **keywords)


@pytest.mark.parametrize("skip_special_tokens", [True, False])
@pytest.mark.parametrize(
    ("reply", "reasoning", "content", "calls"),
    [
        (f"{ANSWER} a\n<|return|>", "", " a\n", 0),
        (f"{THOUGHT}so{NEXT}{ANSWER}é<|return|>", "so", "é", 0),
        (f"{THOUGHT}a{NEXT}{THOUGHT}b{ANSWER}c", "a\n\nb", "c", 0),
        (f"{THOUGHT}unfinished", "unfinished", "", 0),
        (f"{THOUGHT}so{NEXT}<|channel|>final<|return|>", "so", "", 0),
        ("<|channel|>final: it is 4<|return|>", "", "<|channel|>final: it is 4", 0),
        (f"{THOUGHT}so{NEXT}{CALL}<|call|>", "so", "", 1),
        (f"<|channel|>commentary<|message|>Wait.{NEXT}{CALL}", "", "Wait.", 1),
        (' to=functions.time<|channel|>commentary json<|message|>{"city":"Oslo"}<|call|>', "", "", 1),
        (CALL.replace("commentary", "analysis"), "", "", 1),
        (f"{ANSWER}to=functions.time", "", "to=functions.time", 0),
        (" today, no header", "", " today, no header", 0),
        (" to", "", " to", 0),
    ],
)
def test_messages_are_split_by_their_headers(reply, reasoning, content, calls, skip_special_tokens):
    parts = read(reply, skip_special_tokens=skip_special_tokens)
    assert (parts.reasoning, parts.content) == (reasoning, content)
    assert calls_of(parts) == [("time", {"city": "Oslo"})] * calls


@pytest.mark.parametrize(
    ("reply", "keywords"),
    [
        (CALL, {"cut_off": True}),
        (CALL, {"tools": None}),
        (CALL.partition(" <|constrain|>")[0], {}),
        (CALL[:-1], {}),
        (CALL + " and more", {}),
        (CALL.replace("time", "date"), {}),
        (CALL.replace("functions.", ""), {}),
        ("<|channel|>analysis to=python code<|message|>print(1)", {}),
    ],
)
def test_a_call_that_cannot_be_read_stays_in_the_content(reply, keywords):
    assert read(reply, **keywords) == Parts(content=reply)


def test_only_the_tokens_are_markers_and_a_stop_string_ends_the_parts():
    letters = [token for letter in ARGUMENTS for token in TOKENIZER.encode(letter)]
    ids = TOKENIZER.encode(CALL.partition("{")[0]) + letters
    assert calls_of(parse(TOKENIZER, ids, prompt=PROMPT)) == [("time", {"city": "Tromsø <|end|>"})]
    assert read(f"{THOUGHT}so{NEXT}{ANSWER}a STOP b", stop=["STOP"]) == Parts("so", "a ")


def test_a_header_that_is_cut_off_is_not_content():
    assert read(f"{THOUGHT}so{NEXT}<|channel|>fin", cut_off=True) == Parts("so")


@pytest.mark.parametrize("skip_special_tokens", [True, False])
@pytest.mark.parametrize(
    ("stop", "parts"),
    [
        (["final"], Parts("so", "the ")),
        (["analysis", "assistant", "end", "message", "soa", "lthe"], Parts("so", "the final word")),
        (["o"], Parts("s")),
        (["<|channel|>final"], Parts("so")),
        ([NEXT], Parts("so")),
    ],
)
def test_a_stop_string_matches_in_a_header_only_if_it_spells_a_marker(stop, parts, skip_special_tokens):
    reply = f"{THOUGHT}so{NEXT}{ANSWER}the final word"
    assert read(reply, stop=stop, skip_special_tokens=skip_special_tokens) == parts


def test_the_prompt_may_leave_a_message_open():
    assert read(f"so{NEXT}{ANSWER}a", PROMPT + THOUGHT + "Well, ") == Parts("so", "a")
    assert read("to=a", f"{PROMPT}{THOUGHT}so{NEXT}{ANSWER}") == Parts(content="to=a")


def test_text_is_not_held_back_and_thoughts_are_counted_with_their_markers():
    form = find_reply_format(TOKENIZER, TOKENIZER.encode(PROMPT), False, None)
    parser, texts = form.new_parser(), [THOUGHT, "a", NEXT + ANSWER, "b"]
    pushed = [parser.push(TOKENIZER.encode(text), text) for text in texts]
    assert pushed == [Parts(), Parts("a"), Parts(), Parts(content="b")]
    assert form.reasoning_tokens(TOKENIZER.encode("".join(texts))) == len(
        TOKENIZER.encode(f"{THOUGHT}a<|end|>")
    )
    assert form.reasoning_tokens(TOKENIZER.encode(f"{ANSWER}b")) == 0


@pytest.fixture(scope="module", params=["small", "real"])
def tokenizer(request):
    source = real_template("openai-gpt-oss-120b") if request.param == "real" else TEMPLATE
    return Tokenizer(harmony_backend(), templates={"default": source})


def test_leading_instructions_are_merged_and_later_ones_refused(tokenizer):
    messages = [said("system", "One."), said("developer", "Two."), said("user", "Hi")]
    assert "One.\n\nTwo." in spelt(tokenizer, encode_chat(tokenizer, messages))
    with pytest.raises(RequestError, match="would drop message 3, whose role is 'system'"):
        encode_chat(tokenizer, [*messages, said("developer", "Three.")])


def test_a_tool_needs_no_description_and_a_default_may_be_a_number(tokenizer):
    properties = {"a": {"enum": [1, 2], "default": 2}, "b": {"oneOf": [{"type": "null"}], "default": None}}
    tools = [tool("f", {"properties": properties})]
    del tools[0]["function"]["description"]
    text = spelt(tokenizer, encode_chat(tokenizer, [said("user", "Hi")], tools))
    assert re.findall(r"default: (\w+)", text) == ["2", "null"]


def test_parallel_calls_are_each_followed_by_their_result(tokenizer):
    results = [said("tool", "Second", tool_call_id="G"), said("tool", "First", tool_call_id="F")]
    messages = [said("user", "Hi"), calling("f", "g", reasoning_content="Hm"), *results]
    text = spelt(tokenizer, encode_chat(tokenizer, messages))
    assert re.findall(r"Hm|to=functions\.\w|First|Second", text) == [
        "Hm",
        "to=functions.f",
        "First",
        "to=functions.g",
        "Second",
    ]


def test_a_derived_template_gets_what_it_can_take_unchanged():
    source = "{# <|channel|>analysis #}{{ tools | tojson }}{{ messages | tojson }}"
    tokenizer = Tokenizer(harmony_backend(), templates={"default": source})
    tools, messages = (
        [tool("f", {"properties": {"a": {"enum": [1], "default": 1}}})],
        [calling("f", "g", content="")],
    )
    assert tokenizer.decode(encode_chat(tokenizer, messages, tools)) == json.dumps(tools) + json.dumps(
        messages
    )


def test_a_call_and_its_thought_come_back_as_the_template_wrote_them(tokenizer):
    assert syntax_of(tokenizer).name == "Harmony"
    question = {"role": "user", "content": "Hi"}
    call = {"type": "function", "function": {"name": "time", "arguments": ARGUMENTS}}
    reply = {"role": "assistant", "content": "Wait.", "reasoning_content": "So.", "tool_calls": [call]}
    prompt = encode_chat(tokenizer, [question], TOOLS)
    ids = encode_chat(tokenizer, [question, reply], TOOLS, {"add_generation_prompt": False})
    parts = parse(tokenizer, ids[len(prompt) :], prompt=spelt(tokenizer, prompt))
    assert (parts.reasoning, parts.content) == ("So.\n\nWait.", "")
    assert calls_of(parts) == [("time", {"city": "Tromsø <|end|>"})]


def test_an_answer_and_a_call_end_a_reply_and_a_message_does_not(tmp_path):
    assert save_tokenizer(tmp_path, harmony_backend(), eos_token="<|return|>").eos_token_ids == STOPS


def test_only_the_efforts_that_the_model_knows_reach_it():
    assert with_effort(TOKENIZER, "low", None) == {"reasoning_effort": "low"}
    with pytest.raises(RequestError, match=r"'none' cannot be honoured.*low, medium, high"):
        with_effort(TOKENIZER, "none", None)


def constrained_reply(draw, prompt=PROMPT, use=None, **keywords):
    """Random tokens within the masks, with a liking for markers so that free text ends."""
    (request,) = READER.requests([prompt], 1, None, keywords, tool_use=use)
    sequence, markers = request.unfinished[0], set(harmony.marker_ids(TOKENIZER).values())
    ending = {*TOKENIZER.encode("<|end|>"), *STOPS}
    while not STOPS.intersection(sequence.token_ids[-1:]):
        (mask,) = build_masks([sequence.constraint], TOKENIZER.vocab_size)
        bits = np.unpackbits(mask.view(np.uint8), count=TOKENIZER.vocab_size, bitorder="little")
        allowed = set(np.flatnonzero(bits).tolist())
        liked = allowed & (ending if draw.random() < 0.5 else markers) if draw.random() < 0.4 else allowed
        sequence.token_ids.append(draw.choice(sorted(liked or allowed)))
    return sequence.token_ids


def test_a_grammar_holds_for_the_final_message_and_leaves_the_thought_free():
    draw = random.Random(0)
    replies = [parse(TOKENIZER, constrained_reply(draw, regex="12?"), prompt=PROMPT) for _ in range(20)]
    assert {parts.content for parts in replies} == {"1", "12"}
    assert {bool(parts.reasoning) for parts in replies} == {True, False}
    for prompt in "Raw text", PROMPT + ANSWER:
        assert TOKENIZER.decode(constrained_reply(draw, prompt, regex="12")) == "12"
    assert spelt(TOKENIZER, constrained_reply(draw, PROMPT + THOUGHT, regex="12")[:-1]).endswith(
        f"{NEXT}{ANSWER}12"
    )


def test_drafts_get_the_masks_of_the_headers():
    (request,) = READER.requests([PROMPT], 1, None, {"regex": "12"})
    drafts = TOKENIZER.encode(f"{THOUGHT}a{NEXT}{ANSWER}13")
    stand_ins = request.unfinished[0].constraint.ahead(drafts)
    assert [stand_in is None for stand_in in stand_ins] == [False] * (len(drafts) - 1) + [True]
    assert request.unfinished[0].constraint.ahead(TOKENIZER.encode("12")) == [None, None]


@pytest.mark.parametrize(
    ("choice", "keywords", "outcomes"),
    [
        ("required", {}, {"a", "ab"}),
        ("a", {}, {"a"}),
        ("auto", {"json_schema": {"const": 7}}, {"a", "ab", "7"}),
    ],
)
def test_every_enforced_reply_is_one_valid_call_or_the_answer(choice, keywords, outcomes):
    draw, use, seen, thinks = random.Random(0), read_tool_use(TOKENIZER, STRICT, choice), set(), set()
    for _ in range(30):
        parts = parse(TOKENIZER, constrained_reply(draw, use=use, **keywords), STRICT, PROMPT)
        assert len(parts.calls) + bool(parts.content) == 1
        seen.add(parts.content or parts.calls[0].name)
        thinks.add(bool(parts.reasoning))
        for name, arguments in calls_of(parts):
            validate(arguments, BOUNDED if name == "a" else {"maxProperties": 0})
    assert (seen, thinks) == (outcomes, {True, False})


def test_strict_tools_leave_an_answer_and_a_preamble_free_but_need_a_fresh_message():
    use = read_tool_use(TOKENIZER, STRICT)
    (request,) = READER.requests([PROMPT], 1, None, {}, tool_use=use)
    call = "<|channel|>commentary to=functions.ab<|message|>{}"
    replies = {f"{ANSWER}é": True, f"<|channel|>commentary<|message|>a{NEXT}{call}": True, CALL: False}
    for reply, is_allowed in replies.items():
        assert (request.unfinished[0].constraint.ahead(TOKENIZER.encode(reply))[-1] is not None) == is_allowed
    with pytest.raises(RequestError, match="leaves a message open"):
        READER.requests([PROMPT + ANSWER], 1, None, {}, tool_use=use)
