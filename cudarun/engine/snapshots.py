"""Keeps copies of recurrent states, so that a cached prefix can be continued.

Cached keys and values serve any length of their prefix, but a state serves only the position that it has
reached. So a sequence saves its state where a later prompt is likely to depart from its tokens.

A snapshot stands at the end of a page, and is evicted as other idle pages are. A running sequence's trail
holds the snapshots that its next turn will need.
"""

from dataclasses import dataclass, field
from itertools import takewhile

from cudarun.engine.departures import likely_departures
from cudarun.engine.pages import pages_for
from cudarun.engine.plan import StepPlan
from cudarun.engine.request import Sequence
from cudarun.engine.trails import HoldingsWithTrails, Kept, Trail
from cudarun.protocol import PAGE_TOKENS

SNAPSHOT_GAP = 512  # the fewest tokens that a snapshot must save over the one before it
_KEPT_OF_REPLY = 2  # so that one of them lies before the reply's end, which a template may rewrite


@dataclass(kw_only=True)
class _SnapshotTrail(Trail):
    latest: int  # the position of the last snapshot, or 0
    stops: list[int] = field(default_factory=list)  # where its prefill has yet to take one, in order


class Snapshots(HoldingsWithTrails[_SnapshotTrail]):
    """`keys` are always those of a sequence's first pages."""

    def start(
        self, plan: StepPlan, sequence: Sequence, keys: list[bytes], length: int, running: int, alone: bool
    ) -> bool:
        keys = list(takewhile(self._pool.has, keys))
        position = self._last_position(keys)
        snapshot = self._hold(keys[_page_before(position)]) if position else []
        cached, state_pages = self._pool.take_prefix(keys[: position // PAGE_TOKENS]), self._pages_each
        new = self._take(pages_for(length) - len(cached) + state_pages, running)
        if new is None:
            self._pool.release(cached + snapshot)
            may_fit_without = bool(snapshot) and not running
            return may_fit_without and self.start(plan, sequence, [], length, running, alone)
        sequence.pages, sequence.state = cached + new[:-state_pages], new[-state_pages:]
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
            in_reply = [page for page in trail.held if _end_of(page) >= len(sequence.request.prompt)]
            if len(in_reply) >= _KEPT_OF_REPLY:
                oldest = min(in_reply)
                self._pool.release(trail.held.pop(oldest))
                self._pool.discard(self._keys_for(keys[oldest]))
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
        trail = self._trails.pop(sequence, None)
        self._release_in_order(sequence.pages + sequence.state, trail.held if trail else {})
        sequence.pages, sequence.state = [], []

    def _count_kept(self, holding: list[Kept]) -> int:
        """A trail has few snapshots, so those that are shared can be counted once."""
        return len({pages[0] for held in holding for pages in held.values()})

    def _to_copy(self, leader: Sequence) -> list[int]:
        return leader.state

    def _inherit(self, sibling: Sequence, leader: Sequence, copies: list[int]) -> None:
        sibling.state = copies
        if trail := self._trails.get(leader):
            self._give_trail(sibling, _SnapshotTrail(latest=trail.latest, held=dict(trail.held)))

    def _last_position(self, keys: list[bytes]) -> int:
        """Where the last snapshot along these pages stands, or 0 if there is none."""
        for page in reversed(range(len(keys))):
            if self._is_cached(keys[page]):
                return _end_of(page)
        return 0

    def _plan_trail(self, sequence: Sequence, cached_keys: list[bytes], source: list[int]) -> None:
        """For a sequence that has just started. The trail takes over the pages of `source`."""
        start = sequence.position
        trail = self._trails[sequence] = _SnapshotTrail(latest=start)
        if source:
            trail.held[_page_before(start)] = source
        for place in likely_departures(sequence.request, len(cached_keys)):
            if place >= max([start, *trail.stops]) + SNAPSHOT_GAP:
                trail.stops.append(place)
            elif place < start and (earlier := self._last_position(cached_keys[: place // PAGE_TOKENS])):
                page = _page_before(earlier)
                if page not in trail.held:
                    trail.held[page] = self._hold(cached_keys[page])

    def _save(self, plan: StepPlan, sequence: Sequence, keys: list[bytes]) -> None:
        """Copies the state before the step's rows change it, if there is room."""
        page, trail = _page_before(sequence.position), self._trails[sequence]
        if self._is_cached(keys[page]):
            snapshot = self._hold(keys[page])
        else:
            own_keys = list(self._keys_for(keys[page]))
            self._pool.discard(own_keys)  # what an eviction has left of it
            snapshot = self._pool.take(self._pages_each, spare=len(self._trails)) or []
            if not snapshot:
                return
            plan.copy_pages(sequence.state, snapshot)
            self._pool.publish(own_keys, snapshot)
        trail.held[page], trail.latest = snapshot, sequence.position


def _page_before(position: int) -> int:
    """The index of the page that ends at this position."""
    return position // PAGE_TOKENS - 1


def _end_of(page: int) -> int:
    return (page + 1) * PAGE_TOKENS
