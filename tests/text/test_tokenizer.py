import json

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from cudarun.checkpoint import open_checkpoint
from cudarun.errors import CheckpointError, RequestError
from cudarun.text import encode_chat, load_tokenizer
from cudarun.text.from_folder import tokenizer_from_folder
from tests.text.vocabularies import adding_bos, byte_level, save_tokenizer, sentencepiece

TEXTS = ["", "Hello world", " Hello  world ", "é 日本語 🦙\r\n\t", "a</s>Hello<think> b", "lists:\n\n1.  23"]


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (byte_level, {}),
        (lambda: adding_bos(byte_level()), {}),
        (byte_level, {"added_tokens_decoder": {"999": {"content": "Hello", "special": True}}}),
        (byte_level, {"additional_special_tokens": ["lists"], "pad_token": "world"}),
        (sentencepiece, {}),
        (sentencepiece, {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        (sentencepiece, {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
    ],
)
def test_ids_and_text_equal_those_of_transformers(tmp_path, build, options):
    tokenizer = save_tokenizer(tmp_path, build(), **options)
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.vocab_size == len(oracle)
    assert tokenizer.eos_token_ids == {oracle.eos_token_id}
    for text in TEXTS:
        ids = tokenizer.encode(text)
        assert ids == oracle.encode(text)
        assert tokenizer.decode(ids) == oracle.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("build", [byte_level, sentencepiece])
def test_any_text_survives_the_round_trip(tmp_path, build):
    tokenizer = save_tokenizer(tmp_path, build())

    @settings(derandomize=True, deadline=None)
    @given(st.text(st.characters(codec="utf-8", exclude_characters="<▁")))
    def check(text):
        assert tokenizer.decode(tokenizer.encode(text)) == text

    check()


def test_a_prompt_gets_one_bos_and_no_eos(tmp_path):
    backend = adding_bos(byte_level(), "<s> $A </s>")
    tokenizer, bos = save_tokenizer(tmp_path, backend), backend.token_to_id("<s>")
    assert tokenizer.encode("") == [bos]
    assert tokenizer.encode("Hello") == tokenizer.encode("<s>Hello") == [bos, backend.token_to_id("Hello")]


def test_stored_truncation_and_padding_are_ignored(tmp_path):
    backend = byte_level()
    expected = [backend.encode(text).ids for text in TEXTS]
    backend.enable_truncation(3)
    backend.enable_padding(length=3, direction="left")
    assert list(map(save_tokenizer(tmp_path, backend).encode, TEXTS)) == expected


def test_ids_beyond_the_tokenizer_have_no_text(tmp_path):
    tokenizer = save_tokenizer(tmp_path, byte_level())
    assert tokenizer.decode([tokenizer.vocab_size - 1, tokenizer.vocab_size]) == "</think>"


def test_a_word_level_tokenizer_decodes_with_spaces(tmp_path):
    backend = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "a": 2, "b": 3}, unk_token="a"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert save_tokenizer(tmp_path, backend).decode([0, 2, 3, 2]) == "a b a"


def test_eos_may_be_id_zero_and_come_from_special_tokens_map(tmp_path):
    byte_level().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "</s>"}}))
    assert tokenizer_from_folder(tmp_path).eos_token_ids == {0}


def test_files_with_a_byte_order_mark_and_crlf_load(tmp_path):
    expected = save_tokenizer(tmp_path, byte_level()).encode(TEXTS[3])
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert tokenizer_from_folder(tmp_path).encode(TEXTS[3]) == expected


def test_a_folder_without_tokenizer_json_has_no_tokenizer_and_says_how_to_get_one(tmp_path):
    assert tokenizer_from_folder(tmp_path) is None
    (tmp_path / "tokenizer.model").write_bytes(b"\n")
    with pytest.warns(UserWarning, match=r"tokenizer\.model but no tokenizer\.json.*save_pretrained"):
        assert tokenizer_from_folder(tmp_path) is None


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", b'{"model": {', "not valid JSON"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        ("tokenizer.json", b"{}", "damaged"),
        ("tokenizer_config.json", b'{"eos_token": 3}', "damaged"),
        ("chat_template.jinja", b"\xff", "damaged"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content, cause):
    save_tokenizer(tmp_path, byte_level())
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=f"{name}.*{cause}"):
        tokenizer_from_folder(tmp_path)


@pytest.mark.parametrize(
    ("method", "argument", "cause"),
    [
        ("encode", "a\ud83d", r"lone surrogate, U\+D83D"),
        ("encode", b"a", "must be a string"),
        ("decode", [-1], "each token id"),
        ("decode", [1.5], "each token id"),
        ("decode", 7, "list of integers"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, method, argument, cause):
    with pytest.raises(RequestError, match=cause):
        getattr(save_tokenizer(tmp_path, byte_level()), method)(argument)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_real_checkpoints_give_the_ids_of_transformers(name):
    checkpoint = open_checkpoint(name, random_weights=True)
    tokenizer = load_tokenizer(checkpoint)
    # AutoTokenizer would drop SmolLM2's rule that splits digits, which the model was trained with.
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint.folder)
    assert list(map(tokenizer.encode, TEXTS)) == list(map(oracle.encode, TEXTS))
    tools = [{"type": "function", "function": {"name": "météo", "description": "<b> & 'c'"}}]
    for text in TEXTS:
        messages = [{"role": "user", "content": text}]
        expected = oracle.apply_chat_template(messages, tools, add_generation_prompt=True, return_dict=False)
        assert encode_chat(tokenizer, messages, tools) == expected
