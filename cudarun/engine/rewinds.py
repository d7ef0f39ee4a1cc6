"""Takes rejected drafts back out of recurrent states.

The keys and values of a rejected row are simply overwritten, but a state cannot be run backwards. So it is
copied before a draft. After a rejection the sequence goes on with the copy, and its next step first replays
the rows that were accepted.
"""

from cudarun.engine.pages import PagePool
from cudarun.engine.plan import StepPlan
from cudarun.engine.request import Sequence


class Rewinds:
    def __init__(self, pool: PagePool) -> None:
        self.behind: dict[Sequence, int] = {}  # how many rows the next step has to replay
        self._pool = pool
        self._copies: dict[Sequence, list[int]] = {}

    def prepare(self, plan: StepPlan, sequence: Sequence, spare: int) -> bool:
        """Says whether the sequence may have a draft in this step. It has then been given a copy."""
        if sequence in self.behind or (pages := self._pool.borrow(len(sequence.state), spare)) is None:
            return False
        plan.copy_pages(sequence.state, pages)
        self._copies[sequence] = pages
        return True

    def settle(self, sequence: Sequence, accepted: int, was_rejected: bool) -> None:
        if was_rejected:
            sequence.state, self._copies[sequence] = self._copies[sequence], sequence.state
            self.behind[sequence] = 1 + accepted
        self._pool.release(self._copies.pop(sequence))

    def forget(self, sequence: Sequence) -> None:
        self.behind.pop(sequence, None)
        if sequence in self._copies:
            self._pool.release(self._copies.pop(sequence))
