"""Schemas, regexes, choices and grammars, as a user gives them. Models run on the CPU."""

import json
import random
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

import cudarun
from cudarun import RequestError, Sampling, cli
from cudarun.llm import session_of
from cudarun.text import grammar_trial
from tests.engine.fake_runner import FakeRunner, fake_llm
from tests.text.vocabularies import CHATML, byte_level, save_tokenizer, sentencepiece

RANDOM = {"temperature": 1.0, "seed": 0}
ANSWER = "Hi</think>"  # a prompt that leaves no room for a thought


def save_model(folder, model, backend):
    """The smallest model, with a few more logits than this tokenizer has tokens."""
    with open(f"{model}/config.json", encoding="utf-8") as file:
        config = json.load(file) | {"vocab_size": backend.get_vocab_size() + 5}
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder, backend, chat_template=CHATML)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    return save_model(tmp_path_factory.mktemp("thinker"), model, byte_level())


@pytest.fixture(scope="module")
def llm(folder):
    with cudarun.load(folder, device="cpu", random_weights=True) as llm:
        yield llm


def random_schema(rng, depth=2):
    low = rng.randint(-20, 20)
    leaves = [
        {"type": "boolean"},
        {"type": ["null", "boolean"]},
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + rng.randint(1, 300)},
        {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": rng.randint(2, 9)},
        {"type": "number", "exclusiveMinimum": low, "maximum": low + 0.5},
        {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 5)},
        {"type": "string", "pattern": "^[a-f]{2}-[0-9]$"},
        {"enum": rng.sample([1, "é", 'a"b', None, [2], {"k": 1.5}], 3)},
        {"$ref": "#/$defs/shared"},
    ]
    if not depth:
        return rng.choice(leaves)
    inner = [random_schema(rng, rng.randrange(depth)) for _ in range(3)]
    properties = dict(zip(["a", "b c", "ü"], inner, strict=True))
    required = rng.sample(list(properties), rng.randint(0, 3))
    return rng.choice(
        [
            {"type": "object", "properties": properties, "required": required, "additionalProperties": False},
            {"type": "array", "items": inner[0], "minItems": rng.randint(0, 2), "maxItems": 3},
            {"type": "array", "prefixItems": inner, "items": False, "minItems": 2},
            {"anyOf": inner},
        ]
    )


