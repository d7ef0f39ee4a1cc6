"""Templates that know only a parameter's type still get pydantic's classes, enums and optional values."""

import json

import pytest

from cudarun.text import Tokenizer, encode_chat
from cudarun.text.declarations import flat_functions
from tests.text.calling import real_template, said, spelt, tokenizer_with, tool
from tests.text.test_harmony import harmony_backend

UNIT = {"type": "string", "enum": ["kelvin", "rankine"]}
PLACE = {"type": "object", "properties": {"town": {"type": "string"}, "within": {"$ref": "#/$defs/Place"}}}
NESTED = {
    "type": "object",
    "properties": {
        "places": {"type": "array", "items": {"$ref": "#/$defs/Place"}},
        "home": {"$ref": "#/$defs/Place", "description": "Where."},
        "unit": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}], "default": None},
        "either": {"anyOf": [{"type": "string"}, {"type": "integer"}]},
        "lost": {"$ref": "#/nowhere"},
    },
    "$defs": {"Unit": UNIT, "Place": PLACE},
}


def flat(parameters, source="nullable"):
    (only,) = flat_functions(tokenizer_with(source)._template, [tool("f", parameters)])
    return only["parameters"]


def test_references_and_optional_values_are_written_out():
    place = {"type": "object", "properties": {"town": {"type": "string"}, "within": {"type": "object"}}}
    assert flat(NESTED)["properties"] == NESTED["properties"] | {
        "places": {"type": "array", "items": place},
        "home": place | {"description": "Where."},
        "unit": UNIT | {"default": None, "nullable": True},
    }


@pytest.mark.parametrize("source", ["tojson", "nullable $ref", "nullable anyOf"])
def test_a_template_that_can_write_them_gets_them_unchanged(source):
    assert flat(NESTED, source) == NESTED


def test_references_that_multiply_are_cut_short():
    levels = {
        str(level): {"properties": {name: {"$ref": f"#/$defs/{level + 1}"} for name in "abcdefgh"}}
        for level in range(2000)
    }
    assert len(json.dumps(flat({"$ref": "#/$defs/0", "$defs": levels})["properties"])) < 200_000


@pytest.mark.parametrize("name", ["google-gemma-4-31B-it", "openai-gpt-oss-120b"])
def test_the_real_templates_show_fields_and_choices(name):
    tokenizer = Tokenizer(harmony_backend(), templates={"default": real_template(name)})
    text = spelt(tokenizer, encode_chat(tokenizer, [said("user", "Hi")], [tool("f", NESTED)]))
    assert "town" in text
    assert "rankine" in text
