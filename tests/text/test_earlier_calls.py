"""The tool calls of earlier turns reach the prompt, whichever form the template wants them in."""

import pytest

from cudarun.checkpoint import open_checkpoint
from cudarun.errors import RequestError
from cudarun.text import TextStream, encode_chat, load_tokenizer
from tests.text.vocabularies import CHATML, byte_level, save_tokenizer

ARGUMENTS = '{"city": "Tromsø"}'


def calling(*arguments, content=None):
    calls = [{"type": "function", "function": {"name": "f", "arguments": each}} for each in arguments]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def for_each_call(body, condition="true"):
    return (
        f"{{% for m in messages if {condition} %}}{{% for call in m.tool_calls %}}"
        f"{{% set f = call.function or call %}}{{{{ f.name }}}}{body}{{% endfor %}}{{% endfor %}}"
    )


@pytest.mark.parametrize(
    "template",
    [
        for_each_call("{{ f.arguments | tojson }}"),
        for_each_call("{{ f.arguments }}"),
        for_each_call("{{ '' + f.arguments }}"),
        for_each_call("{{ f.arguments if f.arguments is string else f.arguments | tojson }}"),
        for_each_call('{% for key, value in f.arguments | items %}{"{{ key }}": "{{ value }}"}{% endfor %}'),
        for_each_call("{{ '' + f.arguments }}", "m.content is none"),
        for_each_call("{{ f.arguments | tojson }}", "m.content is none"),
    ],
    ids=[
        "encodes",
        "prints",
        "adds",
        "takes both",
        "iterates",
        "adds if no content",
        "encodes if no content",
    ],
)
def test_arguments_are_written_once_as_json_whatever_form_they_came_in(tmp_path, template):
    tokenizer = save_tokenizer(tmp_path, byte_level(), chat_template=template)
    bare = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": ARGUMENTS}]}
    messages = [calling(ARGUMENTS, {"city": "Tromsø"}, '{"city":"Troms\\u00f8"}'), bare]
    assert tokenizer.decode(encode_chat(tokenizer, messages)) == f"f{ARGUMENTS}" * 4


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (CHATML, "ignores the 'tool_calls'"),
        (for_each_call("{% break %}"), "drops or garbles some 'tool_calls'"),
        (for_each_call("", "m.content is none"), "drops or garbles some 'tool_calls'"),
        (for_each_call("{{ raise_exception('one call only') }}"), "refused these messages: one call only"),
    ],
)
def test_calls_that_the_template_would_drop_are_refused(tmp_path, template, cause):
    tokenizer = save_tokenizer(tmp_path, byte_level(), chat_template=template)
    with pytest.raises(RequestError, match=cause):
        encode_chat(tokenizer, [calling(ARGUMENTS, ARGUMENTS), calling(ARGUMENTS, content="So")])


def test_a_template_that_only_names_the_marker_of_calls_gets_them_written_after_it(tmp_path):
    backend = byte_level()
    backend.add_special_tokens(["<|tool_call|>"])
    source = "{% if tools %}Use <|tool_call|>.{% endif %}{{ messages[0].content }}"
    tokenizer = save_tokenizer(tmp_path, backend, chat_template=source)
    ids = encode_chat(tokenizer, [calling({"a": "<|tool_call|>"}, content="So")])
    assert ids[:3] == tokenizer.encode("So<|tool_call|>")
    assert tokenizer.decode(ids) == 'So[{"name": "f", "arguments": {"a": "<|tool_call|>"}}]'


@pytest.mark.hub
def test_granite_gets_its_earlier_calls_in_its_own_syntax():
    checkpoint = open_checkpoint("ibm-granite/granite-3.1-1b-a400m-instruct", random_weights=True)
    tokenizer = load_tokenizer(checkpoint)
    ids = encode_chat(tokenizer, [calling(ARGUMENTS), {"role": "tool", "content": "Snow"}], [{"name": "f"}])
    text = "".join(map(TextStream(tokenizer, [], (), skip_special_tokens=False).push, ids))
    assert f'<|end_of_role|><|tool_call|>[{{"name": "f", "arguments": {ARGUMENTS}}}]<|end_of_text|>' in text
    assert tokenizer.encode(text) == ids
