"""The experts that a request's tokens chose, for `return_experts`."""

import numpy as np

from cudarun.protocol import Experts


class ExpertLog:
    """All the sequences of a request share the rows of its prompt but the last.

    Every later row is one from which a sequence sampled, and is kept with that sample. So a row that is
    computed again, or holds a wrong draft, adds nothing.
    """

    def __init__(self, prompt_tokens: int, shape: tuple[int, int], sequences: int) -> None:
        self.prompt: Experts = np.empty((prompt_tokens - 1, *shape), np.int16)
        self.submitted = 0  # rows of `prompt`; the others must be computed even if their pages are cached
        self._sampled: list[list[Experts]] = [[] for _ in range(sequences)]

    def add(self, sequence: int, row: Experts) -> None:
        self._sampled[sequence].append(row.copy())  # a view would keep the whole step's

    def between(self, sequence: int, first: int, end: int) -> Experts:
        """The rows from which its tokens `first` to `end` were drawn. With token 0 come all the prompt's."""
        sampled = np.stack(self._sampled[sequence][first:end])
        return sampled if first else np.concatenate([self.prompt, sampled])
