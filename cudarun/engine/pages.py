"""Accounts for the pages of the KV cache, and finds the ones that already hold a prefix."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Iterable

from cudarun.protocol import PAGE_TOKENS, Ints, Runner

CACHE_FLOOR_BYTES = 512 * 2**20  # past this, the cache grows only for live sequences
FLOOR_STATES = 16  # a model with recurrent layers gets room for this many states besides
FLOOR_WINDOWS = 4  # and one with windowed layers for this many whole windows


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def extend_keys(keys: list[bytes], root: bytes, tokens: Ints) -> None:
    """Adds the missing keys of the full pages of `tokens`. A key stands for the page and all before it."""
    for page in range(len(keys), len(tokens) // PAGE_TOKENS):
        content = tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS].tobytes()
        keys.append(hashlib.blake2b((keys[-1] if keys else root) + content, digest_size=32).digest())


class PagePool:
    """Every usable page is free, or held by sequences, or idle: unheld, but keeping a prefix.

    Steps run in order, so a page may change hands while a step in flight still uses it.
    """

    def __init__(self, runner: Runner, capacity: int = 0) -> None:
        self._runner = runner
        self.capacity = capacity
        self._floor = CACHE_FLOOR_BYTES // runner.page_bytes + FLOOR_STATES * runner.state_pages
        if window := runner.window:
            self._floor += FLOOR_WINDOWS * window.most_stripes * window.stripe_pages
        self.limit = runner.max_pages  # lowered for a while when the device runs out of memory
        self._free = list(range(capacity))
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def take(self, count: int, spare: int = 0) -> list[int] | None:
        """New pages, or None unless there is room for them and for `spare` more."""
        if self.held + count + spare > self.limit:
            return None
        wanted = max(self.held + count, min(self._floor, self.held + self.idle + count))
        self._grow(min(wanted, self.limit))
        if self.held + count > self.capacity:
            return None
        while len(self._free) < count:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
            self._free.append(page)
        pages = [self._free.pop() for _ in range(count)]
        self._holders.update(pages)
        return pages

    def borrow(self, count: int, spare: int = 0) -> list[int] | None:
        """As `take`, for pages that are soon released and are not worth a cached prefix."""
        wanted = self.held + count + min(self.idle, self._floor)
        if wanted + spare > self.limit:
            return None
        self._grow(wanted)
        return self.take(count) if wanted <= self.capacity else None

    def share(self, pages: list[int]) -> None:
        """Adds a holder to pages that are held."""
        self._holders.update(pages)

    def has(self, key: bytes) -> bool:
        return key in self._page_of

    def take_prefix(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages for the longest run of the first keys."""
        pages = []
        for key in keys:
            page = self._page_of.get(key)
            if page is None:
                break
            self._idle.pop(page, None)
            pages.append(page)
        self.share(pages)
        return pages

    def publish(self, keys: list[bytes], pages: list[int]) -> None:
        """Offers to later steps the first pages, one for each key, which a submitted step has filled."""
        for key, page in zip(keys, pages, strict=False):
            if key not in self._page_of:
                self._page_of[key] = page
                self._key_of[page] = key

    def replace(self, keys: list[bytes], pages: list[int]) -> None:
        """As `publish`, for pages that may have been computed again although they were cached.

        If the older copies stayed, they would be evicted first, from the middle of a prefix.
        """
        self.discard(keys)
        self.publish(keys, pages)

    def discard(self, keys: Iterable[bytes]) -> None:
        """Frees the idle pages among those that have these keys."""
        for key in keys:
            page = self._page_of.get(key)
            if page is not None and page in self._idle:
                del self._idle[page], self._page_of[key], self._key_of[page]
                self._free.append(page)

    def release(self, pages: list[int], evict_first: bool = False) -> None:
        """With `evict_first`, those that become idle go before all that are idle already."""
        for page in pages if evict_first else reversed(pages):  # the end of a prefix goes before its start
            self._holders[page] -= 1
            if not self._holders[page]:
                self._holders.pop(page)
                if page in self._key_of:
                    self._idle[page] = None
                    if evict_first:
                        self._idle.move_to_end(page, last=False)
                else:
                    self._free.append(page)
        if not self._holders:
            self.restore_limit()

    def restore_limit(self) -> None:
        """Lets the pool try to grow again, as the memory that another process had may be back."""
        self.limit = self._runner.max_pages

    def _grow(self, wanted: int) -> None:
        if wanted > self.capacity:
            capacity = self._runner.grow(wanted)
            self._free.extend(reversed(range(self.capacity, capacity)))
            self.capacity = capacity
            if capacity < wanted:
                self.limit = capacity
