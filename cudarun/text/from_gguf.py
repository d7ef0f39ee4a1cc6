"""Builds the tokenizer that a GGUF file describes, to give the ids that llama.cpp gives."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from cudarun.errors import CheckpointError
from cudarun.text.tokenizer import Tokenizer, reading_tokenizer


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


@dataclass(frozen=True)
class _Scheme:
    """How a byte-level tokenizer cuts text into words before it merges."""

    patterns: tuple[str, ...]  # each cuts the pieces of the one before
    ignore_merges: bool = False  # a word that is in the vocabulary is one token
    adds_bos: bool = False  # unless the file says otherwise


_SUFFIX = r"'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
_GPT2 = rf"{_SUFFIX}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_QWEN2 = rf"(?i:{_SUFFIX})|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_LLAMA3 = rf"(?i:{_SUFFIX})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_SCHEMES = {
    "gpt-2": _Scheme((_GPT2,)),
    "refact": _Scheme((r"\p{N}", _GPT2)),
    "smollm": _Scheme((r"\p{N}", _GPT2)),
    "qwen2": _Scheme((_QWEN2,)),
    "deepseek-r1-qwen": _Scheme((_QWEN2,)),
    "llama-bpe": _Scheme((_LLAMA3,), ignore_merges=True, adds_bos=True),
    "tekken": _Scheme((_TEKKEN,), ignore_merges=True, adds_bos=True),
}
# A GGUF has no generation_config.json to list all the tokens that end a turn.
_END_MARKERS = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"}
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TEMPLATE_KEYS = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
_PADDING = re.compile(r"\[PAD\d+\]")


def tokenizer_from_gguf(metadata: Mapping[str, Any], source: str) -> Tokenizer | None:
    """None if the file has no vocabulary."""
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    model, pre = str(fields.get("model", "none")), str(fields.get("pre"))
    if model in ("none", "no_vocab"):
        return None
    if model not in ("llama", "gpt2"):
        raise CheckpointError(f"{source}: tokenizer.ggml.model is {model!r}; supported: llama, gpt2")
    if model == "gpt2" and pre not in _SCHEMES:
        found = repr(pre) if "pre" in fields else "missing"
        raise CheckpointError(f"{source}: tokenizer.ggml.pre is {found}; supported: {', '.join(_SCHEMES)}")

    with reading_tokenizer(source):
        tokens = _without_padding(fields)
        if model == "llama":
            fields = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | fields
            backend, adds_bos = _sentencepiece(tokens, fields), True
        else:
            backend, adds_bos = _byte_level(tokens, fields, _SCHEMES[pre]), _SCHEMES[pre].adds_bos
        ids = {
            name: fields[key]
            for name in (*_NAMED_TOKENS.values(), "eot", "eom")
            if 0 <= fields.get(key := f"{name}_token_id", -1) < len(tokens)
        }
        ends = {ids[name] for name in ("eos", "eot", "eom") if name in ids}
        added = []
        for index, (text, kind) in enumerate(tokens):
            if text in _END_MARKERS and kind != _Kind.NORMAL:
                ends.add(index)
            special = kind in (_Kind.UNKNOWN, _Kind.CONTROL) or index in ends
            if special or kind == _Kind.USER_DEFINED:
                added.append(AddedToken(text, special=special, normalized=False))
        backend.add_tokens(added)
        return Tokenizer(
            backend,
            bos_ids=[ids["bos"]] if fields.get("add_bos_token", adds_bos) and "bos" in ids else [],
            eos_token_ids=ends,
            named_tokens={key: tokens[ids[name]][0] for key, name in _NAMED_TOKENS.items() if name in ids},
            templates={name: metadata[key] for name, key in _TEMPLATE_KEYS.items() if metadata.get(key)},
        )


def _without_padding(fields: Mapping[str, Any]) -> list[tuple[str, int]]:
    """Each token's text and kind, less the fillers that stretch the list to the width of the logits."""
    kinds = fields.get("token_type") or [_Kind.NORMAL] * len(fields["tokens"])
    tokens = list(zip(fields["tokens"], kinds, strict=True))
    while tokens[-1][1] == _Kind.UNUSED or _PADDING.fullmatch(tokens[-1][0]):
        tokens.pop()
    return tokens


def _byte_level(
    tokens: list[tuple[str, int]], fields: Mapping[str, Any], scheme: _Scheme
) -> tokenizers.Tokenizer:
    vocab = {text: index for index, (text, _) in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in fields["merges"]]
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, ignore_merges=scheme.ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in scheme.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(tokens: list[tuple[str, int]], fields: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """SentencePiece joins the neighbours whose union scores best: that is BPE, with every cut a merge."""
    vocab = {text: index for index, (text, _) in enumerate(tokens)}
    scores = fields["scores"]
    # Of equal scores it takes the leftmost pair, which in a run of spaces has the longest left half.
    ranked = sorted(
        (-scores[index], -cut, text[:cut], text[cut:])
        for index, (text, kind) in enumerate(tokens)
        if kind == _Kind.NORMAL
        for cut in range(1, len(text))
        if text[:cut] in vocab and text[cut:] in vocab
    )
    merges = [(left, right) for _, _, left, right in ranked]
    unknown = tokens[fields["unknown_token_id"]][0]
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token=unknown, byte_fallback=True))
    prefix = fields.get("add_space_prefix", True)
    backend.normalizer = normalizers.Sequence(
        [*([normalizers.Prepend("▁")] if prefix else []), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=int(prefix))]
    )
    return backend
