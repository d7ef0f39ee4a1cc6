"""Shares the event loop among clients whose bodies or replies are long.

A thread would not help: while it held the interpreter, the loop and the engine would each wait
5 ms for it after every system call. So replies are formatted on the loop, a short burst at a time.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from time import perf_counter

_BURST_SECONDS = 0.0005
_REST_SECONDS = 0.001  # before each further burst, whichever client it belongs to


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
            await self.rest()

    async def rest(self) -> None:
        """Waits for a turn, so that all heavy clients together leave the loop free most of the time."""
        async with self._turn:
            await asyncio.sleep(_REST_SECONDS)


def _burst(fragments: Iterator[str]) -> tuple[str, bool]:
    taken, deadline = [], perf_counter() + _BURST_SECONDS
    for fragment in fragments:
        taken.append(fragment)
        if perf_counter() > deadline:
            return "".join(taken), False
    return "".join(taken), True
