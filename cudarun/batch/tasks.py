"""Runs a stream of tasks, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Generic, TypeVar

from cudarun.engine.request import Event, Request
from cudarun.engine.worker import raise_copy
from cudarun.errors import CheckpointError
from cudarun.session import Session
from cudarun.text.grammar import GrammarError

# How far the input is read ahead of the output, in sequences. A task is held from when it is read until its
# result is yielded, which may be long after it has finished if an earlier task is slow.
_RUNNING_PER_SLOT = 2  # more than one, so that a freed slot is filled at once
_HELD_PER_SLOT = 32
_HELD_TOKENS = 2**23  # in the prompts of the held tasks

Result = TypeVar("Result")


@dataclass(frozen=True)
class Task(Generic[Result]):
    """The work of one line or one row of a table. A bad one has no requests."""

    requests: list[Request]
    result: Callable[[], Result]  # for when they have all ended, each with completions or an error

    @property
    def sequences(self) -> int:
        return sum(request.count for request in self.requests) or 1

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests)


def run_tasks(session: Session, tasks: Iterable[Task[Result]]) -> Iterator[Result]:
    """Yields each task's result. An error that is no fault of one request, as of the device, is raised."""
    inbox: SimpleQueue[list[Event]] = SimpleQueue()
    held: deque[Task[Result]] = deque()
    running: set[Request] = set()
    remaining, slots = iter(tasks), session.options.max_batch
    held_sequences = held_tokens = running_sequences = 0

    def has_room() -> bool:
        fits = held_sequences < _HELD_PER_SLOT * slots and held_tokens < _HELD_TOKENS
        return fits and running_sequences < _RUNNING_PER_SLOT * slots

    try:
        while True:
            while has_room() and (task := next(remaining, None)):
                held.append(task)
                held_sequences += task.sequences
                held_tokens += task.prompt_tokens
                if task.requests:
                    running.update(task.requests)
                    running_sequences += task.sequences
                    session.worker.submit(task.requests, inbox.put)
            if not held:
                return
            if not running.isdisjoint(held[0].requests) or not inbox.empty():
                for ended, _ in inbox.get():
                    running.remove(ended)
                    running_sequences -= ended.count
                continue
            done = held.popleft()
            held_sequences -= done.sequences
            held_tokens -= done.prompt_tokens
            for request in done.requests:
                if request.error and not isinstance(request.error, CheckpointError | GrammarError):
                    raise_copy(request.error)
            yield done.result()
    finally:
        session.worker.abort(list(running))
