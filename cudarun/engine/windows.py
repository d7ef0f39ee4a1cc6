"""Gives back the pages that sliding windows have left behind, but keeps what the next prompt will need.

Windowed layers keep each 64 positions in a stripe of pages. A cached prefix can be continued only where the
cache also has the stripes of the window before that place. So a sequence's trail holds the stripes before
the places where a later prompt is likely to depart from its tokens. Nothing is copied, and its prefill need
not pause.

All other stripes that it leaves behind stay in the cache too, but are the first to be evicted.
"""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import takewhile

from cudarun.engine.departures import PROMPT_TAIL, likely_departures
from cudarun.engine.pages import PagePool, pages_for
from cudarun.engine.plan import StepPlan
from cudarun.engine.request import Sequence, Stripes
from cudarun.engine.trails import HoldingsWithTrails, Trail, pages_of
from cudarun.protocol import PAGE_TOKENS, Window

# A prefill chunk's stripes are all held during its step, and most are left behind at once. So a sequence
# takes at most this many pages for them, which is 3,264 rows if a stripe has ten.
CHUNK_STRIPE_PAGES = 512
_REMEMBERED_KEYS = 16384  # of the latest prompts' pages


@dataclass(kw_only=True)
class _StripeTrail(Trail):
    wanted: set[int]  # the indices of the stripes that are worth keeping to the sequence's end


