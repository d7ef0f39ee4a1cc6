"""Gemma 4's tokenizer, thoughts and values. The tests that all syntaxes share take its calls too."""

import random

import pytest
from jsonschema import validate

from cudarun import RequestError
from cudarun.checkpoint import open_checkpoint
from cudarun.text import Tokenizer, encode_chat, load_tokenizer
from cudarun.text.from_gguf import tokenizer_from_gguf
from cudarun.text.reply_formats import find_reply_format
from cudarun.text.reply_parts import Parts
from tests.checkpoint.published import CONVERTED
from tests.text.calling import (
    TEMPLATES,
    calling,
    calls_of,
    parse,
    real_template,
    said,
    spelt,
    tokenizer_with,
    tool,
)
from tests.text.test_call_grammar import allows, grammar_of, random_reply
from tests.text.vocabularies import gemma_style, save_tokenizer

GEMMA = tokenizer_with(TEMPLATES["Gemma 4"])
ANY = [tool("f", {})]
CLOSED = "<|turn>model\n<|channel>thought\n<channel|>"
# Like the real template, it skips a parameter named "type", writes content after the results, and finds a
# result's name by its id.
TURNS = (
    "{% for t in tools or [] %}{% for key in t.function.parameters.properties if key != 'type' %}"
    "{{ key }}:{{ '{' }}{% endfor %}{% endfor %}"
    "{% for m in messages if m.role != 'tool' %}{% set role = m.role | replace('assistant', 'model') %}"
    "{% if loop.first or loop.previtem.role != m.role %}<|turn>{{ role + '\n' }}{% endif %}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{}<tool_call|>{% endfor %}"
    "{% for c in m.tool_calls %}{% for r in messages if r.role == 'tool' and r.tool_call_id == c.id %}"
    "<|tool_response>response:{{ c.function.name + '{value:' }}<|\"|>{{ r.content }}<|\"|>}<tool_response|>"
    "{% endfor %}{% endfor %}{% if m.content %}{{ m.content }}<turn|>{{ '\n' }}{% endif %}{% endfor %}"
)


def call(arguments):
    return "<|tool_call>call:f" + arguments.replace("'", '<|"|>') + "<tool_call|>"


def test_converted_tokenizer_is_the_folders_and_always_adds_bos(tmp_path):
    checkpoint = open_checkpoint(CONVERTED / "gemma4.gguf")
    converted, own = load_tokenizer(checkpoint), save_tokenizer(tmp_path, gemma_style(320), eos_token="<eos>")
    text = ' Hello  world\n\n\né<turn|><|channel>a<|"|>'
    assert converted.encode(text) == own.encode(f"<bos>{text}")
    assert converted.decode(converted.encode(text)) == " Hello  world\n\n\néa"
    assert converted.eos_token_ids == own.eos_token_ids == set(own.encode("<eos><turn|><|tool_response>"))
    changes = {"tokenizer.ggml.add_bos_token": False, "tokenizer.chat_template": "{{ messages[0].content }}"}
    early = tokenizer_from_gguf(checkpoint.gguf_metadata | changes, "early.gguf")
    assert early.encode(text) == converted.encode(text)
    assert early.decode(encode_chat(early, [{"role": "user", "content": text}])) == text


