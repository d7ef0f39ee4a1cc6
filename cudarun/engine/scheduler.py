"""Decides what each step computes.

Sequences are admitted in order of arrival and preempted in the reverse order, so the oldest always
advances. A decoding row asks for its slot's last sample, so the scheduler need not wait for that. Only after
a step with drafts must it be told the results, through `settle`, before it plans another.
"""

from collections import OrderedDict
from itertools import takewhile

from cudarun.engine.counters import Counters
from cudarun.engine.pages import PagePool, extend_keys, pages_for
from cudarun.engine.plan import Draft, StepPlan, row_work
from cudarun.engine.request import Sequence, Stripes
from cudarun.engine.rewinds import Rewinds
from cudarun.engine.snapshots import Snapshots
from cudarun.engine.speculation import Speculation
from cudarun.engine.windows import Windows, pages_of
from cudarun.protocol import PAGE_TOKENS, Ints, Runner

# Decoding sequences wait for the whole step, so the prefill beside them is limited to the work of this
# many rows at the start of a prompt. docs/performance.md has the wait that results.
WORK_BESIDE_DECODE = 6144
# A chunk's stripes are all held during its step, and most are left behind at once. So it takes at most this
# many pages for them, which is 3,264 rows of Gemma 4.
CHUNK_STRIPE_PAGES = 512


