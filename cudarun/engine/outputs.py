"""What a step will return, and which sequence each result belongs to."""

from collections.abc import Iterable
from dataclasses import dataclass

from cudarun.engine.masks import Constraint
from cudarun.engine.request import Sequence
from cudarun.protocol import SAMPLE, Experts
from cudarun.text.grammar import GrammarError


@dataclass(frozen=True)
class Scored:
    """A run of outputs that score consecutive prompt positions."""

    sequence: Sequence
    outputs: slice


@dataclass(frozen=True)
class Draft:
    """Guesses at a sequence's next tokens. Output `first_output + i` samples in the place of token i."""

    sequence: Sequence
    tokens: list[int]
    first_output: int

    def count_accepted(self, samples: list[int]) -> int:
        pairs = zip(self.tokens, samples[self.first_output :], strict=False)
        return next(
            (index for index, (token, sample) in enumerate(pairs) if token != sample), len(self.tokens)
        )


class Outputs:
    """A step's plan adds them. The engine keeps them until the step's results come."""

    def __init__(self) -> None:
        # These four have an entry for each output.
        self.rows: list[int] = []
        self.slots: list[int] = []
        self.targets: list[int] = []
        self.owners: list[Sequence | None] = []  # None where it scores a prompt, or follows a wrong draft

        self.scored: list[Scored] = []
        self.drafts: list[Draft] = []
        self.masked: dict[int, Sequence] = {}  # by output
        self.mask_errors: dict[int, GrammarError] = {}  # likewise; they count only if the output does
        self.logged: list[int] = []  # the outputs whose rows' experts are wanted
        self.logged_chunks: list[tuple[Experts, slice]] = []  # parts of prompts' logs, and their rows

    def add_samples(self, owners: list[Sequence], slots: list[int], rows: Iterable[int]) -> None:
        self.rows += rows
        self.slots += slots
        self.targets += [SAMPLE] * len(slots)
        self.owners += owners

    def add_scores(self, sequence: Sequence, first_row: int, targets: list[int]) -> None:
        count, first = len(targets), len(self.owners)
        self.scored.append(Scored(sequence, slice(first, first + count)))
        self.rows += range(first_row, first_row + count)
        self.slots += [sequence.slot] * count
        self.targets += targets
        self.owners += [None] * count

    def disown_rejected(self, draft: Draft, accepted: int) -> None:
        """Takes their owner from the outputs that assumed a wrong token."""
        for output in range(accepted + 1, len(draft.tokens) + 1):
            self.owners[draft.first_output + output] = None

    def mark_masked(self) -> None:
        """Marks the outputs that must wait for a mask, once the plan is complete."""
        for output, owner in enumerate(self.owners):
            if owner and owner.constraint and owner.constraint.applies:
                self.masked[output] = owner

    def constraints(self) -> dict[int, Constraint | None]:
        """Of each masked output, once the earlier steps' tokens are back. None needs no mask after all."""
        constraints = {output: sequence.constraint for output, sequence in self.masked.items()}
        for draft in self.drafts:
            if constraint := constraints.get(draft.first_output):
                constraints.update(enumerate(constraint.ahead(draft.tokens), draft.first_output + 1))
        return constraints

    def mark_logged(self) -> None:
        """Marks the outputs whose experts are wanted, once the plan is complete."""
        self.logged = [output for output, owner in enumerate(self.owners) if owner and owner.request.experts]

    def log_experts(self, experts: Experts) -> None:
        """Hands out the step's experts, once wrong drafts have lost their owners."""
        for part_of_log, rows in self.logged_chunks:
            part_of_log[:] = experts[rows]
        for output in self.logged:
            if (owner := self.owners[output]) and (log := owner.request.experts):
                log.add(owner.index, experts[self.rows[output]])
