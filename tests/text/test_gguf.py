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
    "llama3": "I|'M| camelCase| | |123|4|.\n|/x|(y",
    "smaug-bpe": "I|'M| camelCase| | |123|4|.\n|/x|(y",
    "starcoder": "I|'|M| camelCase|  |1|2|3|4|.|\n|/|x|(|y",
    "default": "I|'|M| camelCase| | |123|4|.|\n|/|x|(|y",
    "falcon": "I|'|M| camelCase| | |123|4|.|\n|/|x|(|y",
    "deepseek-coder": "I|'|M| camelCase|  |1|2|3|4|.|\n|/|x|(|y",
    "deepseek-llm": "I|'|M| camelCase|  |1234|.|\n|/|x|(|y",
    "gpt-4o": "I'M| camel|Case| | |123|4|.\n/|x|(y",
    "qwen35": "I|'M| camelCase| | |1|2|3|4|.\n|/x|(y",
    "seed-coder": "I|'M| camelCase| | |1|2|3|4|.|\n|/x|(y",
    "poro-chat": "I'M| camelCase| | 1234|.\n|/x|(|y",
    "viking": "I'M| camelCase| | |1|2|3|4|.\n|/x|(|y",
}
MARKED = "हिंदी น้ำ مَرْحَبًا 你好。"  # Hindi, Thai and Arabic with combining marks, and Chinese
MARKED_WORDS = {
    "tekken": "हिंदी| น้ำ| مَرْحَبًا| 你好|。",
    "gpt-4o": "हिंदी| น้ำ| مَرْحَبًا| 你好|。",
    "qwen35": "हिंदी| น้ำ| مَرْحَبًا| 你好|。",
    "qwen2": "ह|िं|द|ी| น|้ำ| م|َر|ْح|َب|ًا| 你好|。",
    "llama-bpe": "ह|िं|द|ी| น|้ำ| م|َر|ْح|َب|ًا| 你好|。",
    "gpt-2": "ह|िं|द|ी| น|้|ำ| م|َ|ر|ْ|ح|َ|ب|ً|ا| 你好|。",
}
ADDED = {"<s>": 3, "</s>": 3, "<|im_start|>": 3, "<|im_end|>": 3, "<think>": 4, "[PAD1]": 4, "<pad>": 5}


