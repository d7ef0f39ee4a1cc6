"""Keeps copies of recurrent states, so that a cached prefix can be continued.

Cached keys and values serve any length of their prefix, but a state serves only the position that it has
reached. So a sequence saves its state where a later prompt is likely to depart from its tokens.

A snapshot stands at the end of a page. It is a list of pages in the prefix cache, with keys made from that
page's key, and is evicted as other idle pages are. A running sequence holds the snapshots that its next
turn will need, but only until some sequence needs the memory.
"""

from dataclasses import dataclass, field

from cudarun.engine.departures import likely_departures
from cudarun.engine.pages import PagePool, part_keys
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


class Snapshots:
    """`keys` are always those of a sequence's first pages."""

    def __init__(self, pool: PagePool, state_pages: int) -> None:
        self._pool = pool
        self._state_pages = state_pages
        self._trails: dict[Sequence, _Trail] = {}  # the oldest first

    def last_position(self, keys: list[bytes]) -> int:
        """Where the last snapshot along these pages stands, or 0 if there is none."""
        for page in reversed(range(len(keys))):
            if all(map(self._pool.has, part_keys(keys[page], self._state_pages))):
                return (page + 1) * PAGE_TOKENS
        return 0

    def take(self, keys: list[bytes], position: int) -> list[int]:
        """Holds the pages of a snapshot that `last_position` has found. Position 0 needs none."""
        return self._pool.take_prefix(self._keys(keys, position)) if position else []

    def begin(self, sequence: Sequence, cached_keys: list[bytes], source: list[int]) -> None:
        """Plans the snapshots of a sequence that has just started, and takes over the pages of `source`.

        If more of its pages are cached than it could use, two prompts have parted there, and more may.
        """
        start = sequence.position
        trail = self._trails[sequence] = _Trail(latest=start, held={start: source} if source else {})
        for place in sorted({*likely_departures(sequence.request), len(cached_keys) * PAGE_TOKENS}):
            if place >= max([start, *trail.stops]) + SNAPSHOT_GAP:
                trail.stops.append(place)
            elif place < start and (earlier := self.last_position(cached_keys[: place // PAGE_TOKENS])):
                trail.held[earlier] = trail.held.get(earlier) or self.take(cached_keys, earlier)

    def inherit(self, sequence: Sequence, leader: Sequence) -> None:
        """Gives a fork the snapshots of the sequence that it was forked from."""
        if trail := self._trails.get(leader):
            self._trails[sequence] = _Trail(trail.latest, held=dict(trail.held))
            for pages in trail.held.values():
                self._pool.share(pages)

    def next_stop(self, sequence: Sequence) -> int | None:
        """Where its prefill has to pause, since a state can be copied only between steps."""
        trail = self._trails.get(sequence)
        return trail.stops[0] if trail and trail.stops else None

    def save_at_stop(self, plan: StepPlan, sequence: Sequence, keys: list[bytes]) -> None:
        """For a sequence that has paused at its next stop."""
        del self._trails[sequence].stops[0]
        self._save(plan, sequence, keys)

    def is_due(self, sequence: Sequence) -> bool:
        """For a decoding sequence at the end of a page."""
        trail = self._trails.get(sequence)
        return trail is not None and sequence.position >= trail.latest + SNAPSHOT_GAP

    def save_in_reply(self, plan: StepPlan, sequence: Sequence, keys: list[bytes]) -> None:
        """The new snapshot replaces the oldest of the reply's."""
        held = self._trails[sequence].held
        in_reply = [position for position in held if position >= len(sequence.request.prompt)]
        if len(in_reply) >= _KEPT_OF_REPLY:
            self._pool.release(held.pop(min(in_reply)))
            self._pool.discard(self._keys(keys, min(in_reply)))
        self._save(plan, sequence, keys)

    def give_way(self, wanted: int) -> bool:
        """Releases the youngest sequence's snapshots, unless even all would not make room for `wanted`."""
        holding = [trail.held for trail in self._trails.values() if trail.held]
        distinct = {pages[0] for held in holding for pages in held.values()}
        if not holding or self._pool.held - len(distinct) * self._state_pages + wanted > self._pool.limit:
            return False
        for position in sorted(holding[-1], reverse=True):
            self._pool.release(holding[-1].pop(position))
        return True

    def end(self, sequence: Sequence) -> list[int]:
        """The sequence's pages with its snapshots among them, in the order of their positions.

        Released so, a snapshot is evicted after the pages that follow it, and before those that it needs.
        """
        pages = list(sequence.pages)
        if trail := self._trails.pop(sequence, None):
            for position in sorted(trail.held, reverse=True):
                pages[position // PAGE_TOKENS : position // PAGE_TOKENS] = trail.held[position]
        return pages

    def _save(self, plan: StepPlan, sequence: Sequence, keys: list[bytes]) -> None:
        """Copies the state before the step's rows change it, if there is room."""
        position, trail = sequence.position, self._trails[sequence]
        own_keys = self._keys(keys, position)
        if all(map(self._pool.has, own_keys)):
            pages = self._pool.take_prefix(own_keys)
        else:
            self._pool.discard(own_keys)  # what an eviction has left of it
            pages = self._pool.take(self._state_pages, spare=len(self._trails)) or []
            if not pages:
                return
            plan.copy_pages(sequence.state, pages)
            self._pool.publish(own_keys, pages)
        trail.held[position], trail.latest = pages, position

    def _keys(self, keys: list[bytes], position: int) -> list[bytes]:
        return list(part_keys(keys[position // PAGE_TOKENS - 1], self._state_pages))
