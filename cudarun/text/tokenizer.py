"""A checkpoint's tokenizer, whichever files it came from."""

import functools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import tokenizers

from cudarun.checks import brief, check_integer, unwrap
from cudarun.errors import CheckpointError, CudarunError, RequestError
from cudarun.keywords import checking_keywords
from cudarun.text.chat import DATE_KEY, render_chat
from cudarun.text.markers import Markers
from cudarun.text.messages import check_unicode
from cudarun.text.template import ChatTemplate

# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

_Fact = TypeVar("_Fact")


class Tokenizer:
    """Turns text into token ids and back."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        bos_ids: Sequence[int] = (),
        eos_token_ids: Iterable[int] = (),
        named_tokens: Mapping[str, str] | None = None,
        templates: Mapping[str, str] | None = None,
        merge: Callable[[list[int]], list[int]] | None = None,
    ) -> None:
        """`bos_ids` open every prompt; `named_tokens` are a template's variables, such as eos_token.

        `merge` joins the backend's ids, for a vocabulary whose merges the backend cannot express.
        """
        backend.no_truncation()
        backend.no_padding()
        self.vocab_size: int = max(backend.get_vocab().values()) + 1
        self.eos_token_ids = frozenset(eos_token_ids)
        self._backend = backend
        self._bos_ids = list(bos_ids)
        self._merge = merge or list
        self._added = backend.get_added_tokens_decoder()
        self._markers = Markers(backend)
        self._template = ChatTemplate(templates or {}, named_tokens or {}, self._markers)
        self._pieces: dict[int, bytes] = {}
        self._byte_level = self._join(["Ġ"]) == " "
        # SentencePiece puts a space before the text, which decoding takes off again.
        self._drops_first_space = self._join(["▁a", "▁a"]) == "a a" or backend.decoder is None

    @checking_keywords()
    def encode(self, text: str) -> list[int]:
        """The ids that `generate` uses for this prompt. Markers such as <|im_end|> become their tokens."""
        if not isinstance(text, str):
            raise RequestError(f"the text to encode must be a string, not {brief(text)}")
        check_unicode("the text", text)
        ids = self._merge(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        return ids if ids[: len(self._bos_ids)] == self._bos_ids else self._bos_ids + ids

    @checking_keywords()
    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids that `chat` uses for one conversation, up to where the reply begins."""
        return encode_chat(self, messages, tools, template_kwargs)

    @checking_keywords()
    def decode(self, ids: Iterable[int]) -> str:
        """The text of the ids. Special tokens, and ids beyond the tokenizer, have none."""
        ids = unwrap(ids)
        if not isinstance(ids, Iterable) or isinstance(ids, str | bytes):
            raise RequestError(f"the ids to decode must be a list of integers, not {brief(ids)}")
        pieces = (self._piece(check_integer("each token id", token, 0, 2**31 - 1)) for token in ids)
        text = b"".join(pieces).decode(errors="replace")
        return text.removeprefix(" ") if self._drops_first_space else text

    def __repr__(self) -> str:
        return f"<Tokenizer of {self.vocab_size:,} tokens>"

    def _piece(self, token_id: int) -> bytes:
        """What a token adds to the middle of a text. It may be part of a character."""
        piece = self._pieces.get(token_id)
        if piece is None:
            piece = self._pieces[token_id] = self._spell(token_id)
        return piece

    def _spell(self, token_id: int) -> bytes:
        token: str | None = self._backend.id_to_token(token_id)
        if token is None or token_id in self._markers.texts:
            return b""
        if self._byte_level:
            if token_id in self._added or not all(letter in _BYTE_OF_LETTER for letter in token):
                return token.encode()
            return bytes(_BYTE_OF_LETTER[letter] for letter in token)
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return self._join(["a", token])[1:].encode()

    def _join(self, tokens: list[str]) -> str:
        decoder = self._backend.decoder
        return " ".join(tokens) if decoder is None else str(decoder.decode(tokens))


def encode_chat(
    tokenizer: Tokenizer | None,
    messages: object,
    tools: object = None,
    template_kwargs: object = None,
    *,
    continue_final_message: object = False,
    refuse_ignored_tools: bool = False,
    check_length: Callable[[str], None] | None = None,
) -> list[int]:
    """The ids up to where the model's reply begins. Markers in any of the arguments stay text.

    Tools that the template ignores get a warning, unless they are refused. `check_length` gets the rendered
    text before it is tokenised, and raises to refuse it.
    """
    if tokenizer is None:
        raise RequestError("this model has no tokenizer, so it cannot chat; pass token ids to generate")
    prompt = render_chat(
        tokenizer._template,
        messages,
        tools,
        template_kwargs,
        continue_final_message=continue_final_message,
        refuse_ignored_tools=refuse_ignored_tools,
        check_length=check_length,
    )
    return tokenizer._merge(tokenizer._markers.encode(prompt))


def reads_date(tokenizer: Tokenizer | None) -> bool:
    """Whether a conversation's ids may depend on the day."""
    return tokenizer is not None and tokenizer._template.mentions(DATE_KEY)


def decode_token(tokenizer: Tokenizer, token_id: int) -> tuple[bytes, str | None]:
    """The bytes that a token adds to a text, and its name if it is a special token, which adds none."""
    return tokenizer._piece(token_id), tokenizer._markers.texts.get(token_id)


def added_token_id(tokenizer: Tokenizer, name: str) -> int | None:
    """The id of a marker such as <tool_call>, special or not, if it was added to the vocabulary whole."""
    token_id: int | None = tokenizer._backend.token_to_id(name)
    return token_id if token_id in tokenizer._added else None


def once_per_tokenizer(find: Callable[[Tokenizer], _Fact]) -> Callable[[Tokenizer], _Fact]:
    """Keeps a function's result for as long as its tokenizer lives. The result must not refer to that."""
    found: weakref.WeakKeyDictionary[Tokenizer, _Fact] = weakref.WeakKeyDictionary()

    @functools.wraps(find)
    def cached(tokenizer: Tokenizer) -> _Fact:
        if tokenizer not in found:
            found[tokenizer] = find(tokenizer)
        return found[tokenizer]

    return cached


@contextmanager
def reading_tokenizer(source: object) -> Iterator[None]:
    """Turns any fault in a tokenizer's data into a CheckpointError that names its source."""
    try:
        yield
    except CudarunError:
        raise
    except BaseException as error:
        # The tokenizers library raises plain Exceptions, and its panics are not even those.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise CheckpointError(
            f"{source}: the tokenizer is damaged ({type(error).__name__}: {error}); download the model again"
        ) from error
