"""The thread that owns an engine.

Callers only put messages in a queue and wait on another. So they share steps, a slow consumer
never stalls the GPU, and Ctrl-C, which Python raises in the main thread, cannot land inside a step.
"""

import contextlib
import copy
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

from cudarun.engine.engine import Engine
from cudarun.engine.request import Event, Listener, Request
from cudarun.errors import CudarunError, DeviceError

T = TypeVar("T")


def raise_copy(error: BaseException) -> NoReturn:
    """Raises an engine's error in a caller. The original must not keep the caller's frames alive."""
    if isinstance(error, CudarunError):
        raise copy.copy(error) from (error if error.__traceback__ else None)
    raise error


class Worker:
    """Any thread may call these methods. The engine lives until `close`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()  # None closes
        self._calls: deque[Callable[[], None]] = deque()  # waiting for the engine to be idle
        self.thread = threading.Thread(target=self._run, name="cudarun-engine", daemon=True)
        self.thread.start()

    def submit(self, requests: list[Request], listener: Listener) -> None:
        """Adds requests. A listener is called on this thread, at most once a step, and must be quick."""
        for request in requests:
            request.listener = listener
        self._send(partial(self._each, self._engine.add, requests))

    def abort(self, requests: list[Request]) -> None:
        self._inbox.put(partial(self._each, self._engine.abort, requests))

    def call(self, function: Callable[[Engine], T]) -> T:
        """Runs `function` on this thread once no request is left, with the engine and runner to itself.

        Like a listener, it must not wait for this worker, as `call` and the methods of an LLM do.
        """
        outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        def run() -> None:
            try:
                if self._engine.failure:
                    raise_copy(self._engine.failure)
                outcome.put((function(self._engine), None))
            except BaseException as error:
                outcome.put((None, error))

        self._send(partial(self._calls.append, run))
        value, error = outcome.get()
        if error:
            raise error
        result: T = value
        return result

    def close(self) -> None:
        """Fails what is running and closes the runner."""
        self._inbox.put(None)
        if threading.current_thread() is not self.thread:  # the garbage collector may call from there
            self.thread.join()

    def _send(self, message: Callable[[], object]) -> None:
        # The thread reads its inbox once more after `failure` is set. So either it finds this message,
        # or the second check below finds the failure.
        if not self._engine.failure:
            self._inbox.put(message)
        if self._engine.failure:
            raise_copy(self._engine.failure)
        if not self.thread.is_alive():
            raise DeviceError("a model does not survive a fork; load it in the process that uses it")

    def _run(self) -> None:
        engine = self._engine
        while self._read_inbox(wait=not engine.busy):
            with contextlib.suppress(BaseException):  # it has failed the requests, whose callers raise it
                engine.step()
            self._deliver()
        try:
            engine.close()
        finally:
            while not self._read_inbox(wait=False):
                pass
            self._deliver()

    def _read_inbox(self, wait: bool) -> bool:
        """Acts on every message, and returns False when one says to close."""
        while wait or not self._inbox.empty():
            message = self._inbox.get()
            if message is None:
                return False
            message()
            wait = False
        return True

    def _deliver(self) -> None:
        by_listener: dict[Listener | None, list[Event]] = defaultdict(list)
        for event in self._engine.take_events():
            by_listener[event[0].listener].append(event)
        for listener, events in by_listener.items():
            try:
                if listener:
                    listener(events)
            except Exception:  # the listener is gone, so nobody wants these requests any more
                self._each(self._engine.abort, [request for request, _ in events])
        if self._calls and not self._engine.busy:
            self._calls.popleft()()
            self._deliver()

    @staticmethod
    def _each(action: Callable[[Request], None], requests: list[Request]) -> None:
        for request in requests:
            action(request)