def test_every_answer_that_stops_validates_against_its_random_schema(llm):
    rng = random.Random(0)
    schemas = [random_schema(rng) | {"$defs": {"shared": {"const": index}}} for index in range(24)]
    settings = [Sampling(json_schema=schema) for schema in schemas]
    outs = llm.generate([ANSWER] * len(schemas), 4, sampling=settings, max_tokens=64, **RANDOM)
    stopped = [(out, schemas[index // 4]) for index, out in enumerate(outs) if out.finish_reason == "stop"]
    assert len(stopped) > 0.75 * len(outs)
    for out, schema in stopped:
        jsonschema.validate(json.loads(out.text), schema)


@pytest.mark.parametrize(
    "bounds",
    [
        {"exclusiveMinimum": 0, "maximum": 0.5},
        {"minimum": -3.5, "exclusiveMaximum": -3},
        {"allOf": [{"exclusiveMinimum": 3.0, "minimum": 1}, {"exclusiveMaximum": 3.25}]},
    ],
    ids=str,
)
def test_a_narrow_range_leaves_out_its_exclusive_bound(llm, bounds):
    schema, (eos,) = {"type": "number"} | bounds, llm.tokenizer.eos_token_ids
    for out in llm.generate(ANSWER, 8, json_schema=schema, logit_bias={eos: 100}, **RANDOM):
        jsonschema.validate(json.loads(out.text), schema)


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9, description="How many are left")


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    rented: bool | None = None


def test_a_pydantic_class_is_a_schema(llm):
    outs = llm.generate(ANSWER, 8, json_schema=Home, **RANDOM)
    assert {Home.model_validate_json(out.text).pet.kind for out in outs} == {"cat", "dog"}


@pytest.mark.parametrize(
    ("keywords", "pattern"),
    [
        ({"regex": r"\d{2}/[a-c]\n\w"}, r"[0-9]{2}/[a-c]\n[0-9a-zA-Z_]"),
        ({"regex": ""}, ""),
        ({"choices": ['a"b', "é\n", "\x7f😀", ".*"]}, 'a"b|é\n|\x7f😀|\\.\\*'),
        ({"grammar": 'start: "(" start ")" | "x"  // a comment'}, r"\(*x\)*"),
    ],
    ids=str,
)
def test_answers_match_in_full_whether_streamed_or_not(llm, keywords, pattern):
    outs = llm.generate(ANSWER, 8, **keywords, **RANDOM)
    assert all(out.finish_reason == "stop" and re.fullmatch(pattern, out.text) for out in outs)
    assert "".join(delta.text for delta in llm.stream(ANSWER, **keywords, **RANDOM)) == outs[0].text


def test_a_chat_thinks_freely_before_its_constrained_answer(llm):
    opening, closing = llm.tokenizer.encode("<think></think>")
    bias = {opening: 3.0, closing: 4.0}
    outs = llm.chat([{"role": "user", "content": "Hi"}], 6, choices=["42"], logit_bias=bias, **RANDOM)
    assert all(re.fullmatch(r"(<think>.*</think>\n*)?42", out.text, re.DOTALL) for out in outs)
    assert any(len(out.token_ids) > 8 for out in outs)


def test_a_sentencepiece_vocabulary_is_constrained_by_the_text_of_its_tokens(tmp_path, model):
    with cudarun.load(save_model(tmp_path, model, sentencepiece()), device="cpu", random_weights=True) as llm:
        outs = llm.generate("Hello", 8, choices=[" Hello world é"], **RANDOM)
    assert {out.text for out in outs} == {" Hello world é"}
    assert len({tuple(out.token_ids) for out in outs}) > 1


@pytest.mark.parametrize(
    "flags",
    [
        ["--json-schema", '{"const": 42}'],
        ["--regex", "42"],
        ["--choices", "4", "42", "--min-tokens", "2"],
        ["--grammar", 'start: "42"'],
    ],
    ids=str,
)
def test_the_command_line_takes_each_keyword(folder, flags, capsys):
    assert (
        cli.main(["generate", ANSWER, "-m", str(folder), "--device", "cpu", "--random-weights", *flags]) == 0
    )
    assert capsys.readouterr().out == "42\n"


def test_settings_keep_their_own_copy_of_a_schema_and_can_be_hashed():
    schema = {"enum": [1]}
    sampling = Sampling(json_schema=schema)
    schema["enum"].append(2)
    assert {sampling} == {Sampling(json_schema={"enum": [1]})}


def linked_list(following):
    properties = {"next": following}
    return {"type": "object", "properties": properties, "required": ["next"], "additionalProperties": False}


def test_a_recursion_that_can_end_is_allowed(llm):
    schema = linked_list({"anyOf": [{"$ref": "#"}, {"type": "null"}]})
    outs = llm.generate(ANSWER, 8, json_schema=schema, **RANDOM)
    assert {"next": {"next": None}} in [json.loads(out.text) for out in outs]


@pytest.mark.parametrize(
    "barred", ['[^"]', r"[^\\]", r"[^/\\\]]", r"[^[:digit:]\n\\]", r"[\x00-!]", r"\p{Cc}"]
)
@pytest.mark.parametrize("as_key", [False, True])
def test_a_class_that_lacks_the_quote_or_the_backslash_gives_no_escaped_one(llm, barred, as_key):
    pattern, opening = f"^\\[{barred}$", '{"[' if as_key else '"['
    schema = (
        {"patternProperties": {pattern: {}}, "additionalProperties": False}
        if as_key
        else {"pattern": pattern}
    )
    grammar = session_of(llm).reader.grammars.compile(Sampling(json_schema=schema))

    def allows(text):
        return grammar.start.deep_copy().consume_tokens(llm.tokenizer.encode(opening + text))

    assert allows(r"\t")
    assert not allows(r"\"" if '"' in barred else r"\\")


def holding_itself():
    schema = {}
    schema["anyOf"] = [schema, schema]
    return schema


LONG_CHAIN = "start: r0\n" + "".join(f'r{i}: r{i + 1} "a"\n' for i in range(12_000)) + 'r12000: "a"'
REFUSED = [
    ({"regex": "a", "choices": ["a"]}, "regex and choices cannot be combined"),
    ({"regex": re.compile("a")}, "regex must be a string"),
    ({"regex": "\ud800"}, "regex holds a lone surrogate"),
    ({"regex": "a" * 300_000}, "the limit is 262,144"),
    ({"regex": "(a"}, "regex cannot be used: .*unclosed group"),
    ({"regex": "(?=a)a"}, "look-around"),
    ({"regex": "[a&&b]"}, "no text can satisfy it"),
    ({"regex": "a", "ignore_eos": True}, "regex needs a token that ends the answer, and ignore_eos"),
    ({"choices": "yes"}, "choices must be a list of strings"),
    ({"choices": []}, "one or more strings"),
    ({"choices": ["a"] * 10_001}, "the limit is 10,000"),
    ({"grammar": "start: missing"}, "grammar cannot be used: .*missing"),
    ({"grammar": "start: <|nothing|>"}, "unknown special token"),
    ({"grammar": 'start: a\na[temperature=2]: "a"'}, "a rule's own temperature"),
    ({"grammar": 'start: %json {"x-guidance": {"lenient": true}, "not": {}}'}, "not be followed in full"),
    ({"grammar": LONG_CHAIN}, "too long a chain of rules"),
    ({"json_schema": '{"type": "string"}'}, "a dict or a pydantic class"),
    ({"json_schema": {"const": {1}}}, "only JSON values"),
    ({"json_schema": holding_itself()}, "the limit of 64 levels"),
    ({"json_schema": {"items": {"uniqueItems": True}}}, "'uniqueItems' at #/items is not supported"),
    ({"json_schema": {"properties": {"a": {"maxLenght": 1}}}}, "did you mean 'maxLength'"),
    ({"json_schema": {"$ref": "#/x-a/0", "x-a": [{"maxLenght": 1}]}}, "'maxLenght' at #/x-a/0 is not"),
    ({"json_schema": {"$ref": "#/x-%61", "x-a": {"$ref": "#/default"}, "default": {"typ": 1}}}, "'typ' at"),
    ({"json_schema": {"items": {"$id": "urn:a", "$ref": "#/x-a", "x-a": {"enun": [1]}}}}, "'enun' at"),
    ({"json_schema": {"enum": [1, {"id": 2**53 + 1}]}}, "'enum' at # has an integer beyond"),
    ({"json_schema": {"x-guidance": {"lenient": True}}}, "'x-guidance' at # is not supported"),
    ({"json_schema": {"$ref": "other.json"}}, "nothing is fetched"),
    ({"json_schema": {"type": "string", "format": "colour"}}, "Unknown format: colour"),
    ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
    ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf is supported only"),
    ({"json_schema": {"pattern": "[]" * 100_000}}, "json_schema (cannot be used|has too long|takes over)"),
    ({"json_schema": {"prefixItems": [{}], "additionalItems": False}}, "no meaning beside 'prefixItems'"),
    ({"json_schema": linked_list({"$ref": "#"})}, "at #, whose required parts recur without end"),
    (
        {"json_schema": {"items": {"type": "array", "minItems": 1, "items": {"$ref": "#/items"}}}},
        "at #/items, whose",
    ),
    ({"json_schema": linked_list({"anyOf": [{"$ref": "#"}, {"allOf": [{}, {"$ref": "#"}]}]})}, "without end"),
    (
        {"json_schema": {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 1}},
        "Unsatisfiable schema",
    ),
    ({"min_tokens": -1}, "min_tokens must be an integer"),
    ({"min_tokens": 9, "max_tokens": 8}, "min_tokens=9 exceeds max_tokens=8"),
    ({"min_tokens": 1, "stop_token_ids": range(257)}, "none is left to draw"),
]


@pytest.mark.parametrize(("keywords", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_bad_constraint_is_refused_before_any_of_the_call_runs(keywords, message):
    runner = FakeRunner()
    with fake_llm(runner) as llm, pytest.raises(RequestError, match=message):
        llm.generate(["a", "b"], sampling=[Sampling(), Sampling(**keywords)])
    assert not runner.steps


def test_compiling_stops_at_its_limit_of_time(monkeypatch):
    monkeypatch.setattr(grammar_trial, "MAX_SECONDS", 0.1)
    with fake_llm() as llm, pytest.raises(RequestError, match=r"regex takes over the limit of 0\.1 seconds"):
        llm.generate("a", regex="a?" * 100_000)


def test_a_grammar_needs_a_tokenizer():
    with fake_llm(text=False) as llm, pytest.raises(RequestError, match="no tokenizer, which regex needs"):
        llm.generate([1], regex="a")
