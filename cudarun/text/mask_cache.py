"""Remembers the masks of places in JSON schemas, within a bound on memory."""

from collections.abc import Hashable

_MAX_PLACES = 1 << 16
_MAX_MASK_BYTES = 64 << 20


class MaskCache:
    """Many places have equal masks, which are kept once. When it is full, it starts afresh."""

    def __init__(self) -> None:
        self._by_place: dict[Hashable, bytes] = {}
        self._distinct: dict[bytes, bytes] = {}

    def get(self, place: Hashable) -> bytes | None:
        return self._by_place.get(place)

    def put(self, place: Hashable, mask: bytes) -> None:
        if len(self._by_place) >= _MAX_PLACES or len(self._distinct) * len(mask) >= _MAX_MASK_BYTES:
            self._by_place.clear()
            self._distinct.clear()
        self._by_place[place] = self._distinct.setdefault(mask, mask)
