"""Keeps copies of recurrent states, so that a cached prefix can be continued.

Cached keys and values serve any length of their prefix, but a state serves only the position that it has
reached. So a sequence saves its state where a later prompt is likely to depart from its tokens.

A snapshot stands at the end of a page. It is a list of pages in the prefix cache, with keys made from that
page's key, and is evicted as other idle pages are. A running sequence holds the snapshots that its next
turn will need, but only until some sequence needs the memory.
"""

from dataclasses import dataclass, field
from itertools import takewhile

from cudarun.engine.departures import likely_departures
from cudarun.engine.holdings import Holdings
from cudarun.engine.pages import PagePool, pages_for, part_keys
from cudarun.engine.plan import StepPlan
from cudarun.engine.request import Sequence
from cudarun.protocol import PAGE_TOKENS

SNAPSHOT_GAP = 512  # the fewest tokens that a snapshot must save over the one before it
_KEPT_OF_REPLY = 2  # so that one of them lies before the reply's end, which a template may rewrite


@dataclass
class _Trail:
    """The snapshots along one running sequence."""

    latest: int  # the position of the last one, or 0
    stops: list[int] = field(default_factory=list)  # where its prefill has yet to take one, in order
    held: dict[int, list[int]] = field(default_factory=dict)  # their pages, by position


class Snapshots(Holdings):
    """`keys` are always those of a sequence's first pages."""

    def __init__(self, pool: PagePool, prefix_cache: bool, state_pages: int) -> None:
        super().__init__(pool, prefix_cache)
        self._state_pages = state_pages
        self._trails: dict[Sequence, _Trail] = {}  # the oldest first

    def start(
        self, plan: StepPlan, sequence: Sequence, keys: list[bytes], length: int, running: int, alone: bool
    ) -> bool:
        keys = list(takewhile(self._pool.has, keys))
        position = self._last_position(keys)
        snapshot, cached = self._hold(keys, position), self._pool.take_prefix(keys[: position // PAGE_TOKENS])
        new = self._take(pages_for(length) - len(cached) + self._state_pages, running)
        if new is None:
            self._pool.release(cached + snapshot)
            may_fit_without = bool(snapshot) and not running
            return may_fit_without and self.start(plan, sequence, [], length, running, alone)
        sequence.pages, sequence.state = cached + new[: -self._state_pages], new[-self._state_pages :]
        sequence.position = position
        if snapshot:
            plan.copy_pages(snapshot, sequence.state)
        if self.prefix_cache or not alone:  # otherwise nothing could use its snapshots
            self._plan_trail(sequence, keys, snapshot)
        else:
            self._pool.release(snapshot)
        return True

    def begin_pages(self, plan: StepPlan, sequences: list[Sequence]) -> None:
        """Takes the snapshots that are due in their replies. Each replaces the oldest of its reply's."""
        for sequence in sequences if self.prefix_cache else ():
            trail = self._trails.get(sequence)
            if trail is None or sequence.position < trail.latest + SNAPSHOT_GAP:
                continue
            keys = self.keys(sequence, sequence.position)
            in_reply = [position for position in trail.held if position >= len(sequence.request.prompt)]
            if len(in_reply) >= _KEPT_OF_REPLY:
                self._pool.release(trail.held.pop(min(in_reply)))
                self._pool.discard(self._snapshot_keys(keys, min(in_reply)))
            self._save(plan, sequence, keys)

    def prepare_chunk(self, plan: StepPlan, sequence: Sequence, end: int, running: int) -> int | None:
        """A prefill pauses for each snapshot, since a state can be copied only between steps."""
        stops = self._trails[sequence].stops if sequence in self._trails else []
        if stops[:1] == [sequence.position]:
            del stops[0]
            self._save(plan, sequence, self.keys(sequence, sequence.position))
        return stops[0] if stops else None

    def publish(self, sequence: Sequence) -> None:
        self._pool.replace(self.keys(sequence, sequence.position), sequence.pages)

    def end(self, sequence: Sequence) -> None:
        """Released in order of position, a snapshot is evicted after the pages that follow it."""
        if trail := self._trails.pop(sequence, None):
            for position in sorted(trail.held, reverse=True):
                sequence.pages[position // PAGE_TOKENS : position // PAGE_TOKENS] = trail.held[position]
        self._pool.release(sequence.pages + sequence.state)
        sequence.pages, sequence.state = [], []

    def _give_way(self, wanted: int) -> bool:
        holding = [trail.held for trail in self._trails.values() if trail.held]
        distinct = {pages[0] for held in holding for pages in held.values()}
        if not holding or self._pool.held - len(distinct) * self._state_pages + wanted > self._pool.limit:
            return False
        for position in sorted(holding[-1], reverse=True):
            self._pool.release(holding[-1].pop(position))
        return True

    def _to_copy(self, leader: Sequence) -> list[int]:
        return leader.state

    def _inherit(self, sibling: Sequence, leader: Sequence, copies: list[int]) -> None:
        sibling.state = copies
        if trail := self._trails.get(leader):
            self._trails[sibling] = _Trail(trail.latest, held=dict(trail.held))
            for pages in trail.held.values():
                self._pool.share(pages)

    def _last_position(self, keys: list[bytes]) -> int:
        """Where the last snapshot along these pages stands, or 0 if there is none."""
        for page in reversed(range(len(keys))):
            if self._pool.has_parts(keys[page], self._state_pages):
                return (page + 1) * PAGE_TOKENS
        return 0

    def _hold(self, keys: list[bytes], position: int) -> list[int]:
        """The pages of a snapshot that is cached whole. Position 0 needs none."""
        return self._pool.take_parts(_key_before(keys, position), self._state_pages) if position else []

    def _plan_trail(self, sequence: Sequence, cached_keys: list[bytes], source: list[int]) -> None:
        """For a sequence that has just started. The trail takes over the pages of `source`."""
        start = sequence.position
        trail = self._trails[sequence] = _Trail(latest=start, held={start: source} if source else {})
        for place in likely_departures(sequence.request, len(cached_keys)):
            if place >= max([start, *trail.stops]) + SNAPSHOT_GAP:
                trail.stops.append(place)
            elif place < start and (earlier := self._last_position(cached_keys[: place // PAGE_TOKENS])):
                trail.held[earlier] = trail.held.get(earlier) or self._hold(cached_keys, earlier)

    def _save(self, plan: StepPlan, sequence: Sequence, keys: list[bytes]) -> None:
        """Copies the state before the step's rows change it, if there is room."""
        position, trail = sequence.position, self._trails[sequence]
        if self._pool.has_parts(_key_before(keys, position), self._state_pages):
            pages = self._hold(keys, position)
        else:
            own_keys = self._snapshot_keys(keys, position)
            self._pool.discard(own_keys)  # what an eviction has left of it
            pages = self._pool.take(self._state_pages, spare=len(self._trails)) or []
            if not pages:
                return
            plan.copy_pages(sequence.state, pages)
            self._pool.publish(own_keys, pages)
        trail.held[position], trail.latest = pages, position

    def _snapshot_keys(self, keys: list[bytes], position: int) -> list[bytes]:
        return list(part_keys(_key_before(keys, position), self._state_pages))


def _key_before(keys: list[bytes], position: int) -> bytes:
    """Of the page that ends at this position."""
    return keys[position // PAGE_TOKENS - 1]
