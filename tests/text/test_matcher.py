"""Masks that answers share are those that llguidance gives each answer alone."""

import itertools
import json
import random

import numpy as np
import pytest
import tokenizers

from cudarun import Sampling
from cudarun.text import Tokenizer, mask_cache
from cudarun.text import matcher as matcher_module
from cudarun.text.grammar import GrammarCompiler
from cudarun.text.matcher import Matcher, next_masks
from tests.engine.fake_runner import byte_backend
from tests.test_structured_output import random_schema

# Long tokens reach from one value into the next, so their bits depend on more than the present value.
SIGNS = ['"', ",", ":", "[", "]", "{", "}", "a", "b", "1", "\\"]
LONG_TOKENS = [
    *map("".join, itertools.product(SIGNS, repeat=2)),
    *map("".join, itertools.product(SIGNS[:8], repeat=3)),
    *('","b":', '"},{"', '"]}', "aaaa", "\\u00", "null", "true", "false"),
    *("aaaaaa", 'aaaaa"', ",1,1,1", ",1,1]", "1,1,1,"),
]
SHORT = {"type": "string", "maxLength": 3}


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


SCHEMAS = {
    "anything": {},
    "lengths": {"type": "array", "items": {"type": "string", "minLength": 2, "maxLength": 4}, "maxItems": 3},
    "far lengths": {"type": "array", "items": {"type": "string", "minLength": 9, "maxLength": 19}},
    "far counts": {"type": "array", "items": {"const": 1}, "minItems": 6, "maxItems": 13},
    "only minima": {"type": "array", "items": {"type": "string", "minLength": 3}, "minItems": 3},
    "optional keys": {"type": "object", "properties": {"a": SHORT, "b": {"type": "integer"}, "aa": True}},
    "other keys": {"type": "object", "properties": {"a": SHORT}, "additionalProperties": {"type": "string"}},
    "a required key that is not listed": {"type": "object", "required": ["a"], "additionalProperties": SHORT},
    "escaped keys": closed(**{'"': SHORT, "\\": {"type": "string", "minLength": 2}}),
    "counted keys": {"type": "object", "maxProperties": 2, "additionalProperties": SHORT},
    "a tagged union": {"anyOf": [closed(a={"const": "a"}, b=SHORT), closed(a=SHORT, b={"type": "null"})]},
    "two kinds of string": {"type": "array", "items": {"anyOf": [SHORT, {"const": "aaaaab"}]}},
    "nullable": closed(
        a={"anyOf": [SHORT, {"type": "null"}]}, b={"type": ["string", "array"], "maxLength": 1}
    ),
    "constant containers": {"enum": [["a", "b"], ["b", "aa"], {"a": "a", "b": 1}, {"a": "b", "b": 2}]},
    "allOf": {"allOf": [closed(a={"type": "string"}), closed(a=SHORT)]},
    "beside a reference": {"$ref": "#/$defs/text", "maxLength": 3, "$defs": {"text": {"type": "string"}}},
    "a tuple": {"type": "array", "prefixItems": [{"type": "string"}, SHORT], "items": False},
    "recursive": {"type": "array", "maxItems": 2, "items": {"anyOf": [SHORT, {"$ref": "#"}]}},
    "an inner id": {
        "$defs": {"text": {"type": "string"}},
        **closed(a={"$id": "urn:inner", "$defs": {"text": SHORT}, **closed(b={"$ref": "#/$defs/text"})}),
    },
}


@pytest.fixture(scope="module")
def compiler():
    backend = json.loads(byte_backend().to_str())
    vocab = backend["model"]["vocab"]
    for token in ["<eos>", *LONG_TOKENS]:
        vocab[token] = len(vocab)
    tokenizer = Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(backend)))
    return GrammarCompiler(tokenizer, tokenizer.vocab_size, frozenset())


