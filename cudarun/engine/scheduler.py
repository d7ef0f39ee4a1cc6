"""Decides what each step computes.

Sequences are admitted in order of arrival and preempted in the reverse order, so the oldest always
advances. The scheduler never waits for a sample: a decoding row asks for its slot's last one.
"""

from collections import OrderedDict

from cudarun.engine.counters import Counters
from cudarun.engine.pages import PagePool, extend_keys, pages_for
from cudarun.engine.plan import StepPlan, row_work
from cudarun.engine.request import Sequence
from cudarun.protocol import PAGE_TOKENS, Runner

# Decoding sequences wait for the whole step, so the prefill beside them is limited to the work of this
# many rows at the start of a prompt. docs/performance.md has the wait that results.
WORK_BESIDE_DECODE = 6144


class Scheduler:
    """A sequence is waiting, or holds a slot: as the one being prefilled, or as one of those decoding."""

    def __init__(
        self, runner: Runner, pool: PagePool, max_batch: int, prefix_cache: bool, counters: Counters
    ) -> None:
        self.pool = pool
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._runner = runner
        self._max_batch = max_batch
        self.prefix_cache = prefix_cache
        self._counters = counters
        self._free_slots = list(reversed(range(max_batch)))
        self._prefilling: Sequence | None = None
        self._decoding: dict[Sequence, None] = {}  # the oldest first
        self._page_copies: list[tuple[int, int]] = []  # for the next step

    @property
    def running(self) -> int:
        return self._max_batch - len(self._free_slots)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Takes back whatever the sequence holds. Its full pages stay cached."""
        self.waiting.pop(sequence, None)
        if sequence.slot < 0:
            return
        self._decoding.pop(sequence, None)
        if self._prefilling is sequence:
            self._prefilling = None
        self._publish(sequence)
        self.pool.release(sequence.pages)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.pages = -1, []

    def schedule(self, decode: bool) -> StepPlan | None:
        """The next step, which the caller must submit, or None if nothing can run."""
        copies, self._page_copies = self._page_copies, []
        plan = StepPlan(copies)
        if decode:
            for sequence in [s for s in self._decoding if not s.position % PAGE_TOKENS]:
                self._add_page(plan, sequence)
            plan.decode(list(self._decoding))
        prefilled = self._prefill(plan)
        if not plan.rows:
            self._page_copies = copies
            return None
        # The plan is complete, so later steps may now share the pages that it fills, and reuse the
        # slots and pages of the sequences that it finishes.
        for sequence in prefilled:
            self._publish(sequence)
        for sequence in [s for s in self._decoding if not s.samples_left]:
            self.remove(sequence)
        return plan

    def _add_page(self, plan: StepPlan, sequence: Sequence) -> None:
        """Finds a page for the sequence's next row, preempting the youngest sequences, or even this one."""
        while sequence.slot >= 0:
            if pages := self.pool.take(1):
                plan.add_page(sequence, pages[0])
                return
            youngest = self._prefilling or next(reversed(self._decoding))
            self.remove(youngest)
            self.add(youngest)
            self.waiting.move_to_end(youngest, last=False)
            self._counters.preemptions += 1

    def _prefill(self, plan: StepPlan) -> list[Sequence]:
        """Fills the rest of the step with chunks of prompts, and returns whose they are."""
        prefilled = []
        while self._has_room(plan):
            sequence = self._prefilling = self._prefilling or self._admit(plan)
            if sequence is None:
                break
            prefilled.append(sequence)
            if not self._add_chunk(plan, sequence):
                break
            self._prefilling = None
            self._decoding[sequence] = None
            if sequence.samples_left:
                plan.sample(sequence)
                self._fork(plan, sequence)
        return prefilled

    def _has_room(self, plan: StepPlan) -> bool:
        if plan.decode_rows and plan.prefill_work >= WORK_BESIDE_DECODE:
            return False
        return plan.rows < self._runner.max_rows and len(plan.owners) < self._runner.max_outputs

    def _room(self, plan: StepPlan, position: int) -> int:
        """How many rows of a prompt, from `position` on, may still join the step. At least one."""
        rows = self._runner.max_rows - plan.rows
        if not plan.decode_rows:
            return rows
        left = WORK_BESIDE_DECODE - plan.prefill_work
        most = left / row_work(position)
        return max(min(rows, int(left / row_work(position + most / 2))), 1)

    def _add_chunk(self, plan: StepPlan, sequence: Sequence) -> bool:
        """Adds as many of the sequence's tokens as fit, and says if they were its last."""
        request = sequence.request
        tokens = sequence.tokens() if sequence.samples_left else request.prompt[: len(request.targets)]
        end = min(len(tokens), sequence.position + self._room(plan, sequence.position))
        if sequence.scores_prompt and not sequence.token_ids:
            end = min(end, request.targets_submitted + self._runner.max_outputs - len(plan.owners))
        self._counters.prefilled_tokens += end - sequence.position
        plan.prefill(sequence, tokens[sequence.position : end])
        if sequence.scores_prompt:
            plan.score(sequence)
        request.prefilled = max(request.prefilled, min(end, len(request.prompt)))
        return end == len(tokens)

    def _admit(self, plan: StepPlan) -> Sequence | None:
        """Starts the first waiting sequence, if there is a slot for it and pages for all its tokens."""
        sequence = next(iter(self.waiting), None)
        if sequence is None or not self._free_slots or sequence.sample_in_flight:
            return None
        request, tokens = sequence.request, sequence.tokens()
        # A row whose logits are still wanted has to be computed, even if its page is cached.
        reusable = len(tokens) - 1
        if sequence.scores_prompt and not sequence.token_ids:
            reusable = request.targets_submitted
        cached = self.pool.take_prefix(self._keys(sequence, reusable))
        # A spare page for each running sequence keeps the newcomer from being preempted at once.
        new = self.pool.take(pages_for(len(tokens)) - len(cached), spare=self.running)
        if new is None:
            self.pool.release(cached)
            return None
        self._start(plan, sequence, cached + new, len(cached) * PAGE_TOKENS)
        self._counters.cached_tokens += sequence.position
        if request.cached_tokens is None:
            request.cached_tokens = sequence.position
        return sequence

    def _fork(self, plan: StepPlan, leader: Sequence) -> None:
        """Lets the leader's waiting siblings sample from its prompt's last row, and share its pages.

        Those that do not fit now will find the full pages in the cache.
        """
        full, partial = divmod(leader.position, PAGE_TOKENS)
        shared = leader.pages[:full]
        needs_copy = partial > 0 and leader.samples_left > 0
        while self.waiting and self._free_slots and len(plan.owners) < self._runner.max_outputs:
            sibling = next(iter(self.waiting))
            fresh = sibling.samples_left == leader.request.max_tokens and not leader.token_ids
            if sibling.request is not leader.request or not fresh:
                return
            own = self.pool.take(int(needs_copy), spare=self.running if leader.samples_left else 0)
            if own is None:
                return
            # The next step copies before it writes, so the source survives even if it is released.
            self._page_copies += [(leader.pages[full], page) for page in own]
            self.pool.share(shared)
            sibling.page_keys = self._keys(leader, leader.position)
            self._start(plan, sibling, shared + own, leader.position)
            self._decoding[sibling] = None
            plan.sample(sibling)

    def _start(self, plan: StepPlan, sequence: Sequence, pages: list[int], position: int) -> None:
        del self.waiting[sequence]
        sequence.slot, sequence.pages, sequence.position = self._free_slots.pop(), pages, position
        plan.start(sequence)

    def _publish(self, sequence: Sequence) -> None:
        self.pool.publish(self._keys(sequence, sequence.position), sequence.pages)

    def _keys(self, sequence: Sequence, tokens: int) -> list[bytes]:
        """The keys of the full pages among its first `tokens`, as far as their content is known."""
        pages = tokens // PAGE_TOKENS
        if len(sequence.page_keys) < pages:
            # Without the prefix cache, a request can find only the pages that it wrote itself.
            root = b"" if self.prefix_cache else sequence.request.salt
            extend_keys(sequence.page_keys, root, sequence.tokens())
        return sequence.page_keys[:pages]