@pytest.mark.parametrize(
    ("prompt", "reply", "parts"),
    [
        ("<|turn>model\n", "<|channel>thought\nSo.\n<channel|>Yes", Parts("So.", "Yes")),
        ("<|turn>model\n", "<|channel>thought\n<channel|>Yes", Parts("", "Yes")),
        ("<|turn>model\n", "<|channel>though<channel|>", Parts("though")),
        ("<|turn>model\n", "<|channel>thou", Parts()),
        ("<|turn>model\n<|channel>thought\n", "thought\nso<channel|>a", Parts("thought\nso", "a")),
        ("<|turn>model\n<|channel>thought\n<channel|>", "thought\n", Parts("", "thought\n")),
        ("<|channel>thought\n<channel|><tool_response|>", "<|channel>thought\na<channel|>b", Parts("a", "b")),
        (CLOSED, "<|channel>thought\n<channel|>Hello", Parts("", "Hello")),
        (CLOSED, "a<channel|>b", Parts("", "ab")),
        ("<|turn>model\n", "Hm. <|channel>thought\nsecret<channel|> Hello", Parts("secret", "Hm. Hello")),
        (CLOSED, "<|channel>thought\na\n<channel|>b<|channel>thought\nc", Parts("a\n\nc", "b")),
    ],
)
def test_a_thought_loses_its_label(tmp_path, prompt, reply, parts):
    tokenizer = save_tokenizer(tmp_path, gemma_style(), bos_token="<bos>", eos_token="<eos>")
    assert parse(tokenizer, tokenizer.encode(reply), None, prompt) == parts


def test_a_thought_after_text_is_counted():
    tokenizer, thought = Tokenizer(gemma_style()), "<|channel>thought\na<channel|>"
    form = find_reply_format(tokenizer, tokenizer.encode(CLOSED), True, None)
    assert form.reasoning_tokens(tokenizer.encode(f"Hm.{thought}b")) == len(tokenizer.encode(thought))


@pytest.fixture(scope="module", params=["small", "real"])
def tokenizer(request):
    return tokenizer_with(real_template("google-gemma-4-31B-it") if request.param == "real" else TURNS)


def after_question(tokenizer, *messages):
    ids = encode_chat(tokenizer, [said("user", "Hi"), *messages])
    return spelt(tokenizer, ids).partition("<|turn>model\n")[2]


def response(name, value):
    return f'<|tool_response>response:{name}{{value:<|"|>{value}<|"|>}}<tool_response|>'


def test_content_beside_a_call_does_not_end_the_models_turn(tokenizer):
    step, written = (
        [calling("f", content="Wait."), said("tool", "1", tool_call_id="F")],
        call("{}") + response("f", 1),
    )
    assert after_question(tokenizer, *step) == f"Wait.{written}"
    assert after_question(tokenizer, *step, said("assistant", "One.")).startswith(
        f"Wait.{written}One.<turn|>"
    )
    assert after_question(tokenizer, *step, said("user", "No")).startswith(
        f"{written}Wait.<turn|>\n<|turn>user"
    )


def test_replies_in_a_row_share_the_models_turn(tokenizer):
    wait = said("assistant", "Wait.")
    assert after_question(tokenizer, wait, wait).startswith("Wait.\n\nWait.<turn|>")
    text = after_question(tokenizer, wait, calling("f"), said("tool", "1"))
    assert text == "Wait." + call("{}") + response("f", 1)


def test_a_parameter_may_be_named_as_a_keyword_and_tools_and_calls_may_be_bare(tokenizer):
    tools = [{"name": "f", "parameters": {"properties": {"type": {"type": "string"}}}}]
    messages = [said("user", "Hi"), said("assistant", "", tool_calls=[{"name": "f", "arguments": {}}])]
    text = spelt(tokenizer, encode_chat(tokenizer, messages, tools))
    assert "type:{" in text
    assert call("{}") in text


@pytest.mark.parametrize(
    ("ids", "results"),
    [
        (True, [said("tool", "1"), said("tool", "2")]),
        (False, [said("tool", "1"), said("tool", "2")]),
        (False, [said("tool", "2", name="g"), said("tool", "1")]),
        (True, [said("tool", "2"), said("tool", "1", tool_call_id="F")]),
    ],
)
def test_a_result_without_an_id_is_named_after_its_call(tokenizer, ids, results):
    text = after_question(tokenizer, calling("f", "g", ids=ids), *results)
    assert text.endswith(response("f", 1) + response("g", 2))


