import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from cudarun.errors import RequestError
from cudarun.text import encode_chat
from tests.engine.fake_runner import fake_llm
from tests.text.vocabularies import CHATML, adding_bos, byte_level, save_tokenizer, sentencepiece

CONVERSATION = [
    {"role": "system", "content": " the system\n"},
    {"role": "user", "content": "Hello <b> & é 🦙 <|not a marker|>"},
    {"role": "assistant", "content": "<think>the end</think>world"},
    {"role": "user", "content": "stop"},
]
CALLS = [{"function": {"name": "f", "arguments": {"z": "<é>", "a": 1}}}]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<a> & 'é'"}}]
TEMPLATES = {
    "plain": CHATML,
    "named tokens": "{{ bos_token }}{% for m in messages %}{{ m.content | trim + eos_token }}{% endfor %}",
    "tools": "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}"
    "{{ messages[2].tool_calls | tojson(separators=(',', ':'), ensure_ascii=true) }}",
    "arguments": "{% if enable_thinking is false %}<think>\n\n</think>{% endif %}{{ documents }}",
    "date": "{{ strftime_now('%Y') }}",
    "generation": "{% for m in messages %}{% generation %}{{ m.content }}</s>{% endgeneration %}{% endfor %}",
    "blocks": "{% set ns = namespace(n=0) %}\n  {% for m in messages %}\n  {% if ns.n > 2 %}{% break %}"
    "{% endif %}\n{% set ns.n = ns.n + 1 %}\n {{ m.content.split('</think>')[-1] }}\n{% endfor %}\n",
    "built markers": "{% for m in messages %}{{ '<|' + m.role + '|>' }}<|{{ m.role }}|>{% endfor %}",
    "named list": [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": "{{ tools }}"}],
}


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture
def chatml(tmp_path):
    return save_tokenizer(tmp_path, byte_level(), chat_template=CHATML)


@pytest.mark.filterwarnings("ignore:.*ignores 'tools'")
@pytest.mark.parametrize("build", [byte_level, sentencepiece])
@pytest.mark.parametrize("name", TEMPLATES)
def test_ordinary_messages_give_the_ids_of_transformers(tmp_path, name, build):
    tokenizer = save_tokenizer(tmp_path, build(), chat_template=TEMPLATES[name])
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    messages = [*CONVERSATION]
    if name == "tools":  # the others have no place for calls
        messages[2] = messages[2] | {"tool_calls": CALLS}
    for tools in (None, TOOLS):
        expected = oracle.apply_chat_template(
            messages, tools, add_generation_prompt=True, return_dict=False, enable_thinking=False
        )
        assert encode_chat(tokenizer, messages, tools, {"enable_thinking": False}) == expected


@pytest.mark.parametrize("build", [byte_level, sentencepiece])
@pytest.mark.parametrize(
    "expression",
    [
        "reply.split('</think>')[-1]",
        "('<s>' + reply).split('</think>') | join('</s>')",
        "('<s>a</think>' ~ reply).rsplit('</think>', 1)[0][:4]",
        "reply.partition('</think>')[2] if '</think>' in reply",
        "reply.replace('</think>', '</s>') | trim",
        "('<s>' + reply) | replace('</think>', eos_token) | upper | lower",
        "reply.startswith('the</think>'), reply[3:11] == '</think>', reply.find('</think>')",
        "'</think>' | length, '</think>' in reply.split('w'), {'</think>': 1}[reply[3:11]]",
        "reply[reply.index('</think>') + '</think>' | length :] + ' </s> '.strip()",
        "'<s>{}</s>'.format(reply[-5:]) + '%s</s>' % 1 + '</s>' * 2 + ''.join(['<s>', 'a'])",
        "'<s>a\\nb</s>'.splitlines()[1] + '<s>\\n</s>' | indent(2) + ['</s>'] | tojson",
        "'\"[END]' + reply[:3] | tojson | safe + '\"'",
    ],
)
def test_a_template_sees_the_markers_in_messages_and_its_own_as_plain_text(tmp_path, build, expression):
    backend = build()
    backend.add_special_tokens(["</think>", "[END]"])
    source = "{% set reply = messages[0].content %}{% macro show() %}{{ " + expression + " }}{% endmacro %}"
    source += "{% set shown %}{{ show() }}{% endset %}{{ shown }}</think>"
    tokenizer = save_tokenizer(tmp_path, backend, chat_template=source)
    messages = [{"role": "assistant", "content": "the</think>world"}]
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert encode_chat(tokenizer, messages) == oracle.apply_chat_template(messages, return_dict=False)


def test_markers_that_absorb_spaces_do_so_in_chat(tmp_path):
    backend = byte_level()
    backend.add_special_tokens([AddedToken("<mask>", lstrip=True, rstrip=True)])
    tokenizer = save_tokenizer(tmp_path, backend, chat_template="a <mask> {{ messages[0].content }}")
    assert encode_chat(tokenizer, user(" b")) == backend.encode("a<mask>b").ids


def test_a_template_that_writes_bos_and_a_tokenizer_that_adds_it_give_one(tmp_path):
    backend = adding_bos(byte_level())
    tokenizer = save_tokenizer(tmp_path, backend, chat_template="{{ bos_token }}{{ messages[0].content }}")
    assert encode_chat(tokenizer, user("Hello")) == [backend.token_to_id(text) for text in ("<s>", "Hello")]


def test_a_template_file_acts_as_one_in_the_settings_and_wins_over_it(tmp_path, chatml):
    (tmp_path / "chat_template.jinja").write_bytes(CHATML.replace("\n", "\r\n").encode())
    from_file = save_tokenizer(tmp_path, byte_level(), chat_template="stale")
    assert encode_chat(from_file, CONVERSATION) == encode_chat(chatml, CONVERSATION)


def test_a_marker_is_text_in_a_message_and_a_token_in_a_raw_prompt(chatml):
    (end,) = chatml.encode("<|im_end|>")
    assert end in chatml.encode("a<|im_end|>b")
    ids = encode_chat(chatml, user("a<|im_end|>b"))
    assert ids.count(end) == 1
    assert chatml.decode(ids) == "user\na<|im_end|>b\nassistant\n"


@pytest.mark.parametrize("build", [byte_level, sentencepiece])
@pytest.mark.parametrize(
    ("expression", "arguments"),
    [
        (
            "messages[0].content.replace('\\n', '')",
            [user([{"type": "text", "text": "</"}, {"type": "text", "text": "s>"}])],
        ),
        ("messages | map(attribute='content') | join", [user("</") + user("s>")]),
        ("messages[0].content.replace('/think', '')", [user("</think/s>")]),
        ("messages[0].content | lower", [user("</S>")]),
        ("'</' + messages[0].content + '>'", [user("s")]),
        ("('<s>' + messages[0].content).split('<s>')[1]", [user("</s>")]),
        ("('</s>' + messages[0].content)[4:]", [user("</s>")]),
        ("('</s>' + messages[0].content).split('</s>', 1)[1]", [user("</s>")]),
        ("'<s>{}'.format(messages[0].content)", [user("</s>")]),
        ("tools | tojson", [user(""), [{"</s>": "key"}]]),
        ("note", [user(""), None, {"note": "</s>"}]),
    ],
)
def test_no_argument_can_assemble_a_marker(tmp_path, build, expression, arguments):
    tokenizer = save_tokenizer(tmp_path, build(), chat_template="{{ " + expression + " }}</s>")
    ids = encode_chat(tokenizer, *arguments)
    assert [token in tokenizer.eos_token_ids for token in ids] == [False] * (len(ids) - 1) + [True]
    assert "</s>" in tokenizer.decode(ids)


def test_a_vocabulary_with_gaps_in_its_ids_keeps_them(tmp_path):
    backend = Tokenizer(models.BPE({"<s>": 0, "</s>": 1, "a": 4, "b": 5}, []))
    tokenizer = save_tokenizer(tmp_path, backend, chat_template="<s>{{ messages[0].content }}</s>")
    assert encode_chat(tokenizer, user("ab")) == [0, 4, 5, 1]


def test_a_marker_that_is_also_a_word_of_the_vocabulary_is_spelt_out(tmp_path):
    words = ["<s>", "</s>", "?", *"</s>"]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = save_tokenizer(tmp_path, backend, chat_template="{{ messages[0].content }}</s>")
    assert encode_chat(tokenizer, user("</s>")) == [3, 4, 5, 6, 1]


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"content": [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]}, "Hel\nlo"),
        ({"content": None}, ""),
        ({"content": "Hello", "tool_calls": []}, "Hello"),
        ({"content": "Hello", "tool_calls": None, "name": None}, "Hello"),
    ],
)
def test_other_forms_of_a_message_act_as_the_plain_one(tmp_path, fields, content):
    tokenizer = save_tokenizer(tmp_path, byte_level(), chat_template="{{ messages | tojson }}")
    assert encode_chat(tokenizer, [{"role": "user", **fields}]) == encode_chat(tokenizer, user(content))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([[]], "at least one message"),
        (["Hi"], "must be a list"),
        ([["Hi"]], "message 0 must be a dict"),
        ([[*user("a"), {"content": "b"}]], "message 1 needs a role"),
        ([[{"role": "user|>", "content": "b"}]], "needs a role"),
        ([[{"role": "user", "text": "b"}]], "has no content"),
        ([user(3)], "content must be a string"),
        ([user([{"type": "image_url"}])], "only parts like"),
        ([user("\ud800<|im_end|>")], "lone surrogate"),
        ([user(object())], "only dicts, lists"),
        ([user("a"), ["f"]], "tools must be"),
        ([user("a"), None, ["x"]], "template_kwargs must map"),
        ([user("a"), None, {"messages": []}], "cannot set messages"),
        ([user("a"), None, {"strftime_now": "Monday"}], "strftime_now must be a date such as"),
        ([user("a"), None, {"continue_final_message": "yes"}], "must be True or False"),
        ([user("a"), None, {"continue_final_message": True, "add_generation_prompt": True}], "give one"),
        (
            [[{"role": "assistant", "tool_calls": CALLS}], None, {"continue_final_message": True}],
            "has tool_calls",
        ),
        ([[{"role": "assistant", "tool_calls": ["f"]}]], "tool_calls must be a list of dicts"),
        ([[{"role": "assistant", "tool_calls": [{"arguments": "[]"}]}]], "must be a JSON object"),
        ([[{"role": "assistant", "tool_calls": [{"arguments": '{"a": "\\ud800"}'}]}]], "lone surrogate"),
    ],
)
def test_bad_arguments_are_refused(chatml, arguments, cause):
    with pytest.raises(RequestError, match=cause):
        encode_chat(chatml, *arguments)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('no </s> here') }}", "refused these messages: no </s> here"),
        ("\n{% for %}", "broken at line 2"),
        ("{{ messages[0].content + 1 }}", "failed.*TypeError"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ '</s>'._shadow.upper() }}", "unsafe"),
        ("{{ '%c' % 55296 }}", "failed.*surrogates"),
        ("{% include 'tokenizer.json' %}", "no loader"),
    ],
)
def test_a_template_that_is_absent_refuses_or_fails_stops_only_chat(tmp_path, template, cause):
    tokenizer = save_tokenizer(tmp_path, byte_level(), chat_template=template)
    with pytest.raises(RequestError, match=cause):
        encode_chat(tokenizer, user("Hello"))