def byte_level_metadata(pre, sample=SAMPLE, **fields):
    """Every part of the sample is a token, so that its ids show where it was cut. No merge leads to "zzz"."""
    ((letters, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(
        sample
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


def with_tokens(metadata, kinds):
    added = ggml(tokens=list(kinds), token_type=list(kinds.values()), scores=[0.0] * len(kinds))
    return metadata | {key: metadata[key] + values for key, values in added.items()}


def tied_metadata():
    """A SentencePiece vocabulary whose scores are all equal."""
    words = dict.fromkeys(["cd", "bc", "da", "ab", "abc", *"abc"], 1)
    metadata = with_tokens(sentencepiece_metadata(), words)
    scores = [0.0] * len(metadata["tokenizer.ggml.tokens"])
    return metadata | ggml(scores=scores, add_bos_token=False, add_space_prefix=False)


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
@pytest.mark.parametrize("pre", [*WORDS, "scored", "tied"])
def test_ids_equal_those_of_llama_tokenize(tmp_path, pre):
    sentencepiece = {"scored": sentencepiece_metadata(), "tied": tied_metadata()}
    metadata = (
        with_tokens(sentencepiece[pre], {"<|im_end|>": 1}) if pre not in WORDS else byte_level_metadata(pre)
    )
    write_vocabulary(tmp_path / "m.gguf", metadata)
    text = f"{SAMPLE}\nzzz<think>é 🦙</s> Hello       world<|im_end|>abcd bcd cdabc dabcd"
    command = ["llama-tokenize", "-m", tmp_path / "m.gguf", "--stdin", "--ids", "--no-escape"]
    output = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    assert tokenizer_from_gguf(metadata, "m.gguf").encode(text) == json.loads(output)


@pytest.mark.parametrize("pre", MARKED_WORDS)
def test_combining_marks_belong_to_words_where_the_model_says_so(pre):
    tokenizer = tokenizer_from_gguf(byte_level_metadata(pre, MARKED, add_bos_token=False), "m.gguf")
    assert "|".join(tokenizer.decode([token]) for token in tokenizer.encode(MARKED)) == MARKED_WORDS[pre]


def test_tekken_knows_the_case_of_letters_beyond_ascii():
    metadata = byte_level_metadata("tekken", "даНет", add_bos_token=False)
    tokenizer = tokenizer_from_gguf(metadata, "m.gguf")
    assert [tokenizer.decode([token]) for token in tokenizer.encode("даНет")] == ["да", "Нет"]


def test_an_absent_pre_tokenizer_is_the_default_one_with_a_notice():
    metadata = byte_level_metadata("default")
    expected = pieces(metadata, SAMPLE)
    del metadata["tokenizer.ggml.pre"]
    with pytest.warns(UserWarning, match=r"m\.gguf has no tokenizer\.ggml\.pre"):
        assert pieces(metadata, SAMPLE) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("abcd", "abc|d"),
        ("bcd", "bc|d"),
        ("cdabc", "cd|abc"),
        ("dabcd", "da|bc|d"),
        ("abc</s>dé", "abc|</s>|d|<0xC3>|<0xA9>"),
    ],
)
@pytest.mark.parametrize("has_scores", [True, False])
def test_sentencepiece_with_equal_scores_merges_from_the_left(text, expected, has_scores):
    metadata = tied_metadata()
    if not has_scores:
        del metadata["tokenizer.ggml.scores"]
    assert "|".join(pieces(metadata, text)) == expected


def test_chat_merges_equal_scores_too():
    metadata = tied_metadata() | {"tokenizer.chat_template": "{{ messages[0].content }}</s>"}
    tokenizer = tokenizer_from_gguf(metadata, "m.gguf")
    assert encode_chat(tokenizer, [{"role": "user", "content": "dabcd"}]) == tokenizer.encode("dabcd</s>")


@pytest.mark.parametrize("kind", [1, 3, 4, 5])
@pytest.mark.parametrize("marker", ["<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<|file_sep|>"])
def test_a_marker_that_ends_a_turn_is_one_id_that_stops_whatever_its_kind(marker, kind):
    metadata = with_tokens(sentencepiece_metadata(), {marker: kind, "last": 1})
    tokenizer = tokenizer_from_gguf(metadata, "m.gguf")
    _, token = tokenizer.encode(marker)
    assert token in tokenizer.eos_token_ids
    assert tokenizer.decode([token]) == ""


def test_an_ordinary_token_for_html_strikethrough_does_not_stop():
    metadata = byte_level_metadata("qwen2", eos_token_id=0)
    token = metadata["tokenizer.ggml.tokens"].index("</s>")
    assert token in tokenizer_from_gguf(metadata, "m.gguf").eos_token_ids
    metadata["tokenizer.ggml.token_type"][token] = 1
    assert token not in tokenizer_from_gguf(metadata, "m.gguf").eos_token_ids


def test_the_end_of_a_message_does_not_stop_where_a_reply_has_several():
    metadata = with_tokens(sentencepiece_metadata(), {"<|end|>": 3, "<|return|>": 3, "<|call|>": 3})
    tokenizer = tokenizer_from_gguf(metadata, "m.gguf")
    assert tokenizer.eos_token_ids == set(tokenizer.encode("</s><|return|><|call|>")[1:])


def test_the_markers_of_phi_3_absorb_the_spaces_after_them():
    metadata = sentencepiece_metadata() | {"general.name": "Phi-3-mini"}
    assert pieces(metadata, "</s>\n Hello") == ["<s>", "</s>", "▁Hello"]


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
        ({"pre": "kimi-k2"}, "pre is 'kimi-k2'; supported: .*gpt-2"),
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
