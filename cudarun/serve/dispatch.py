"""Carries events from the engine's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from cudarun.engine.request import Event, Request
from cudarun.engine.worker import Worker
from cudarun.openai_api.errors import Refusal
from cudarun.openai_api.queries import MAX_SEQUENCES
from cudarun.results import Delta

MAX_PROMPT_TOKENS = 2**24  # of the requests that the server holds

# The event loop and the engine compete for the interpreter. So after a delivery, the next one waits
# this long for each query that was woken. With many streams, each then gets several tokens in one
# write; a lone stream still gets each token at once.
_REST_SECONDS = 200e-6


class Mailbox:
    """What the engine has produced for one query."""

    def __init__(self, requests: int) -> None:
        self.unfinished = requests
        self.error: BaseException | None = None
        self.changed = asyncio.Event()
        self.deltas: list[Delta] = []

    async def take(self) -> list[Delta]:
        """Waits for any news, and returns the deltas since the last time."""
        await self.changed.wait()
        self.changed.clear()
        deltas, self.deltas = self.deltas, []
        return deltas


class Dispatcher:
    """Listens to the engine for all queries together, so that a step wakes the event loop at most once."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._sequences = 0  # of the requests in `_mailboxes`, some of which may have ended
        self._prompt_tokens = 0
        self._mailboxes: dict[Request, Mailbox] = {}  # of the requests that have not ended
        self._events: deque[Event] = deque()
        self._scheduled = False
        self._rested_at = 0.0

    def check_room(self, sequences: int, prompt_tokens: int = 0) -> None:
        if self._sequences + sequences > MAX_SEQUENCES:
            live = sum(len(request.unfinished) for request in self._mailboxes)
            if live + sequences > MAX_SEQUENCES:
                raise _full(f"{live:,} sequences", MAX_SEQUENCES)
        if self._prompt_tokens + prompt_tokens > MAX_PROMPT_TOKENS:
            raise _full(f"{self._prompt_tokens:,} tokens of prompts", MAX_PROMPT_TOKENS)

    @contextmanager
    def running(self, requests: list[Request]) -> Iterator[Mailbox]:
        """Submits requests. Leaving the block aborts those that are unfinished."""
        sequences = sum(request.count for request in requests)
        prompt_tokens = sum(len(request.prompt) for request in requests)
        self.check_room(sequences, prompt_tokens)
        self._loop = asyncio.get_running_loop()
        self._sequences += sequences
        self._prompt_tokens += prompt_tokens
        mailbox = Mailbox(len(requests))
        self._mailboxes.update(dict.fromkeys(requests, mailbox))
        for request in requests:
            request.interactive = True  # also without a stream: one client must not hold up another's reply
        try:
            self._worker.submit(requests, self._listen)
            yield mailbox
        finally:
            self._prompt_tokens -= prompt_tokens
            if mailbox.unfinished:
                self._worker.abort(requests)
                for request in requests:
                    self._forget(request)

    def _forget(self, request: Request) -> None:
        if self._mailboxes.pop(request, None):
            self._sequences -= request.count

    def _listen(self, events: list[Event]) -> None:
        """Runs on the engine's thread.

        No event is missed without a lock: this adds events before it reads `_scheduled`, and `_deliver`
        clears `_scheduled` before it takes events.
        """
        self._events.extend(events)
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon_threadsafe(lambda: self._loop.call_at(self._rested_at, self._deliver))

    def _deliver(self) -> None:
        self._scheduled = False
        woken = set()
        while self._events:
            request, delta = self._events.popleft()
            if mailbox := self._mailboxes.get(request):
                if delta:
                    mailbox.deltas.append(delta)
                else:
                    self._forget(request)
                    mailbox.unfinished -= 1
                    mailbox.error = mailbox.error or request.error
                woken.add(mailbox)
        for mailbox in woken:
            mailbox.changed.set()
        self._rested_at = self._loop.time() + len(woken) * _REST_SECONDS


def _full(held: str, limit: int) -> Refusal:
    return Refusal(f"the server holds {held}, and its limit is {limit:,}; try again shortly", 429)
