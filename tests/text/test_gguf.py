"""The checks against llama.cpp run where its llama-tokenize is on the PATH."""

import json
import shutil
import subprocess

import gguf
import pytest
from tokenizers import pre_tokenizers

from cudarun.errors import CheckpointError
from cudarun.text import encode_chat
from cudarun.text.from_gguf import tokenizer_from_gguf
from tests.text.vocabularies import BYTE_LETTERS, CHATML, cuts, ggml, sentencepiece_metadata

SAMPLE = "I'M camelCase  1234.\n/x(y"
WORDS = {
    "gpt-2": "I|'|M| camelCase| | 1234|.|\n|/|x|(|y",
    "refact": "I|'|M| camelCase|  |1|2|3|4|.|\n|/|x|(|y",
    "smollm": "I|'|M| camelCase|  |1|2|3|4|.|\n|/|x|(|y",
    "qwen2": "I|'M| camelCase| | |1|2|3|4|.\n|/x|(y",
    "deepseek-r1-qwen": "I|'M| camelCase| | |1|2|3|4|.\n|/x|(y",
    "llama-bpe": "I|'M| camelCase| | |123|4|.\n|/x|(y",
    "tekken": "I|'M| camel|Case| | |1|2|3|4|.\n/|x|(y",
}
ADDED = {"<s>": 3, "</s>": 3, "<|im_start|>": 3, "<|im_end|>": 3, "<think>": 4, "[PAD1]": 4, "<pad>": 5}


def byte_level_metadata(pre, **fields):
    """Every part of SAMPLE is a token, so that its ids show where it was cut. No merge leads to "zzz"."""
    ((letters, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(
        SAMPLE
    )
    parts = sorted({letters[start:end] for end in range(len(letters) + 1) for start in range(end - 1)})
    normal = [*BYTE_LETTERS, *parts, "zzz"]
    return ggml(
        model="gpt2",
        pre=pre,
        tokens=[*normal, *ADDED],
        token_type=[1] * len(normal) + list(ADDED.values()),
        merges=[" ".join(pair) for pair in cuts(parts, set(normal))],
        bos_token_id=len(normal),
        eos_token_id=len(normal) + 1,
    ) | ggml(**fields)


def pieces(metadata, text):
    return [
        metadata["tokenizer.ggml.tokens"][i] for i in tokenizer_from_gguf(metadata, "m.gguf").encode(text)
    ]


def write_vocabulary(path, metadata):
    writer = gguf.GGUFWriter(path, "llama")
    adders = {str: writer.add_string, list: writer.add_array, int: writer.add_uint32, bool: writer.add_bool}
    for key, value in metadata.items():
        adders[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


@pytest.mark.parametrize("pre", WORDS)
def test_each_pre_tokenizer_cuts_words_in_its_own_way(pre):
    tokenizer = tokenizer_from_gguf(byte_level_metadata(pre, add_bos_token=False), "m.gguf")
    assert "|".join(tokenizer.decode([token]) for token in tokenizer.encode(SAMPLE)) == WORDS[pre]


@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp")
@pytest.mark.parametrize("pre", [*WORDS, None])
def test_ids_equal_those_of_llama_tokenize(tmp_path, pre):
    metadata = byte_level_metadata(pre) if pre else sentencepiece_metadata()
    write_vocabulary(tmp_path / "m.gguf", metadata)
    text = f"{SAMPLE}\nzzz<think>é 🦙</s> Hello       world"
    command = ["llama-tokenize", "-m", tmp_path / "m.gguf", "--stdin", "--ids", "--no-escape"]
    output = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    assert tokenizer_from_gguf(metadata, "m.gguf").encode(text) == json.loads(output)


def test_llama_bpe_adds_bos_and_takes_a_known_word_whole():
    assert pieces(byte_level_metadata("llama-bpe"), "zzz") == ["<s>", "zzz"]
    assert pieces(byte_level_metadata("qwen2"), "zzz") == ["z", "z", "z"]


def test_sentencepiece_puts_a_space_before_each_stretch_of_text_and_falls_back_to_bytes():
    metadata = sentencepiece_metadata()
    assert pieces(metadata, "Hello</s>worldé") == ["<s>", "▁Hello", "</s>", "▁world", "<0xC3>", "<0xA9>"]
    assert pieces(metadata | ggml(add_space_prefix=False, add_bos_token=False), "Hello") == ["Hello"]
    tokenizer = tokenizer_from_gguf(metadata, "m.gguf")
    assert tokenizer.decode(tokenizer.encode(" Hello  wörld")) == " Hello  wörld"


def test_a_user_defined_token_is_one_id_and_is_kept_when_decoding():
    tokenizer = tokenizer_from_gguf(byte_level_metadata("qwen2"), "m.gguf")
    ids = tokenizer.encode("a<think><|im_start|>")
    assert len(ids) == 3
    assert tokenizer.decode(ids) == "a<think>"


def test_padding_tokens_are_beyond_the_tokenizer():
    metadata = byte_level_metadata("qwen2")
    assert tokenizer_from_gguf(metadata, "m.gguf").vocab_size == len(metadata["tokenizer.ggml.tokens"]) - 2


def test_eos_and_the_markers_that_end_a_turn_all_stop():
    tokenizer = tokenizer_from_gguf(byte_level_metadata("qwen2"), "m.gguf")
    assert tokenizer.eos_token_ids == set(tokenizer.encode("</s><|im_end|>"))


def test_the_chat_template_comes_from_the_file():
    metadata = byte_level_metadata("llama-bpe") | {"tokenizer.chat_template": "{{ bos_token }}" + CHATML}
    tokenizer = tokenizer_from_gguf(metadata, "m.gguf")
    expected = tokenizer.encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert encode_chat(tokenizer, [{"role": "user", "content": "Hi"}]) == expected


def test_a_file_without_a_vocabulary_has_no_tokenizer():
    assert tokenizer_from_gguf({}, "m.gguf") is None
    assert tokenizer_from_gguf(ggml(model="none"), "m.gguf") is None


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"pre": "falcon"}, "pre is 'falcon'; supported: gpt-2"),
        ({"model": "bert"}, "model is 'bert'"),
        ({"token_type": [1]}, "damaged"),
        ({"merges": ["not there"]}, "damaged"),
        ({"merges": ["q q"]}, "damaged"),
        ({"tokens": 7}, "damaged"),
    ],
)
def test_an_unknown_or_damaged_vocabulary_is_refused_by_name(fields, cause):
    with pytest.raises(CheckpointError, match=rf"m\.gguf: .*{cause}"):
        tokenizer_from_gguf(byte_level_metadata("qwen2") | ggml(**fields), "m.gguf")
