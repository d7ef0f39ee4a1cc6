"""Reads the tokenizer and chat templates of a folder that transformers saved."""

import warnings
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, pre_tokenizers

from cudarun.checkpoint.files import OTHER_TOKENIZER_FILES, read_json
from cudarun.text.tokenizer import Tokenizer, reading_tokenizer

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# Of gpt-oss and of Gemma 4. Otherwise only generation_config.json names them, and not every copy of it does.
_ENDS_OF_ANSWER_AND_CALL = (("<|return|>", "<|call|>"), ("<turn|>", "<|tool_response>"))


def tokenizer_from_folder(folder: Path) -> Tokenizer | None:
    """None if the folder has no tokenizer.json."""
    path = folder / "tokenizer.json"
    if not path.exists():
        if others := [name for name in OTHER_TOKENIZER_FILES if (folder / name).exists()]:
            warnings.warn(
                f"{folder} has {others[0]} but no tokenizer.json, so this model takes only token ids; "
                "to write that file, load the folder with transformers' AutoTokenizer and call "
                "save_pretrained",
                stacklevel=2,
            )
        return None
    with reading_tokenizer(path):
        try:
            backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception:
            read_json(path)  # names the cause if the file is not JSON at all
            raise
    with reading_tokenizer(folder / "tokenizer_config.json"):
        settings = _read_settings(folder)
        named = {key: _content(settings[key]) for key in _NAMED_TOKENS if settings.get(key)}
        _add_tokens(backend, settings, list(named.values()))
        if settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast"):
            _set_prefix_space(backend, settings)
        ends = [backend.token_to_id(named.get("eos_token", ""))]
        for pair in ([*map(backend.token_to_id, texts)] for texts in _ENDS_OF_ANSWER_AND_CALL):
            ends += pair if None not in pair else []
        return Tokenizer(
            backend,
            bos_ids=_leading_ids(backend),
            eos_token_ids=[token for token in ends if token is not None],
            named_tokens=named,
            templates=_read_templates(folder, settings),
        )


def _read_settings(folder: Path) -> dict[str, Any]:
    config, older = (
        read_json(path) if path.exists() else {}
        for path in (folder / "tokenizer_config.json", folder / "special_tokens_map.json")
    )
    return older | config if "added_tokens_decoder" in config else config | older


def _content(token: Any) -> str:
    return str(token if isinstance(token, str) else token["content"])


def _add_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any], named: list[str]) -> None:
    """The settings may list tokens that tokenizer.json lacks, or describe them differently."""
    listed = settings.get("added_tokens_decoder") or {}
    backend.add_tokens([AddedToken(**listed[key]) for key in sorted(listed, key=int)])
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    for text in [*named, *map(_content, extra.values() if isinstance(extra, dict) else extra)]:
        if text not in known or (text in named and not known[text].special):
            backend.add_special_tokens([known.get(text, text)])


def _set_prefix_space(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """For SentencePiece, transformers takes from the settings where a space goes before the text."""
    if getattr(backend.model, "byte_fallback", False):
        scheme = "always" if settings.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(
            prepend_scheme="never" if settings.get("add_prefix_space") is False else scheme, split=False
        )


def _leading_ids(backend: tokenizers.Tokenizer) -> list[int]:
    """What the tokenizer puts before a text. A closing EOS would end the prompt, so it is left out."""
    backend.no_padding()
    probe = backend.encode("a")
    return list(probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else probe.ids[:1])


def _read_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    paths = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    templates = {}
    for name, path in paths.items():
        if path.exists():
            with reading_tokenizer(path):
                templates[name] = path.read_text("utf-8-sig")
    inline = settings.get("chat_template") or {}
    if isinstance(inline, list):
        inline = {entry["name"]: entry["template"] for entry in inline}
    return templates or ({"default": inline} if isinstance(inline, str) else dict(inline))