class Windows(HoldingsWithTrails[_StripeTrail]):
    """A sequence starts with room for one window, and takes more for each prefill chunk if it can."""

    def __init__(self, pool: PagePool, prefix_cache: bool, window: Window) -> None:
        super().__init__(pool, prefix_cache, pages_each=window.stripe_pages)
        self._window = window
        self._pages_to_grow = window.pages_to_grow
        # Where every layer has a window, no page stays to show where two prompts part. So their keys do.
        self._earlier_keys: OrderedDict[bytes, None] = OrderedDict()

    def start(
        self, plan: StepPlan, sequence: Sequence, keys: list[bytes], length: int, running: int, alone: bool
    ) -> bool:
        if self._window.in_every_layer:
            repeated = len(list(takewhile(self._earlier_keys.__contains__, keys)))
        else:
            keys = list(takewhile(self._pool.has, keys))
            repeated = len(keys)
        position = sequence.position = self._last_position(keys)
        sequence.pages = self._pool.take_prefix(keys[: position // PAGE_TOKENS])
        sequence.stripes = {index: self._hold(keys[index]) for index in self._seen_from(position)}
        if self.prefix_cache or not alone:  # otherwise nothing could use what it keeps
            self._plan_trail(sequence, keys, repeated)
        count = self._count_pages(length) - len(sequence.pages)
        room = self._window.most_stripes - len(sequence.stripes)
        stripes = min(room, pages_for(length) - position // PAGE_TOKENS)
        new = self._take(count + stripes * self._window.stripe_pages, running)
        if new is None:
            self.end(sequence)
            return False
        sequence.pages += new[:count]
        sequence.stripes |= self._next_stripes(sequence, new[count:])
        if self._window.in_every_layer:
            self._remember(keys)
        return True

    def is_stalled(self, sequence: Sequence) -> bool:
        return sequence.position == _stripes_end(sequence)

    def grow(self, plan: StepPlan, sequence: Sequence) -> bool:
        """A sequence that is being prefilled has all its other pages already."""
        lacks_page = len(sequence.pages) < self._count_pages(sequence.position + 1)
        pages = self._take(self._window.stripe_pages + lacks_page)
        if pages is None:
            return False
        if lacks_page:
            plan.add_page(sequence, pages.pop())
        plan.add_stripes(sequence, self._next_stripes(sequence, pages))
        return True

    def move_on(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            first, stripes = self._window.first_page(sequence.position), sequence.stripes
            if first - 1 in stripes:
                self._leave(sequence, {index: stripes.pop(index) for index in list(stripes) if index < first})

    def prepare_chunk(self, plan: StepPlan, sequence: Sequence, end: int, running: int) -> int | None:
        """Adds stripes for as much of the chunk as there is room for. The prefill pauses where they end."""
        stripe_pages = self._window.stripe_pages
        most = sequence.position // PAGE_TOKENS + max(CHUNK_STRIPE_PAGES // stripe_pages, 1)
        count = min(pages_for(end), most) - _stripes_end(sequence) // PAGE_TOKENS
        while count > 0:
            if pages := self._take(count * stripe_pages, running):
                plan.add_stripes(sequence, self._next_stripes(sequence, pages))
                break
            count //= 2
        return _stripes_end(sequence)

    def publish(self, sequence: Sequence) -> None:
        keys = self.keys(sequence, sequence.position)
        self._pool.replace(keys, sequence.pages)
        self._publish_stripes(sequence.stripes, keys)

    def end(self, sequence: Sequence) -> None:
        trail = self._trails.pop(sequence, None)
        self._release_in_order(sequence.pages, trail.held | sequence.stripes if trail else sequence.stripes)
        sequence.pages, sequence.stripes = [], {}

    def _count_pages(self, tokens: int) -> int:
        return 0 if self._window.in_every_layer else pages_for(tokens)

    def _to_copy(self, leader: Sequence) -> list[int]:
        full, partial = divmod(leader.position, PAGE_TOKENS)
        return leader.stripes[full] if partial else []

    def _inherit(self, sibling: Sequence, leader: Sequence, copies: list[int]) -> None:
        full = leader.position // PAGE_TOKENS
        shared = {i: leader.stripes[i] for i in range(self._window.first_page(leader.position), full)}
        self._pool.share(pages_of(shared))
        sibling.stripes = shared | ({full: copies} if copies else {})
        if trail := self._trails.get(leader):
            self._give_trail(sibling, _StripeTrail(wanted=trail.wanted, held=dict(trail.held)))

    def _last_position(self, keys: list[bytes]) -> int:
        """The end of the last of these pages before which the cache has a whole window, or 0."""
        end = len(keys)
        for index in reversed(range(end)):
            if index < self._window.first_page(end * PAGE_TOKENS):
                break
            if not self._is_cached(keys[index]):
                end = index
        return end * PAGE_TOKENS

    def _seen_from(self, position: int) -> range:
        """The stripes that a sequence needs to go on from the start of this position's page."""
        return range(self._window.first_page(position - position % PAGE_TOKENS), position // PAGE_TOKENS)

    def _plan_trail(self, sequence: Sequence, keys: list[bytes], repeated: int) -> None:
        """Chooses what a sequence that is starting will keep, and holds what is behind it already.

        Its first `repeated` pages repeat an earlier sequence's.
        """
        request = sequence.request
        places = sequence.position, len(request.prompt), *likely_departures(request, repeated)
        wanted = {index for place in places for index in self._seen_from(place)}
        trail = self._trails[sequence] = _StripeTrail(wanted=wanted)
        for index in sorted(wanted):
            if index < self._window.first_page(sequence.position) and self._is_cached(keys[index]):
                trail.held[index] = self._hold(keys[index])

    def _remember(self, keys: list[bytes]) -> None:
        for key in reversed(keys):  # the end of a prompt is forgotten before its start
            self._earlier_keys[key] = None
            self._earlier_keys.move_to_end(key)
        while len(self._earlier_keys) > _REMEMBERED_KEYS:
            self._earlier_keys.popitem(last=False)

    def _leave(self, sequence: Sequence, behind: Stripes) -> None:
        """The latest stripes are kept a little longer, as a template may rewrite the end of a reply."""
        self._publish_stripes(behind, self.keys(sequence, sequence.position))
        if trail := self._trails.get(sequence):
            held, last = trail.held, max(behind) - pages_for(PROMPT_TAIL)
            held |= behind
            behind = {i: held.pop(i) for i in list(held) if i <= last and i not in trail.wanted}
        self._pool.release(pages_of(behind), evict_first=True)

    def _next_stripes(self, sequence: Sequence, pages: list[int]) -> Stripes:
        first, size = _stripes_end(sequence) // PAGE_TOKENS, self._window.stripe_pages
        return {first + i: pages[i * size : (i + 1) * size] for i in range(len(pages) // size)}

    def _publish_stripes(self, stripes: Stripes, keys: list[bytes]) -> None:
        for index, pages in stripes.items():
            if index < len(keys):
                self._pool.replace(list(self._keys_for(keys[index])), pages)


def _stripes_end(sequence: Sequence) -> int:
    """The first position for which it has no stripe yet."""
    return (next(reversed(sequence.stripes)) + 1) * PAGE_TOKENS if sequence.stripes else sequence.position
