"""What running sequences keep in the cache for later prompts, beyond the pages that they need themselves.

With recurrent or windowed layers, a cached prefix can be continued only where the cache also has a snapshot
or a window's stripes. Either is a fixed number of pages, cached under keys made from the key of the page that
it belongs to. A sequence's *trail* holds some of them, so that they are not evicted while it runs. Trails
give way as soon as a sequence needs the memory, so they never cause a preemption.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Generic, TypeVar

from cudarun.engine.holdings import Holdings
from cudarun.engine.pages import PagePool
from cudarun.engine.request import Sequence

Kept = dict[int, list[int]]  # snapshots or stripes, by the index of the page that each belongs to


@dataclass(kw_only=True)
class Trail:
    held: Kept = field(default_factory=dict)


_Trail = TypeVar("_Trail", bound=Trail)


class HoldingsWithTrails(Holdings, Generic[_Trail]):
    """What `Snapshots` and `Windows` have in common. They decide what a trail holds."""

    def __init__(self, pool: PagePool, prefix_cache: bool, pages_each: int) -> None:
        super().__init__(pool, prefix_cache)
        self._pages_each = pages_each  # of a snapshot or a stripe
        self._trails: dict[Sequence, _Trail] = {}  # the oldest first

    def _take(self, count: int, running: int = 0) -> list[int] | None:
        spare = running * self._pages_to_grow
        while (pages := self._pool.take(count, spare)) is None and self._give_way(count + spare):
            pass
        return pages

    def _give_way(self, wanted: int) -> bool:
        """Empties the youngest trail that holds anything, unless emptying all would free too few pages."""
        holding = [trail.held for trail in self._trails.values() if trail.held]
        most_freed = self._count_kept(holding) * self._pages_each
        if not holding or self._pool.held - most_freed + wanted > self._pool.limit:
            return False
        self._release_in_order([], holding[-1])
        holding[-1].clear()
        return True

    def _count_kept(self, holding: list[Kept]) -> int:
        """An upper bound on their snapshots or stripes, since trails may share some."""
        return sum(map(len, holding))

    def _give_trail(self, sibling: Sequence, trail: _Trail) -> None:
        """For a fork, whose trail holds what its leader's does."""
        self._trails[sibling] = trail
        self._pool.share(pages_of(trail.held))

    def _release_in_order(self, pages: list[int], kept: Kept) -> None:
        """Each snapshot or stripe will be evicted after all that follows it, and before its own page."""
        in_order = list(pages)
        for index in sorted(kept, reverse=True):
            after = min(index + 1, len(pages))
            in_order[after:after] = kept[index]
        self._pool.release(in_order)

    def _keys_for(self, page_key: bytes) -> Iterator[bytes]:
        """The keys of the pages of the snapshot or stripe that belongs to a page."""
        return (page_key + number.to_bytes(4) for number in range(self._pages_each))

    def _is_cached(self, page_key: bytes) -> bool:
        """Whether the cache has the whole of this page's snapshot or stripe."""
        return all(map(self._pool.has, self._keys_for(page_key)))

    def _hold(self, page_key: bytes) -> list[int]:
        """Takes the pages that `_is_cached` has found."""
        return self._pool.take_prefix(self._keys_for(page_key))


def pages_of(kept: Kept) -> list[int]:
    return list(chain(*kept.values()))
