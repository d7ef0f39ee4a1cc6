"""Shares the event loop among replies that take long to format.

A thread would not help: while it held the interpreter, the loop and the engine would each wait
5 ms for it after every system call. So replies are formatted on the loop, a short burst at a time.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from time import perf_counter

_BURST_SECONDS = 0.0005
_REST_SECONDS = 0.001  # before each further burst, whichever reply it belongs to


class Pacer:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def bursts(self, fragments: Iterator[str]) -> AsyncIterator[tuple[str, bool]]:
        """Joins the fragments into texts, and says of each if it is the last. The first comes at once."""
        while True:
            text, last = _burst(fragments)
            yield text, last
            if last:
                return
            async with self._turn:
                await asyncio.sleep(_REST_SECONDS)


def _burst(fragments: Iterator[str]) -> tuple[str, bool]:
    taken, deadline = [], perf_counter() + _BURST_SECONDS
    for fragment in fragments:
        taken.append(fragment)
        if perf_counter() > deadline:
            return "".join(taken), False
    return "".join(taken), True