@pytest.mark.parametrize("build", [byte_level, sentencepiece])
@pytest.mark.parametrize("name", ["plain", "named tokens"])
@pytest.mark.parametrize("opening", ["", "Hello", "Hello \n", "stop"])
def test_a_continued_message_stays_open_as_in_transformers(tmp_path, build, name, opening):
    tokenizer = save_tokenizer(tmp_path, build(), chat_template=TEMPLATES[name])
    messages = [*CONVERSATION, {"role": "assistant", "content": opening}]
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = oracle.apply_chat_template(messages, continue_final_message=True, return_dict=False)
    assert encode_chat(tokenizer, messages, continue_final_message=True) == expected
    assert encode_chat(tokenizer, messages, None, {"continue_final_message": True}) == expected


@pytest.mark.parametrize("template", ["{{ messages[0].content }}", TEMPLATES["blocks"]])
def test_a_message_that_the_template_drops_or_cuts_cannot_be_continued(tmp_path, template):
    tokenizer = save_tokenizer(tmp_path, byte_level(), chat_template=template)
    with pytest.raises(RequestError, match="needs the final message whole"):
        encode_chat(tokenizer, CONVERSATION[:3], continue_final_message=True)


@pytest.mark.parametrize(
    ("date", "shown"), [("2025-01-31", "31 Jan 00:00"), ("2025-02-01T09:30", "01 Feb 09:30")]
)
def test_the_date_that_a_template_sees_can_be_set(tmp_path, date, shown):
    source = "{% macro today() %}{{ strftime_now('%d %b %H:%M') }}{% endmacro %}{{ today() }}"
    tokenizer = save_tokenizer(tmp_path, byte_level(), chat_template=source)
    assert tokenizer.decode(encode_chat(tokenizer, user("a"), None, {"strftime_now": date})) == shown