def test_a_result_that_answers_no_call_is_refused(tokenizer):
    with pytest.raises(RequestError, match="message 1 is a tool's result, but follows no call"):
        after_question(tokenizer, said("tool", "1"))
    with pytest.raises(RequestError, match="message 2 has the tool_call_id 'G'"):
        after_question(tokenizer, calling("f"), said("tool", "1", tool_call_id="G"))


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        ("{}", {}),
        ("{a:None,b:null,c:-1.5e3,d:false}", {"a": None, "b": None, "c": -1500.0, "d": False}),
        ("{ a b : [ {'c:':''} , [] ] }", {"a b": [{"c:": ""}, []]}),
        ("{a:'\\n\"},<tool_call|>'}", {"a": '\\n"},<tool_call|>'}),
        *(
            (text, None)
            for text in ["{a:1,}", "{a}", "{a:b}", "{a:1 2}", "{a:'b}", '{a:"b"}', "{a:NaN}", "[]"]
        ),
        ("{a:" + "[" * 2000 + "]" * 2000 + "}", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_values_are_read_or_stay_text(arguments, value):
    parts = parse(GEMMA, GEMMA.encode(call(arguments)), ANY)
    assert (parts.content, calls_of(parts)) == (
        (call(arguments), []) if value is None else ("", [("f", value)])
    )


def test_the_quotes_characters_are_text_unless_they_are_its_token():
    before, after = call("{a:'X'}").split("X")
    letters = [token for letter in '<|"|>' for token in GEMMA.encode(letter)]
    ids = GEMMA.encode(before) + letters + GEMMA.encode(after)
    assert calls_of(parse(GEMMA, ids, ANY)) == [("f", {"a": '<|"|>'})]


@pytest.mark.parametrize("schema", [{"type": ["string", "null"]}, {"enum": [1, None]}])
def test_a_grammar_allows_null_as_the_template_prints_it(schema):
    grammar = grammar_of(GEMMA, [tool("f", {"properties": {"a": schema}}, strict=True)], "required")
    assert allows(grammar, GEMMA, call("{a:null}"))
    assert allows(grammar, GEMMA, call("{a:None}"))


def test_a_nested_and_recursive_schema_is_enforced():
    node = {"B": {"const": 1}, "a": {"type": "boolean"}, "next": {"$ref": "#/$defs/node"}}
    node |= {"list": {"type": "array", "items": {"enum": ["x", 2, None]}, "minItems": 2, "maxItems": 3}}
    schema = {"$ref": "#/$defs/node", "$defs": {"node": {"type": "object", "properties": node}}}
    tools, draw, keys = [tool("f", schema, strict=True)], random.Random(0), set()
    grammar = grammar_of(GEMMA, tools, "f")
    for _ in range(40):
        (made,) = parse(GEMMA, random_reply(grammar, draw), tools).calls
        validate(made.arguments, schema)
        keys.add(len(made.arguments))
    assert keys >= {0, 1, 2}
    assert allows(grammar, GEMMA, call("{a:true,B:1,next:{list:['x',null]}}"))
    assert not allows(grammar, GEMMA, call("{B:1,a:true}"))


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"a": {"type": "string", "pattern": "a+"}}, "'pattern'"),
        ({"a:b": {}}, "the parameter name 'a:b'"),
        ({"a": {"const": [1]}}, "the constant"),
        ({"a": {"type": "array", "minItems": 2, "maxItems": 1}}, "minItems=2"),
        ({"a": {"type": "text"}}, "the type 'text'"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(properties, message):
    with pytest.raises(RequestError, match=f"strict tool 'f'.*{message}"):
        grammar_of(GEMMA, [tool("f", {"properties": properties}, strict=True)])
    with pytest.warns(UserWarning, match="cannot be enforced"):
        loose = grammar_of(GEMMA, [tool("f", {"properties": properties})], "required")
    assert allows(loose, GEMMA, call("{x:['a',{y:1.5}],z:null}"))
