"""Prepares a tokenizer for llguidance, once for all the grammars of a model."""

import re
from types import SimpleNamespace

import numpy as np
from llguidance import LLExecutor, LLTokenizer, TokenizerWrapper

from cudarun.text.mask_cache import MaskCache
from cudarun.text.outline import Reach
from cudarun.text.tokenizer import Tokenizer, decode_token

_NAMED_IN_LARK = re.compile(r"<[^<>\s]+>")

# llguidance allows a whole slice of the vocabulary at once if its pattern fits, and otherwise tries each
# token. With these lengths, some slice still fits near the end of a string that has a maxLength.
_IN_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [
    r"[ \n\r\t]+",
    *(f"{_IN_STRING}{{1,{most}}}" for most in (1, 2, 3, 4, 5, 6, 8, 10, 14, 20, 30, "")),
]


class Vocabulary:
    """A tokenizer as llguidance sees it, the threads that compute its masks, and the known masks.

    After the `size` tokens that can be drawn comes one more, which is llguidance's end of sequence. It
    stands in for the real ones, because the tokens that end a sequence differ from request to request.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: frozenset[int]) -> None:
        self.size = size
        self.special_names: dict[int, str] = {}  # no text of a grammar matches these tokens
        tokens = []
        for token in range(size):
            piece, name = decode_token(tokenizer, token)
            tokens.append(name.encode() if name else piece)
            # Markers such as <think> and <tool_call> are often not flagged as special.
            is_marker = token in tokenizer._added and _NAMED_IN_LARK.fullmatch(piece.decode(errors="replace"))
            if tokens[-1] and (name or is_marker or token in eos_ids):
                self.special_names[token] = tokens[-1].decode(errors="replace")
        self.newline_ids = frozenset(i for i, piece in enumerate(tokens) if piece in (b"\n", b"\n\n"))
        source = SimpleNamespace(
            tokens=[*tokens, b"<end of the grammar>"],
            special_token_ids=[*self.special_names, size],
            eos_token_id=size,
            bos_token_id=None,
        )
        self.tokenizer = LLTokenizer(_Untokenizing(source), slices=_SLICES)
        self.text_tokenizer, self.pieces = tokenizer, tokens
        # Any answer can be written with these: a token for each byte, the special tokens, and the end.
        of_byte = {
            piece: i for i, piece in enumerate(tokens) if len(piece) == 1 and i not in self.special_names
        }
        self.atoms = np.array([*of_byte.values(), *self.special_names, size])
        # An array's first item needs no comma.
        self.reach = Reach(max(map(len, tokens)), items=1 + max(piece.count(b",") for piece in tokens))
        self.executor = LLExecutor()
        self.known_masks = MaskCache()


class _Untokenizing(TokenizerWrapper):
    """llguidance requires a function that tokenises, which grammar.py's `no_forcing` leaves unused."""

    def __call__(self, s: str) -> list[int]:
        return []
