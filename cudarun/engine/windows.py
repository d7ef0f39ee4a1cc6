"""Gives back the pages that sliding windows have left behind, but keeps what the next prompt will need.

Windowed layers keep each 64 positions in a stripe of pages. A cached prefix can be continued only where the
cache also has the stripes of the window before that place. So, as with the snapshots of recurrent states, a
sequence holds on to the stripes before the places where a later prompt is likely to depart from its tokens,
until some sequence needs the memory. Nothing is copied, and its prefill need not pause.

All other stripes that it leaves behind stay in the cache too, but are the first to be evicted.
"""

from dataclasses import dataclass, field
from itertools import chain

from cudarun.engine.departures import PROMPT_TAIL, likely_departures
from cudarun.engine.pages import PagePool, pages_for, part_keys
from cudarun.engine.request import Sequence, Stripes
from cudarun.protocol import PAGE_TOKENS, Window


@dataclass
class _Trail:
    """What one running sequence keeps behind its window."""

    wanted: set[int]  # the indices of the stripes that are worth keeping to its end
    held: Stripes = field(default_factory=dict)


class Windows:
    """`keys` are always those of a sequence's first pages."""

    def __init__(self, pool: PagePool, window: Window) -> None:
        self.window = window
        self._pool = pool
        self._trails: dict[Sequence, _Trail] = {}  # the oldest first

    def last_position(self, keys: list[bytes]) -> int:
        """The end of the last of these pages before which the cache has a whole window, or 0."""
        end = len(keys)
        for index in reversed(range(end)):
            if index < self.window.first_page(end * PAGE_TOKENS):
                break
            if not self._has(keys[index]):
                end = index
        return end * PAGE_TOKENS

    def count_to_start(self, position: int, length: int) -> int:
        """How many more stripes a sequence needs, to hold a whole window of its `length` tokens."""
        room = self.window.most_stripes - len(self._before(position))
        return min(room, pages_for(length) - position // PAGE_TOKENS)

    def begin(self, sequence: Sequence, cached_keys: list[bytes], keeps: bool) -> None:
        """Gives the sequence the cached window before its position. With `keeps`, chooses what it will keep.

        If more of its pages are cached than it could use, two prompts have parted there, and more may.
        """
        sequence.stripes = {
            index: self._take(cached_keys[index]) for index in self._before(sequence.position)
        }
        if not keeps:
            return
        request = sequence.request
        places = sequence.position, len(cached_keys) * PAGE_TOKENS, len(request.prompt)
        trail = self._trails[sequence] = _Trail(
            set(chain(*map(self._before, (*places, *likely_departures(request)))))
        )
        for index in sorted(trail.wanted):
            if index < self.window.first_page(sequence.position) and self._has(cached_keys[index]):
                trail.held[index] = self._take(cached_keys[index])

    def inherit(self, sequence: Sequence, leader: Sequence) -> None:
        """Gives a fork what the sequence that it was forked from keeps."""
        if trail := self._trails.get(leader):
            self._trails[sequence] = _Trail(trail.wanted, dict(trail.held))
            self._pool.share(pages_of(trail.held))

    def has_moved(self, sequence: Sequence) -> bool:
        """Whether its next row no longer sees its first stripe."""
        return self.window.first_page(sequence.position) - 1 in sequence.stripes

    def leave_behind(self, sequence: Sequence, keys: list[bytes]) -> None:
        """Takes from the sequence the stripes that its next row does not see. Their steps must be submitted.

        The latest are kept a little longer, as a template may rewrite the end of a reply.
        """
        first, stripes = self.window.first_page(sequence.position), sequence.stripes
        behind = {index: stripes.pop(index) for index in list(stripes) if index < first}
        self._publish(behind, keys)
        if trail := self._trails.get(sequence):
            held, recent = trail.held, first - pages_for(PROMPT_TAIL)
            held |= behind
            behind = {i: held.pop(i) for i in list(held) if i < recent and i not in trail.wanted}
        self._pool.release(pages_of(behind), evict_first=True)

    def publish(self, sequence: Sequence, keys: list[bytes]) -> None:
        self._publish(sequence.stripes, keys)

    def give_way(self, wanted: int) -> bool:
        """Releases what the youngest sequence keeps, unless even all would not make room for `wanted`."""
        holding = [trail.held for trail in self._trails.values() if trail.held]
        at_most = sum(map(len, holding)) * self.window.stripe_pages  # forks share theirs
        if not holding or self._pool.held - at_most + wanted > self._pool.limit:
            return False
        self._pool.release(pages_of(holding[-1]))
        holding[-1].clear()
        return True

    def end(self, sequence: Sequence) -> list[int]:
        """Takes the sequence's stripes, and returns them among its other pages, in order of position.

        Released so, a stripe is evicted after the pages that follow it, and before those that it needs.
        """
        stripes, sequence.stripes = sequence.stripes, {}
        if trail := self._trails.pop(sequence, None):
            stripes = trail.held | stripes
        pages = list(sequence.pages)
        for index in sorted(stripes, reverse=True):
            after = min(index + 1, len(sequence.pages))
            pages[after:after] = stripes[index]
        return pages

    def _before(self, position: int) -> range:
        """The full stripes that a sequence needs to go on from the start of this position's page."""
        return range(self.window.first_page(position - position % PAGE_TOKENS), position // PAGE_TOKENS)

    def _publish(self, stripes: Stripes, keys: list[bytes]) -> None:
        for index, pages in stripes.items():
            if index < len(keys):
                own_keys = list(part_keys(keys[index], len(pages)))
                self._pool.discard(own_keys)  # an older copy would be evicted sooner
                self._pool.publish(own_keys, pages)

    def _has(self, key: bytes) -> bool:
        return all(map(self._pool.has, part_keys(key, self.window.stripe_pages)))

    def _take(self, key: bytes) -> list[int]:
        return self._pool.take_prefix(part_keys(key, self.window.stripe_pages))


def pages_of(stripes: Stripes) -> list[int]:
    return list(chain(*stripes.values()))