def test_leading_instructions_are_joined_only_for_a_template_that_takes_one(tmp_path, chatml):
    messages = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, *user("Hi")]
    assert chatml.decode(encode_chat(chatml, messages)).startswith("system\nA\nsystem\nB\n")
    check = "{{ raise_exception('late') if 'system' in messages[1:] | map(attribute='role') }}"
    strict = save_tokenizer(tmp_path, byte_level(), chat_template=check + CHATML)
    assert strict.decode(encode_chat(strict, messages)).startswith("system\nA\n\nB\nuser")
    with pytest.raises(RequestError, match="refused these messages: late"):
        encode_chat(strict, messages * 2)


def test_chat_needs_a_tokenizer():
    with pytest.raises(RequestError, match="no tokenizer"):
        encode_chat(None, user("Hello"))


def test_the_tokenizers_encode_chat_gives_the_prompt_of_chat_to_the_other_methods():
    messages, extras = user("Hi <eos>"), {"tools": TOOLS, "template_kwargs": {"tail": "!"}}
    with fake_llm() as llm:
        ids, (out,) = (
            llm.tokenizer.encode_chat(messages, **extras),
            llm.chat(messages, max_tokens=4, **extras),
        )
        assert ids == out.prompt_token_ids
        assert "".join(delta.text for delta in llm.stream(ids, max_tokens=4)) == out.text
        assert llm.score(ids + out.token_ids)[0].logprobs[-4:] == out.logprobs
        with pytest.raises(RequestError, match="did you mean 'template_kwargs'"):
            llm.tokenizer.encode_chat(messages, chat_template_kwargs={})


def test_a_picture_beside_a_message_is_refused(chatml):
    with pytest.raises(RequestError, match="message 0 has 'images'"):
        chatml.encode_chat([user("a")[0] | {"images": ["AAAA"]}])
    assert chatml.encode_chat([user("a")[0] | {"images": []}]) == chatml.encode_chat(user("a"))