@pytest.fixture
def computed(monkeypatch):
    """How many masks llguidance was asked for, call by call."""
    counts, fill = [], matcher_module.fill_next_token_bitmask_par
    monkeypatch.setattr("cudarun.text.grammar.exceeded_limit", lambda *_: None)
    monkeypatch.setattr(
        matcher_module,
        "fill_next_token_bitmask_par",
        lambda executor, parsers, masks: (counts.append(len(parsers)), fill(executor, parsers, masks)),
    )
    return counts


def walk(grammar, answers, steps):
    """Draws answers at random, compares every mask with llguidance's own, and returns their number."""
    rng, compared, size = random.Random(0), 0, grammar.vocabulary.size
    running = {Matcher(grammar): grammar.start.deep_copy() for _ in range(answers)}
    for _ in range(steps):
        for (matcher, alone), mask in zip(list(running.items()), next_masks(list(running)), strict=True):
            assert (mask, matcher.error) == (alone.compute_bitmask()[: len(mask)], None)
            compared += 1
            bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=size, bitorder="little")
            if allowed := np.flatnonzero(bits).tolist():
                token = rng.choice(allowed)
                matcher.consume(token)
                assert alone.consume_token(token)
            else:
                del running[matcher]
    return compared


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_shared_mask_is_the_answers_own(compiler, computed, name):
    compared = walk(compiler.compile(Sampling(json_schema=SCHEMAS[name])), answers=60, steps=24)
    assert compared > sum(computed) > 0


def test_a_shared_mask_is_the_answers_own_under_random_schemas(compiler, computed):
    rng, compared = random.Random(1), 0
    for _ in range(24):
        schema = random_schema(rng) | {"$defs": {"shared": SHORT}}
        compared += walk(compiler.compile(Sampling(json_schema=schema)), answers=24, steps=24)
    assert compared > 2 * sum(computed)


@pytest.mark.parametrize(
    ("schema", "opening", "unit"),
    [
        ({"type": "string", "minLength": 20, "maxLength": 50}, b'"', b"a"),
        ({"type": "array", "items": {"const": 1}, "minItems": 20, "maxItems": 50}, b"[1", b",1"),
    ],
)
def test_counts_share_a_mask_until_a_token_can_reach_a_bound(compiler, computed, schema, opening, unit):
    grammar = compiler.compile(Sampling(json_schema=schema))
    matcher, alone = Matcher(grammar), grammar.start.deep_copy()
    for byte in opening + unit * 49:
        matcher.consume(byte)
        assert alone.consume_token(byte)
        (mask,) = next_masks([matcher])
        assert mask == alone.compute_bitmask()[: len(mask)]
    assert sum(computed) < 49 / 2


def test_different_texts_of_one_length_need_one_mask(compiler, computed):
    grammar = compiler.compile(Sampling(json_schema=closed(a={"type": "string"}, b=SHORT)))
    matchers = []
    for first, second in ("", "xy"), ("x" * 99, "é😀"), ('\\"},', "\\n\\u0001"):
        matchers.append(Matcher(grammar))
        for byte in f'{{"a":"{first}", "b": "{second}'.encode():
            matchers[-1].consume(byte)
    assert next_masks(matchers) == next_masks(matchers[::-1])
    assert computed == [1]


def test_an_answer_catches_up_after_more_known_places_than_the_lexer_takes_at_once(compiler, computed):
    grammar = compiler.compile(Sampling(json_schema={"type": "string", "maxLength": 50_000}))
    matcher = Matcher(grammar)
    for byte in b'"' + b"a" * 20_000:
        matcher.consume(byte)
    (mask,) = next_masks([matcher])
    assert matcher.error is None
    assert mask[ord("a") // 8] >> ord("a") % 8 & 1


def test_masks_stay_right_when_the_cache_keeps_filling_up(compiler, computed, monkeypatch):
    monkeypatch.setattr(mask_cache, "_MAX_PLACES", 3)
    grammar = compiler.compile(Sampling(json_schema=SCHEMAS["lengths"]))
    assert walk(grammar, answers=30, steps=12) > sum(computed)
    assert len(grammar.vocabulary.known_masks._by_place) <= 3
