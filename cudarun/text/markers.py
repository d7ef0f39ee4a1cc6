"""Tells the special tokens that a chat template writes from the same characters in a message.

In a rendered template, the markers from the template's own strings have a seal in front, and only those
become special tokens. No message can forge a seal, however the template cuts and joins it.
"""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property

import tokenizers
from tokenizers import AddedToken

from cudarun.text.sandbox.seals import SEAL


class Markers:
    """The special tokens of one tokenizer."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        self.texts: dict[int, str] = {i: token.content for i, token in self._added.items() if token.special}
        self._alias_prefix = f"\0{secrets.token_hex(8)}"

    def encode(self, text: str) -> list[int]:
        """The ids of a rendered template, with no BOS added."""
        aliased = self._sealed.sub(self._alias_prefix, text).replace(SEAL, "")
        backend, real_ids = self._aliased_backend
        ids = backend.encode_batch_fast([aliased], add_special_tokens=False)[0].ids
        return [real for token in ids for real in real_ids.get(token, (token,))]

    @cached_property
    def sealable(self) -> str:
        """A pattern for each marker, and for the opening of one that a template builds as '<|' + role."""
        return rf"{_any_of(self.texts.values())}|<\|\Z"

    @cached_property
    def _sealed(self) -> re.Pattern[str]:
        return re.compile(f"{SEAL}(?={_any_of(self.texts.values())})")

    @cached_property
    def _aliased_backend(self) -> tuple[tokenizers.Tokenizer, dict[int | None, list[int]]]:
        """A tokenizer that knows markers only under secret aliases, and what its ids stand for."""
        model = self._backend.model
        backend = tokenizers.Tokenizer(model)
        backend.normalizer, backend.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        added = {
            i: AddedToken(self._alias_prefix + t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
            if t.special
            else t
            for i, t in self._added.items()
        }
        # New ids start at the count of tokens, so where ids have gaps, fillers use up those that are taken.
        ids = self._backend.get_vocab(with_added_tokens=False).values()
        backend.add_tokens([f"{self._alias_prefix}\0{n}" for n in range(max(ids) + 1 - len(ids))])
        backend.add_tokens(list(added.values()))
        # Where the vocabulary itself can reach a marker from plain text, spell it letter by letter.
        real_ids: dict[int | None, list[int]] = {
            i: [token.id for letter in text for token in model.tokenize(letter)]
            for i, text in self.texts.items()
            if model.token_to_id(text) == i and text != getattr(model, "unk_token", None)
        }
        return backend, real_ids | {backend.token_to_id(token.content): [i] for i, token in added.items()}


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of the texts. Without any, it never matches."""
    return f"(?:{'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})"
