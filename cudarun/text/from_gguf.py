"""Builds the tokenizer that a GGUF file describes, to give the ids that llama.cpp gives."""

import re
import warnings
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from cudarun.errors import CheckpointError
from cudarun.text.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from cudarun.text.score_merges import ScoreMerges
from cudarun.text.tokenizer import Tokenizer, reading_tokenizer


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


_MODELS = ("llama", "gpt2", "gemma4")
# Special in Gemma's own tokenizer. The converter makes them ordinary, so that llama.cpp prints them.
_GEMMA_MARKERS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')
# A GGUF has no generation_config.json to list all the tokens that end a turn, and converters often give
# them the wrong kind, so they are known by their text.
_END_MARKERS = (
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|ifm|im_end|>", "<｜end▁of▁sentence｜>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "<eos>", "</s>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
)
# The markers of fill-in-the-middle prompts, by role. These spellings count where the file names no id.
_FILL_MARKERS = {
    "fim_pre": ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>"),
    "fim_suf": ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>"),
    "fim_mid": ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>"),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TEMPLATE_KEYS = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
_PADDING = re.compile(r"\[PAD\d+\]")
# Phi-3's markers absorb the spaces after them, but for these. Only the model's name shows it.
_PHI3 = re.compile("phi-?3", re.IGNORECASE)
_PHI3_KEEPS_SPACES = ("<unk>", "<s>", "<|endoftext|>")


def tokenizer_from_gguf(metadata: Mapping[str, Any], source: str) -> Tokenizer | None:
    """None if the file has no vocabulary."""
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    model = str(fields.get("model", "none"))
    if model in ("none", "no_vocab"):
        return None
    if model not in _MODELS:
        raise CheckpointError(f"{source}: tokenizer.ggml.model is {model!r}; supported: {', '.join(_MODELS)}")
    pre_tokenizer = _find_pre_tokenizer(fields, source) if model == "gpt2" else None

    with reading_tokenizer(source):
        tokens = _without_padding(fields)
        vocab = {text: index for index, (text, _) in enumerate(tokens)}
        if model == "llama":
            fields = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | fields
        ids = _ids_by_role(fields, vocab, len(tokens))
        ends = _end_ids(tokens, vocab, ids)
        markers = ends | {ids[role] for role in _FILL_MARKERS if role in ids}
        markers |= {vocab[text] for text in _GEMMA_MARKERS if model == "gemma4" and text in vocab}
        added = _added_tokens(tokens, markers, fields)
        if model == "gemma4":  # SentencePiece's spelling, with a list of merges
            # Its first files asked for no BOS, without which the model fails. llama.cpp overrides them too.
            fields |= {"add_bos_token": True, "add_space_prefix": False}
            backend = _sentencepiece(vocab, _listed_merges(fields), None, fields)
            merge, adds_bos = None, True
        elif pre_tokenizer is None:
            ordinary = {t: i for t, i in vocab.items() if tokens[i][1] == _Kind.NORMAL and i not in added}
            merges = ScoreMerges(ordinary, fields.get("scores") or [0.0] * len(tokens))
            ranked = merges.ranked()
            backend = _sentencepiece(vocab, ranked or [], tokens[ids["unknown"]][0], fields)
            merge, adds_bos = merges.apply if ranked is None else None, True
        else:
            backend = _byte_level(vocab, fields, pre_tokenizer)
            merge, adds_bos = None, pre_tokenizer.adds_bos
        backend.add_tokens(list(added.values()))
        return Tokenizer(
            backend,
            bos_ids=[ids["bos"]] if fields.get("add_bos_token", adds_bos) and "bos" in ids else [],
            eos_token_ids=ends,
            named_tokens={key: tokens[ids[role]][0] for key, role in _NAMED_TOKENS.items() if role in ids},
            templates={name: metadata[key] for name, key in _TEMPLATE_KEYS.items() if metadata.get(key)},
            merge=merge,
        )


def _find_pre_tokenizer(fields: Mapping[str, Any], source: str) -> PreTokenizer:
    name = str(fields.get("pre", ""))
    if not name:
        warnings.warn(
            f"{source} has no tokenizer.ggml.pre, so text is cut into words by llama.cpp's default rule, "
            "which may not be the model's and can make its replies worse; use a newer GGUF of the model",
            stacklevel=3,
        )
    elif name not in PRE_TOKENIZERS:
        raise CheckpointError(
            f"{source}: tokenizer.ggml.pre is {name!r}; supported: {', '.join(sorted(PRE_TOKENIZERS))}. "
            "The model's safetensors release brings its own tokenizer"
        )
    return PRE_TOKENIZERS[name or "default"]


def _without_padding(fields: Mapping[str, Any]) -> list[tuple[str, int]]:
    """Each token's text and kind, less the fillers that stretch the list to the width of the logits."""
    kinds = fields.get("token_type") or [_Kind.NORMAL] * len(fields["tokens"])
    tokens = list(zip(fields["tokens"], kinds, strict=True))
    while tokens[-1][0] not in _END_MARKERS and (
        tokens[-1][1] == _Kind.UNUSED or _PADDING.fullmatch(tokens[-1][0])
    ):
        tokens.pop()
    return tokens


def _ids_by_role(fields: Mapping[str, Any], vocab: Mapping[str, int], count: int) -> dict[str, int]:
    ids = {}
    for role in (*_NAMED_TOKENS.values(), "eot", "eom", *_FILL_MARKERS):
        spelt = [vocab[text] for text in _FILL_MARKERS.get(role, ()) if text in vocab]
        if 0 <= (stated := fields.get(f"{role}_token_id", -1)) < count:
            ids[role] = stated
        elif spelt:
            ids[role] = spelt[0]
    return ids


def _end_ids(tokens: list[tuple[str, int]], vocab: Mapping[str, int], ids: Mapping[str, int]) -> set[int]:
    """The tokens that end a reply."""
    markers = {text for text in _END_MARKERS if text in vocab}
    # Qwen has an ordinary token for HTML's </s>. llama.cpp ends replies there, and Qwen does not.
    if "</s>" in markers and tokens[vocab["</s>"]][1] == _Kind.NORMAL:
        markers.remove("</s>")
    ends = {vocab[text] for text in markers} | {ids[role] for role in _ENDING_ROLES if role in ids}
    # Beside these, <|end|> closes one of the several messages in a reply.
    if "<|end|>" in markers and markers & {"<|return|>", "<|flush|>"} and markers & {"<|call|>", "<|calls|>"}:
        ends.remove(vocab["<|end|>"])
    return ends


def _added_tokens(
    tokens: list[tuple[str, int]], markers: set[int], fields: Mapping[str, Any]
) -> dict[int, AddedToken]:
    """The tokens that are found in a text before it is cut. `markers` are special whatever their kind."""
    is_phi3 = bool(_PHI3.search(str(fields.get("general.name", ""))))
    added = {}
    for index, (text, kind) in enumerate(tokens):
        special = kind in (_Kind.UNKNOWN, _Kind.CONTROL) or index in markers
        if special or kind == _Kind.USER_DEFINED:
            absorbs_spaces = is_phi3 and text not in _PHI3_KEEPS_SPACES
            added[index] = AddedToken(text, special=special, normalized=False, rstrip=absorbs_spaces)
    return added


def _listed_merges(fields: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(left, right) for left, right in (merge.split(" ") for merge in fields["merges"])]


def _byte_level(
    vocab: dict[str, int], fields: Mapping[str, Any], pre_tokenizer: PreTokenizer
) -> tokenizers.Tokenizer:
    merges = _listed_merges(fields)
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, ignore_merges=pre_tokenizer.ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(
    vocab: dict[str, int], merges: list[tuple[str, str]], unknown: str | None, fields: Mapping[str, Any]
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token=unknown, byte_fallback=True))
    prefix = fields.get("add_space_prefix", True)
    backend.normalizer = normalizers.Sequence(
        [*([normalizers.Prepend("▁")] if prefix else []), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=int(prefix))]
    )
    return backend