class Scheduler:
    """A sequence is waiting, or holds a slot: as one of those being prefilled, or of those decoding.

    Prompts are prefilled one after another, except that the next begins when one pauses: for a snapshot,
    for its window to move on, or for the continuations of its context to be forked.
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
        self._max_batch = max_batch
        self.prefix_cache = prefix_cache
        self.speculate = speculate
        self._counters = counters
        self._free_slots = list(reversed(range(max_batch)))
        self._prefilling: dict[Sequence, None] = {}  # the oldest first
        self._decoding: dict[Sequence, None] = {}  # likewise
        self._page_copies: list[tuple[int, int]] = []  # for the next step
        self._snapshots = Snapshots(pool, runner.state_pages) if runner.state_pages else None
        self._windows = Windows(pool, runner.window) if runner.window else None
        self._stripe_pages = runner.window.stripe_pages if runner.window else 0
        self._only_stripes = bool(runner.window and runner.window.in_every_layer)
        self._speculation = Speculation(runner, max_batch)
        self._rewinds = Rewinds(pool)
        self._lacks_pages = False  # for the first waiting sequence, and none has left since

    @property
    def running(self) -> int:
        return self._max_batch - len(self._free_slots)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Takes back whatever the sequence holds. Its full pages stay cached."""
        self.waiting.pop(sequence, None)
        self._lacks_pages = False
        if sequence.slot < 0:
            return
        self._decoding.pop(sequence, None)
        self._prefilling.pop(sequence, None)
        self._speculation.forget(sequence)
        self._rewinds.forget(sequence)
        self._publish(sequence)
        if self._snapshots:
            self.pool.release(self._snapshots.end(sequence) + sequence.state)
            sequence.state = []
        else:
            self.pool.release(self._windows.end(sequence) if self._windows else sequence.pages)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.pages = -1, []

    def schedule(self, decode: bool) -> StepPlan | None:
        """The next step, which the caller must submit, or None if nothing can run."""
        copies, self._page_copies = self._page_copies, []
        plan = StepPlan(copies)
        if decode:
            at_page_end = [s for s in self._decoding if not s.position % PAGE_TOKENS]
            self._move_windows(at_page_end)
            for sequence in at_page_end:
                self._add_page(plan, sequence)
            if self._snapshots and self.prefix_cache:
                for sequence in filter(self._snapshots.is_due, at_page_end):
                    self._snapshots.save_in_reply(plan, sequence, self._keys(sequence, sequence.position))
            self._decode(plan)
        if self._windows:
            for sequence in [s for s in self._prefilling if s.position == s.stripes_end]:
                self._add_page(plan, sequence)
        prefilled = [] if plan.drafts else self._prefill(plan)
        if not plan.rows:
            self._page_copies = copies
            return None
        # The plan is complete, so later steps may now share the pages that it fills, and reuse the
        # slots and pages of the sequences that it finishes.
        for sequence in prefilled:
            self._publish(sequence)
        self._move_windows(prefilled)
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

    def _take(self, count: int, spare: int = 0) -> list[int] | None:
        """As the pool's `take`, but what is held only for later prompts gives way."""
        keeper = self._snapshots or self._windows
        while (pages := self.pool.take(count, spare)) is None:
            if not (keeper and keeper.give_way(count + spare)):
                break
        return pages

    @property
    def _spare(self) -> int:
        """Pages that let each running sequence grow once, so that a newcomer is not preempted at once."""
        return self.running * (self._windows.window.pages_to_grow if self._windows else 1)

    def _move_windows(self, sequences: list[Sequence]) -> None:
        if windows := self._windows:
            for sequence in filter(windows.has_moved, sequences):
                windows.leave_behind(sequence, self._keys(sequence, sequence.position))

    def _add_page(self, plan: StepPlan, sequence: Sequence) -> None:
        """Finds room for the sequence's next row, preempting the youngest sequences, or even this one."""
        lacks_page = not self._only_stripes and sequence not in self._prefilling  # that has all but stripes
        while sequence.slot >= 0:
            if pages := self._take(self._stripe_pages + lacks_page):
                if lacks_page:
                    plan.add_page(sequence, pages.pop())
                if pages:
                    plan.add_stripes(sequence, pages, self._stripe_pages)
                return
            youngest = next(reversed(self._prefilling or self._decoding))
            self.remove(youngest)
            self.add(youngest)
            self.waiting.move_to_end(youngest, last=False)
            self._counters.preemptions += 1

    def _prefill(self, plan: StepPlan) -> list[Sequence]:
        """Fills the rest of the step with chunks of prompts, and returns whose they are."""
        prefilled, begun = [], iter(list(self._prefilling))
        while self._has_room(plan):
            sequence = next(begun, None) or self._admit(plan)
            if sequence is None:
                break
            prefilled.append(sequence)
            pause = self._prepare_chunk(plan, sequence)
            if self._add_chunk(plan, sequence, pause):
                del self._prefilling[sequence]
                self._decoding[sequence] = None
                if sequence.samples_left:
                    plan.sample(sequence)
                    self._fork_samples(plan, sequence)
            elif sequence.position != pause:
                break
            elif pause == sequence.request.first_target:
                self._fork_continuations(plan, sequence)
        return prefilled

    def _prepare_chunk(self, plan: StepPlan, sequence: Sequence) -> int | None:
        """Takes the snapshot or the stripes for which the sequence has paused. Returns its next pause."""
        pause, fork_at = None, sequence.request.first_target
        if self._windows:
            pause = self._add_stripes(plan, sequence)
        if self._snapshots:
            if self._snapshots.next_stop(sequence) == sequence.position:
                self._snapshots.save_at_stop(plan, sequence, self._keys(sequence, sequence.position))
            pause = self._snapshots.next_stop(sequence)
        if sequence.position < fork_at and self._next_sibling(sequence):
            return min(pause or fork_at, fork_at)
        return pause

    def _add_stripes(self, plan: StepPlan, sequence: Sequence) -> int:
        """For as much of the sequence's next chunk as there is room for. Returns where they end."""
        end = min(len(self._to_prefill(sequence)), self._chunk_end(plan, sequence))
        most = sequence.position // PAGE_TOKENS + max(CHUNK_STRIPE_PAGES // self._stripe_pages, 1)
        count = min(pages_for(end), most) - sequence.stripes_end // PAGE_TOKENS
        while count > 0 and not (pages := self._take(count * self._stripe_pages, self._spare)):
            count //= 2
        if count > 0 and pages:
            plan.add_stripes(sequence, pages, self._stripe_pages)
        return sequence.stripes_end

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

    def _to_prefill(self, sequence: Sequence) -> Ints:
        request = sequence.request
        return sequence.tokens() if sequence.samples_left else request.prompt[: len(request.targets)]

    def _chunk_end(self, plan: StepPlan, sequence: Sequence) -> int:
        """How far the step has rows and outputs for the sequence."""
        end = sequence.position + self._room(plan, sequence.position)
        if sequence.scores_prompt and not sequence.token_ids:
            return min(end, sequence.request.targets_submitted + self._runner.max_outputs - len(plan.owners))
        return end

    def _add_chunk(self, plan: StepPlan, sequence: Sequence, pause: int | None) -> bool:
        """Adds as many of the sequence's tokens as fit before `pause`, and says if they were its last."""
        request, tokens = sequence.request, self._to_prefill(sequence)
        end = min(pause or len(tokens), len(tokens), self._chunk_end(plan, sequence))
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
        if any(other.request.is_akin_to(request) for other in self._prefilling):
            return None  # it will be forked from that one
        # A row whose logits or experts are still wanted has to be computed, even if its page is cached.
        reusable = len(tokens) - 1
        if sequence.scores_prompt and not sequence.token_ids:
            reusable = request.targets_submitted
        if (log := request.experts) and log.submitted < len(log.prompt):
            reusable = min(reusable, log.submitted)
        keys = self._keys(sequence, reusable)
        start = self._start_with_window if self._windows else self._start_from_cache
        started = start(plan, sequence, keys, len(tokens))
        if not started and self._snapshots and not self.running:  # it may fit without its snapshot
            started = self._start_from_cache(plan, sequence, [], len(tokens))
        self._lacks_pages = not started
        if not started:
            return None
        self._prefilling[sequence] = None
        self._counters.cached_tokens += sequence.position
        if request.cached_tokens is None:
            request.cached_tokens = sequence.position
        return sequence

    def _start_from_cache(self, plan: StepPlan, sequence: Sequence, keys: list[bytes], length: int) -> bool:
        """Starts it as far along `keys` as the cache allows, if there is room for `length` tokens."""
        snapshots, usable, snapshot = self._snapshots, len(keys), []
        if snapshots:
            keys = list(takewhile(self.pool.has, keys))
            position = snapshots.last_position(keys)
            usable, snapshot = position // PAGE_TOKENS, snapshots.take(keys, position)
        cached = self.pool.take_prefix(keys[:usable])
        new = self._take(pages_for(length) - len(cached) + self._runner.state_pages, self._spare)
        if new is None:
            self.pool.release(cached + snapshot)
            return False
        self._start(plan, sequence, cached, new, len(cached) * PAGE_TOKENS)
        if snapshot:
            plan.copy_pages(snapshot, sequence.state)
        # Without the prefix cache, only its siblings could use its snapshots.
        if snapshots and (self.prefix_cache or self._next_sibling(sequence)):
            snapshots.begin(sequence, keys, snapshot)
        elif snapshot:
            self.pool.release(snapshot)
        return True

    def _start_with_window(self, plan: StepPlan, sequence: Sequence, keys: list[bytes], length: int) -> bool:
        """As `_start_from_cache`. It needs room for one window, and takes more for each chunk if it can."""
        windows = self._windows
        assert windows is not None
        keys = keys if self._only_stripes else list(takewhile(self.pool.has, keys))
        position = sequence.position = windows.last_position(keys)
        cached = sequence.pages = self.pool.take_prefix(keys[: position // PAGE_TOKENS])
        has_siblings = len(sequence.request.unfinished) > 1 or sequence.request.first_target > 0
        windows.begin(sequence, keys, keeps=self.prefix_cache or has_siblings)
        count = 0 if self._only_stripes else pages_for(length) - len(cached)
        new = self._take(count + windows.count_to_start(position, length) * self._stripe_pages, self._spare)
        if new is None:
            self.pool.release(windows.end(sequence))
            sequence.pages = []
            return False
        self._start(plan, sequence, cached, new[:count], position)
        plan.add_stripes(sequence, new[count:], self._stripe_pages)
        return True

    def _next_sibling(self, leader: Sequence) -> Sequence | None:
        """The first waiting sequence, if it has the leader's prompt or context."""
        sequence = next(iter(self.waiting), None)
        return sequence if sequence and sequence.request.is_akin_to(leader.request) else None

    def _fork_samples(self, plan: StepPlan, leader: Sequence) -> None:
        """Lets the leader's waiting siblings sample from its prompt's last row."""
        while (sibling := self._next_sibling(leader)) and len(plan.owners) < self._runner.max_outputs:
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
        """Starts the sibling where the leader stands, on the same full pages, if there is room.

        One that does not fit now will find those pages in the cache.
        """
        if not self._free_slots:
            return False
        full, partial = divmod(leader.position, PAGE_TOKENS)
        count = 0 if self._only_stripes else pages_for(len(sibling.request.prompt)) - full + len(leader.state)
        own = self._take(count + (self._stripe_pages if partial else 0), self._spare) if writes else []
        if own is None:
            return False
        shared = leader.pages[:full]
        self.pool.share(shared)
        sibling.page_keys = self._keys(leader, leader.position)
        if self._windows and writes:
            sibling.stripes = self._fork_stripes(leader, own[count:])
        self._start(plan, sibling, shared, own[:count], leader.position)
        if writes:
            # The next step copies before it writes, so the sources survive even if they are released.
            self._page_copies += zip(leader.state, sibling.state, strict=True)
            if partial and leader.pages:
                self._page_copies.append((leader.pages[full], sibling.pages[full]))
        if keeper := self._snapshots or self._windows:
            keeper.inherit(sibling, leader)
        return True

    def _fork_stripes(self, leader: Sequence, own: list[int]) -> Stripes:
        """Shares the full stripes of the leader's window. `own` gets a copy of a partial one."""
        assert self._windows is not None
        last = leader.position // PAGE_TOKENS
        stripes = {
            i: leader.stripes[i] for i in range(self._windows.window.first_page(leader.position), last)
        }
        self.pool.share(pages_of(stripes))
        if own:
            self._page_copies += zip(leader.stripes[last], own, strict=True)
            stripes[last] = own
        return stripes

    def _start(
        self, plan: StepPlan, sequence: Sequence, shared: list[int], own: list[int], position: int
    ) -> None:
        """The last of its `own` pages hold its state."""
        del self.waiting[sequence]
        if state_pages := self._runner.state_pages:
            own, sequence.state = own[:-state_pages], own[-state_pages:]
        sequence.slot, sequence.pages, sequence.position = self._free_slots.pop(), shared + own, position
        plan.start(sequence)

    def _publish(self, sequence: Sequence) -> None:
        keys = self._keys(sequence, sequence.position)
        if self._windows:
            self._windows.publish(sequence, keys)
        if self._snapshots or self._windows:
            # It may have computed cached pages again. If the older copies stayed, they would be evicted
            # first, from the middle of its prefix.
            self.pool.discard(keys)
        self.pool.publish(keys, sequence.pages)

    def _keys(self, sequence: Sequence, tokens: int) -> list[bytes]:
        """The keys of the full pages among its first `tokens`, as far as their content is known."""
        pages = tokens // PAGE_TOKENS
        if len(sequence.page_keys) < pages:
            # Without the prefix cache, a request can find only the pages that it wrote itself.
            root = b"" if self.prefix_cache else sequence.request.salt
            extend_keys(sequence.page_keys, root, sequence.tokens())
        return sequence.page_keys[:pages]
