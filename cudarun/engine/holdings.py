"""Which pages a sequence holds, as it starts, grows, is forked and ends."""

from cudarun.engine.pages import PagePool, extend_keys, pages_for
from cudarun.engine.plan import StepPlan
from cudarun.engine.request import Sequence
from cudarun.protocol import PAGE_TOKENS


class Holdings:
    """For layers that keep every position. `Snapshots` adds recurrent layers, and `Windows` windowed ones.

    `running` is a number of sequences. Each is left room to grow, so that none is preempted at once.
    """

    _pages_to_grow = 1

    def __init__(self, pool: PagePool, prefix_cache: bool) -> None:
        self.prefix_cache = prefix_cache
        self._pool = pool

    def keys(self, sequence: Sequence, tokens: int) -> list[bytes]:
        """The keys of the full pages among its first `tokens`, as far as their content is known."""
        pages = tokens // PAGE_TOKENS
        if len(sequence.page_keys) < pages:
            # Without the prefix cache, a request can find only the pages that it wrote itself.
            root = b"" if self.prefix_cache else sequence.request.salt
            extend_keys(sequence.page_keys, root, sequence.tokens())
        return sequence.page_keys[:pages]

    def start(
        self, plan: StepPlan, sequence: Sequence, keys: list[bytes], length: int, running: int, alone: bool
    ) -> bool:
        """Places it as far along `keys` as the cache allows, if there is room for `length` tokens.

        Unless it is `alone`, others are waiting with the same prompt or context.
        """
        cached = self._pool.take_prefix(keys)
        new = self._take(pages_for(length) - len(cached), running)
        if new is None:
            self._pool.release(cached)
            return False
        sequence.pages, sequence.position = cached + new, len(cached) * PAGE_TOKENS
        return True

    def fork(
        self, leader: Sequence, sibling: Sequence, writes: bool, running: int
    ) -> list[tuple[int, int]] | None:
        """Places the sibling where the leader stands, on the same full pages, if there is room.

        Returns the page copies that have to follow the leader's step.
        """
        shared, to_copy = leader.pages[: leader.position // PAGE_TOKENS], self._to_copy(leader)
        count = self._count_pages(len(sibling.request.prompt)) - len(shared)
        own = self._take(count + len(to_copy), running) if writes else []
        if own is None:
            return None
        self._pool.share(shared)
        sibling.page_keys = self.keys(leader, leader.position)
        sibling.pages, sibling.position = shared + own[:count], leader.position
        self._inherit(sibling, leader, own[count:])
        if not writes:
            return []
        partial = slice(len(shared), pages_for(leader.position))
        return list(zip(to_copy + leader.pages[partial], own[count:] + sibling.pages[partial], strict=True))

    def is_stalled(self, sequence: Sequence) -> bool:
        """Whether it has to grow before its prefill can go on. That happens only at the end of a page."""
        return False

    def grow(self, plan: StepPlan, sequence: Sequence) -> bool:
        """Makes room for the sequence's next row, which begins a page. Says whether there was any."""
        if pages := self._take(1):
            plan.add_page(sequence, pages[0])
        return bool(pages)

    def move_on(self, sequences: list[Sequence]) -> None:
        """Takes back what their next rows no longer need. Their earlier rows must all have been planned."""

    def begin_pages(self, plan: StepPlan, sequences: list[Sequence]) -> None:
        """These sequences have just grown, unless they were preempted."""

    def prepare_chunk(self, plan: StepPlan, sequence: Sequence, end: int, running: int) -> int | None:
        """For a chunk that could go as far as `end`. Returns where the prefill has to pause, if anywhere."""
        return None

    def publish(self, sequence: Sequence) -> None:
        """Offers its full pages to later steps."""
        self._pool.publish(self.keys(sequence, sequence.position), sequence.pages)

    def end(self, sequence: Sequence) -> None:
        self._pool.release(sequence.pages)
        sequence.pages = []

    def _take(self, count: int, running: int = 0) -> list[int] | None:
        return self._pool.take(count, spare=running * self._pages_to_grow)

    def _count_pages(self, tokens: int) -> int:
        return pages_for(tokens)

    def _to_copy(self, leader: Sequence) -> list[int]:
        """What a fork needs its own copy of, apart from a partial page."""
        return []

    def _inherit(self, sibling: Sequence, leader: Sequence, copies: list[int]) -> None:
        """Gives a fork the pages for those copies, and all that it shares besides the leader's full pages."""
