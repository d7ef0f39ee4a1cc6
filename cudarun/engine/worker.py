"""The thread that owns an engine.

Callers only put messages in a queue and wait on another. So they share steps, a slow consumer
never stalls the GPU, and Ctrl-C, which Python raises in the main thread, cannot land inside a step.
"""

import contextlib
import copy
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

from cudarun.engine.engine import Engine
from cudarun.engine.request import Event, Listener, Request
from cudarun.errors import CudarunError, DeviceError, RequestError

T = TypeVar("T")
Job = Request | Callable[[], None]  # the function is a call, which needs the engine to be idle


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
        self._held: OrderedDict[Job, None] = OrderedDict()  # a call that waits, and all that came after it
        self._awaited: set[Request] = set()  # their listeners have yet to hear of their end
        self._borrower: threading.Thread | None = None
        self.thread = threading.Thread(target=self._run, name="cudarun-engine", daemon=True)
        self.thread.start()

    def submit(self, requests: list[Request], listener: Listener) -> None:
        """Adds requests. A listener is called on this thread, at most once a step, and must be quick."""
        for request in requests:
            request.listener = listener
        self._send(partial(self._accept, requests))

    def abort(self, requests: list[Request]) -> None:
        self._inbox.put(partial(self._withdraw, requests))

    def call(self, function: Callable[[Engine], T]) -> T:
        """Runs `function` on this thread with the engine and runner to itself.

        It waits for the requests that were submitted before it, and later ones wait for it.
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

        try:
            self._send(partial(self._accept, [run]))
            value, error = outcome.get()
        except KeyboardInterrupt:
            self._inbox.put(partial(self._withdraw, [run]))
            raise
        if error:
            raise error
        result: T = value
        return result

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Engine]:
        """As `call`, for work that must stay on the calling thread. This one rests meanwhile."""
        lent, returned = threading.Event(), threading.Event()

        def lend() -> None:
            lent.set()
            returned.wait()

        try:
            self._send(partial(self._accept, [lend]))
            lent.wait()
            if self._engine.failure:
                raise_copy(self._engine.failure)
            try:
                self._borrower = threading.current_thread()
                yield self._engine
            finally:
                self._borrower = None
        finally:
            returned.set()
            self._inbox.put(partial(self._withdraw, [lend]))  # after Ctrl-C it may still be waiting its turn

    def close(self) -> None:
        """Fails what is running and closes the runner."""
        self._inbox.put(None)
        # The garbage collector may call from either of these threads.
        if threading.current_thread() not in (self.thread, self._borrower):
            self.thread.join()

    def _send(self, message: Callable[[], object]) -> None:
        if threading.current_thread() is self._borrower:
            raise RequestError("the iterator that update_weights reads cannot use the model itself")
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
        reason: CudarunError = RequestError("this model is closed; load it again")
        try:
            while self._read_inbox(wait=not (engine.busy or self._held)):
                with contextlib.suppress(BaseException):  # it has failed the requests, whose callers raise it
                    engine.step()
                self._deliver()
                if self._held:
                    self._release()
                    self._deliver()
        except BaseException as error:
            reason = DeviceError(f"the engine has stopped; load the model again ({error!r})")
        finally:
            self._shut_down(reason)

    def _shut_down(self, reason: CudarunError) -> None:
        """Leaves no caller waiting, even if an exception has cut the engine's bookkeeping short."""
        try:
            self._engine.close(reason)
            self._release()
            while not self._read_inbox(wait=False):
                pass
            self._deliver()
        finally:
            for request in list(self._awaited):
                request.error = reason
                self._tell(request.listener, [(request, None)])

    def _read_inbox(self, wait: bool) -> bool:
        """Acts on every message, and returns False when one says to close."""
        while wait or not self._inbox.empty():
            message = self._inbox.get()
            if message is None:
                return False
            message()
            wait = False
        return True

    def _accept(self, jobs: Sequence[Job]) -> None:
        self._awaited.update(job for job in jobs if isinstance(job, Request))
        self._held.update(dict.fromkeys(jobs))
        self._release()

    def _withdraw(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._held.pop(job, None)
            if isinstance(job, Request):
                self._engine.abort(job)
                self._awaited.discard(job)

    def _release(self) -> None:
        """Starts the held jobs in their order, as far as the first call that has to wait."""
        while self._held:
            job = next(iter(self._held))
            if not isinstance(job, Request) and self._engine.busy:
                return
            del self._held[job]
            if isinstance(job, Request):
                self._engine.add(job)
            else:
                job()

    def _deliver(self) -> None:
        by_listener: dict[Listener | None, list[Event]] = defaultdict(list)
        ended = []
        for event in self._engine.take_events():
            by_listener[event[0].listener].append(event)
            if event[1] is None:
                ended.append(event[0])
        for listener, events in by_listener.items():
            self._tell(listener, events)
        self._awaited.difference_update(ended)

    def _tell(self, listener: Listener | None, events: list[Event]) -> None:
        try:
            if listener:
                listener(events)
        except Exception:  # the listener is gone, so nobody wants these requests any more
            self._withdraw([request for request, _ in events])
