"""Finds what a grammar leaves no choice about, so that it can be drafted."""

import contextlib
from itertools import groupby

import numpy as np

from cudarun.errors import RequestError
from cudarun.text.continuation import encode_continuation
from cudarun.text.matcher import Matcher, next_masks

_MOST_ATOMS = 48


def forced_tokens(matcher: Matcher) -> list[int]:
    """The text that must come next, in the tokenizer's usual tokens. A model may still spell it otherwise."""
    vocabulary, atoms = matcher.grammar.vocabulary, _forced_atoms(matcher)
    tokens: list[int] = []
    for is_special, group in groupby(atoms, vocabulary.special_names.__contains__):
        run = list(group)
        if not is_special:
            with contextlib.suppress(UnicodeDecodeError, RequestError):  # then its bytes will do
                text = b"".join(vocabulary.pieces[atom] for atom in run)
                usual = encode_continuation(vocabulary.text_tokenizer, text.decode())
                if b"".join(vocabulary.pieces[token] for token in usual if token < vocabulary.size) == text:
                    run = usual
        tokens += run
    return tokens


def _forced_atoms(matcher: Matcher) -> list[int]:
    """Follows the masks for as long as they allow only one byte or special token."""
    atoms: list[int] = []
    while len(atoms) < _MOST_ATOMS and (atom := _only_atom(matcher)) is not None:
        matcher = matcher if atoms else matcher.fork()
        matcher.consume(atom)
        atoms.append(atom)
    return atoms


def _only_atom(matcher: Matcher) -> int | None:
    vocabulary, (mask,) = matcher.grammar.vocabulary, next_masks([matcher])
    atoms = vocabulary.atoms
    allowed = atoms[np.frombuffer(mask, np.uint8)[atoms >> 3] >> (atoms & 7) & 1 == 1]
    is_forced = len(allowed) == 1 and allowed[0] != vocabulary.size and matcher.error is None
    return int(allowed[0]) if is_forced else None
