"""What a reply is split into, whichever way its model marks the parts."""

import hashlib
import string
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from cudarun.text.calls.bodies import Function
from cudarun.text.calls.tools import ToolUse
from cudarun.text.stream import TextStream
from cudarun.text.tokenizer import Tokenizer

# Mistral's templates take only ids of nine letters and digits.
_ID_LETTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9
_TOKENS_PER_SLICE = 128


@dataclass
class ToolCall:
    """A model's request to run one of the tools."""

    id: str  # the same prompt and reply give the same id
    name: str
    arguments: dict[str, Any]


@dataclass
class Parts:
    """A reply, or what it has gained. Its reasoning comes before the rest."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    @classmethod
    def joined(cls, pieces: Sequence["Parts"]) -> "Parts":
        return cls(
            "".join(piece.reasoning for piece in pieces),
            "".join(piece.content for piece in pieces),
            [call for piece in pieces for call in piece.calls],
        )


class CallIds:
    """Names the calls of one reply, by a hash of its prompt and its calls so far."""

    def __init__(self, prompt_digest: bytes) -> None:
        self._hash = hashlib.blake2b(prompt_digest)

    def name(self, body: str, functions: Iterable[Function]) -> Iterator[ToolCall]:
        """`body` is the text from which the functions were read."""
        self._hash.update(body.encode())
        for function in functions:
            self._hash.update(b"\0")
            letters = (_ID_LETTERS[byte % len(_ID_LETTERS)] for byte in self._hash.digest()[:_ID_LENGTH])
            yield ToolCall("".join(letters), function.name, function.arguments)


class Parser(Protocol):
    """Reads one sequence."""

    def push(self, token_ids: Iterable[int], text: str, last: bool = False, cut_off: bool = False) -> Parts:
        """Takes new tokens and their text. `cut_off` says that the reply has run out of tokens."""


class ReplyFormat(ABC):
    """What to look for in the replies to one prompt."""

    text_hides_thought: bool  # the text alone would not show where a thought is
    may_split: bool  # otherwise all of every reply is content

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special_tokens: bool, use: ToolUse | None
    ) -> None:
        self.use = use
        self.new_decoder = partial(TextStream, tokenizer, prompt_ids, (), skip_special_tokens)
        self.prompt_digest = hashlib.blake2b(array("q", prompt_ids) if use else b"").digest()

    @property
    @abstractmethod
    def begun_part(self) -> str | None:
        """What the prompt has begun, if that keeps a grammar of tool calls from starting afresh."""

    @abstractmethod
    def new_parser(self) -> Parser: ...

    @abstractmethod
    def reasoning_tokens(self, token_ids: list[int]) -> int:
        """How many of a reply's tokens are its thought, with the markers."""

    def parse(self, token_ids: list[int], text: str, cut_off: bool) -> Iterator[Parts]:
        """A finished reply, in pieces that are each quick to make."""
        parser = self.new_parser()
        yield parser.push([], text)
        for start in range(0, len(token_ids), _TOKENS_PER_SLICE):
            yield parser.push(token_ids[start : start + _TOKENS_PER_SLICE], "")
        yield parser.push([], "", last=True, cut_off=cut_off)
