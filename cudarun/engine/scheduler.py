"""Decides what each step computes.

Sequences are admitted in order of arrival and preempted in the reverse order, so the oldest always
advances. A decoding row asks for its slot's last sample, so the scheduler need not wait for that. Only after
a step with drafts must it be told the results, through `settle`, before it plans another.
"""

from collections import OrderedDict
from itertools import islice

from cudarun.engine.counters import Counters
from cudarun.engine.holdings import Holdings
from cudarun.engine.outputs import Draft
from cudarun.engine.pages import PagePool
from cudarun.engine.plan import StepPlan
from cudarun.engine.request import Sequence
from cudarun.engine.rewinds import Rewinds
from cudarun.engine.snapshots import Snapshots
from cudarun.engine.speculation import Speculation
from cudarun.engine.windows import Windows
from cudarun.protocol import PAGE_TOKENS, Ints, Runner

# Decoding sequences wait for the whole step, so the prefill beside an interactive one is limited to the work
# of this many rows at the start of a prompt. docs/performance.md has the wait that results.
_WORK_BESIDE_INTERACTIVE = 6144
_ATTENTION_DOUBLES_AT = 8192  # at about this position, a row's attention takes as long as all its other work


class Scheduler:
    """A sequence is waiting, or holds a slot: as one of those being prefilled, or of those decoding.

    Prompts are prefilled one after another, except that the next begins when one pauses: for a snapshot,
    for its window to move on, or for the continuations of its context to be forked. So a sequence may be
    decoding while an older one is still being prefilled.
    """

    def __init__(
        self,
        runner: Runner,
        pool: PagePool,
        max_batch: int,
        prefix_cache: bool,
        speculate: bool,
        counters: Counters,
    ) -> None:
        self.pool = pool
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._runner = runner
        self.speculate = speculate
        self._counters = counters
        self._free_slots = list(reversed(range(max_batch)))
        self._running: dict[Sequence, None] = {}  # the oldest first
        self._prefilling: dict[Sequence, None] = {}  # likewise
        self._decoding: dict[Sequence, None] = {}  # in the order in which their prefills ended
        self._page_copies: list[tuple[int, int]] = []  # for the next step
        self.holdings = _holdings_for(runner, pool, prefix_cache)
        self._speculation = Speculation(runner, max_batch)
        self._rewinds = Rewinds(pool)
        self._lacks_pages = False  # for the first waiting sequence, and none has left since

    @property
    def running(self) -> int:
        return len(self._running)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Takes back whatever the sequence holds. Its full pages stay cached."""
        self.waiting.pop(sequence, None)
        self._lacks_pages = False
        if sequence.slot < 0:
            return
        del self._running[sequence]
        self._decoding.pop(sequence, None)
        self._prefilling.pop(sequence, None)
        self._speculation.forget(sequence)
        self._rewinds.forget(sequence)
        self.holdings.publish(sequence)
        self.holdings.end(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = -1

    def schedule(self, decode: bool) -> StepPlan | None:
        """The next step, which the caller must submit, or None if nothing can run."""
        copies, self._page_copies = self._page_copies, []
        plan = StepPlan(copies)
        advancing = self._running if decode else self._prefilling
        growing = [s for s in advancing if not s.position % PAGE_TOKENS]
        if self._prefilling:
            growing = [s for s in growing if s in self._decoding or self.holdings.is_stalled(s)]
        if growing:
            self.holdings.move_on(growing)
            self._grow(plan, growing)
            self.holdings.begin_pages(plan, growing)
        if decode:
            self._decode(plan)
        # Runs may take all the decode rows that a step can have, and a chunk of one token would be another.
        prefilled = [] if plan.has_decode_runs else self._prefill(plan)
        if not plan.rows:
            self._page_copies = copies
            return None
        # The plan is complete, so later steps may now share the pages that it fills, and reuse the
        # slots and pages of the sequences that it finishes.
        for sequence in prefilled:
            self.holdings.publish(sequence)
        self.holdings.move_on(prefilled)
        for sequence in [s for s in self._decoding if not s.samples_left]:
            self.remove(sequence)
        return plan

    def settle(self, draft: Draft, accepted: int) -> None:
        """Moves a running sequence past the accepted tokens of its draft."""
        sequence, was_rejected = draft.sequence, accepted < len(draft.tokens)
        sequence.position += accepted
        sequence.samples_left -= accepted
        self._speculation.record(sequence, accepted, was_rejected)
        if sequence.state:
            self._rewinds.settle(sequence, accepted, was_rejected)
        self._counters.drafted_tokens += len(draft.tokens)
        self._counters.accepted_tokens += accepted

    def _decode(self, plan: StepPlan) -> None:
        sequences, behind = list(self._decoding), self._rewinds.behind
        drafts = self._draft(plan, sequences)
        if not drafts and not behind:
            plan.decode(sequences)
            return
        plan.decode([sequence for sequence in sequences if sequence not in drafts and sequence not in behind])
        for sequence in behind | drafts:
            plan.decode_run(sequence, behind.pop(sequence, 0), drafts.get(sequence))

    def _draft(self, plan: StepPlan, sequences: list[Sequence]) -> dict[Sequence, Ints]:
        """Prompts come first: a step that could prefill has no drafts."""
        may_admit = self.waiting and self._free_slots and not self._lacks_pages
        if not (self.speculate and sequences) or self._prefilling or may_admit:
            return {}
        drafts = self._speculation.propose(sequences, len(sequences) + sum(self._rewinds.behind.values()))
        return {
            sequence: tokens
            for sequence, tokens in drafts.items()
            if not sequence.state or self._rewinds.prepare(plan, sequence, spare=self.running)
        }

    def _grow(self, plan: StepPlan, sequences: list[Sequence]) -> None:
        """Finds room for each one's next row, preempting the youngest sequences, or even that one.

        They come oldest first, and before the plan has any row. So it holds nothing of those preempted.
        """
        for sequence in sequences:
            while sequence.slot >= 0 and not self.holdings.grow(plan, sequence):
                youngest = next(reversed(self._running))
                self.remove(youngest)
                self.add(youngest)
                self.waiting.move_to_end(youngest, last=False)
                self._counters.preemptions += 1

    def _prefill(self, plan: StepPlan) -> list[Sequence]:
        """Fills the rest of the step with chunks of prompts, and returns whose they are."""
        prefilled, begun = [], iter(list(self._prefilling))
        plan.is_interactive = plan.decode_rows > 0 and any(s.request.interactive for s in self._decoding)
        while self._has_room(plan):
            sequence = next(begun, None) or self._admit(plan)
            if sequence is None:
                break
            prefilled.append(sequence)
            request = sequence.request
            tokens = sequence.tokens() if sequence.samples_left else request.prompt[: len(request.targets)]
            end = min(len(tokens), self._chunk_end(plan, sequence))
            pause = self._prepare_chunk(plan, sequence, end)
            self._add_chunk(plan, sequence, tokens[sequence.position : min(pause or end, end)])
            if sequence.position == len(tokens):
                del self._prefilling[sequence]
                self._decoding[sequence] = None
                if sequence.samples_left:
                    plan.sample(sequence)
                    self._fork_samples(plan, sequence)
            elif sequence.position != pause:
                break
            elif pause == request.first_target:
                self._fork_continuations(plan, sequence)
        return prefilled

    def _prepare_chunk(self, plan: StepPlan, sequence: Sequence, end: int) -> int | None:
        """Returns where the sequence has to pause next."""
        pause = self.holdings.prepare_chunk(plan, sequence, end, self.running)
        fork_at = sequence.request.first_target
        if sequence.position < fork_at and self._next_sibling(sequence):
            return min(pause or fork_at, fork_at)
        return pause

    def _has_room(self, plan: StepPlan) -> bool:
        if plan.is_interactive and plan.prefill_work >= _WORK_BESIDE_INTERACTIVE:
            return False
        return plan.rows < self._runner.max_rows and len(plan.outputs.owners) < self._runner.max_outputs

    def _room(self, plan: StepPlan, position: int) -> int:
        """How many rows of a prompt, from `position` on, may still join the step. At least one."""
        rows = self._runner.max_rows - plan.rows
        if not plan.is_interactive:
            return rows
        left = _WORK_BESIDE_INTERACTIVE - plan.prefill_work
        # Later rows cost more. So a first estimate of the chunk serves to find the cost of its middle row.
        estimate = left / _row_work(position)
        return max(min(rows, int(left / _row_work(position + estimate / 2))), 1)

    def _chunk_end(self, plan: StepPlan, sequence: Sequence) -> int:
        """How far the step has rows and outputs for the sequence."""
        end = sequence.position + self._room(plan, sequence.position)
        if sequence.scores_prompt and not sequence.token_ids:
            outputs_left = self._runner.max_outputs - len(plan.outputs.owners)
            return min(end, sequence.request.targets_submitted + outputs_left)
        return end

    def _add_chunk(self, plan: StepPlan, sequence: Sequence, tokens: Ints) -> None:
        self._counters.prefilled_tokens += len(tokens)
        plan.prefill_work += len(tokens) * _row_work(sequence.position + len(tokens) / 2)
        plan.prefill(sequence, tokens)
        if sequence.scores_prompt:
            plan.score(sequence)
        request = sequence.request
        request.prefilled = max(request.prefilled, min(sequence.position, len(request.prompt)))

    def _admit(self, plan: StepPlan) -> Sequence | None:
        """Starts the first waiting sequence, if there is a slot for it and room in the cache."""
        sequence = next(iter(self.waiting), None)
        if sequence is None or not self._free_slots or sequence.sample_in_flight:
            return None
        request, tokens = sequence.request, sequence.tokens()
        if any(other.request.is_akin_to(request) for other in self._prefilling):
            return None  # it will be forked from that one
        # A row whose logits or experts are still wanted has to be computed, even if its page is cached.
        reusable = len(tokens) - 1
        if sequence.scores_prompt and not sequence.token_ids:
            reusable = request.targets_submitted
        if (log := request.experts) and log.submitted < len(log.prompt):
            reusable = min(reusable, log.submitted)
        keys = self.holdings.keys(sequence, reusable)
        alone = not any(other.request.is_akin_to(request) for other in islice(self.waiting, 1, 2))
        self._lacks_pages = not self.holdings.start(plan, sequence, keys, len(tokens), self.running, alone)
        if self._lacks_pages:
            return None
        self._give_slot(plan, sequence)
        self._prefilling[sequence] = None
        self._counters.cached_tokens += sequence.position
        if request.cached_tokens is None:
            request.cached_tokens = sequence.position
        return sequence

    def _next_sibling(self, leader: Sequence) -> Sequence | None:
        """The first waiting sequence, if it has the leader's prompt or context."""
        sequence = next(iter(self.waiting), None)
        return sequence if sequence and sequence.request.is_akin_to(leader.request) else None

    def _fork_samples(self, plan: StepPlan, leader: Sequence) -> None:
        """Lets the leader's waiting siblings sample from its prompt's last row."""
        while (sibling := self._next_sibling(leader)) and len(plan.outputs.owners) < self._runner.max_outputs:
            fresh = sibling.samples_left == leader.request.max_tokens and not leader.token_ids
            if not fresh or not self._fork(plan, leader, sibling, writes=leader.samples_left > 0):
                return
            self._decoding[sibling] = None
            plan.sample(sibling)

    def _fork_continuations(self, plan: StepPlan, leader: Sequence) -> None:
        """The leader has paused before its context's last row, where the others begin in the next step."""
        while (sibling := self._next_sibling(leader)) and self._fork(plan, leader, sibling, writes=True):
            self._prefilling[sibling] = None

    def _fork(self, plan: StepPlan, leader: Sequence, sibling: Sequence, writes: bool) -> bool:
        """Starts the sibling where the leader stands. One that does not fit will find its pages cached."""
        if not self._free_slots:
            return False
        copies = self.holdings.fork(leader, sibling, writes, self.running)
        if copies is None:
            return False
        # The next step copies before it writes, so the sources survive even if they are released.
        self._page_copies += copies
        self._give_slot(plan, sibling)
        return True

    def _give_slot(self, plan: StepPlan, sequence: Sequence) -> None:
        del self.waiting[sequence]
        self._running[sequence] = None
        sequence.slot = self._free_slots.pop()
        plan.start(sequence)


def _row_work(position: float) -> float:
    """Roughly what a prefill row costs, against one at the start of a prompt."""
    return 1 + position / _ATTENTION_DOUBLES_AT


def _holdings_for(runner: Runner, pool: PagePool, prefix_cache: bool) -> Holdings:
    if runner.state_pages:
        return Snapshots(pool, prefix_cache, pages_each=runner.state_pages)
    return Windows(pool, prefix_cache, runner.window) if runner.window else Holdings(pool, prefix_cache)
