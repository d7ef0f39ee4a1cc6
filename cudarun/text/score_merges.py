"""SentencePiece's rule for merging: join the neighbours whose union scores best, and of equals the leftmost.

With distinct scores that is BPE, in which every way to cut a token in two is a merge, and the tokenizers
library runs it. The library has no equal ranks, so a vocabulary with equal scores is merged here instead.
"""

import heapq
from collections.abc import Mapping, Sequence


class ScoreMerges:
    """The merges of one vocabulary."""

    def __init__(self, vocab: Mapping[str, int], scores: Sequence[float]) -> None:
        """`vocab` holds the ordinary tokens. No other takes part in a merge."""
        self._scores = scores
        self._texts = {token: text for text, token in vocab.items()}
        self._unions = {
            (vocab[text[:cut]], vocab[text[cut:]]): token
            for text, token in vocab.items()
            for cut in range(1, len(text))
            if text[:cut] in vocab and text[cut:] in vocab
        }

    def ranked(self) -> list[tuple[str, str]] | None:
        """The merges for BPE, best first, or None if equal scores leave them without an order."""
        # Llama's runs of spaces share a score, but need no more than an order: in a run, the leftmost pair
        # is the one with the longest left half.
        words = {token for token in self._unions.values() if self._texts[token].strip("▁")}
        if len({self._scores[token] for token in words}) < len(words):
            return None
        order = sorted(
            (-self._scores[union], -len(self._texts[left]), self._texts[left], self._texts[right])
            for (left, right), union in self._unions.items()
        )
        return [(left, right) for _, _, left, right in order]

    def apply(self, ids: list[int]) -> list[int]:
        """Merges the ids of single characters. A union takes the position of its left half."""
        absent = -1
        tokens = [*ids, absent]  # the extra one is the neighbour of both the first and the last
        following = list(range(1, len(tokens) + 1))
        preceding = list(range(-1, len(ids)))
        queue: list[tuple[float, int, int]] = []

        def union_at(left: int) -> int | None:
            if tokens[left] == absent:
                return None
            return self._unions.get((tokens[left], tokens[following[left]]))

        def offer(left: int) -> None:
            if (union := union_at(left)) is not None:
                heapq.heappush(queue, (-self._scores[union], left, union))

        for position in range(len(ids)):
            offer(position)
        while queue:
            _, left, union = heapq.heappop(queue)
            if union_at(left) != union:  # one of the halves has joined another since
                continue
            right = following[left]
            tokens[left], tokens[right] = union, absent
            following[left] = following[right]
            preceding[following[left]] = left
            offer(preceding[left])
            offer(left)
        return [token for token in tokens if token != absent]
