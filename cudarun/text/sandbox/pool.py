"""Starts the processes that render, and keeps them for the next job of any model."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from cudarun.text.sandbox.jobs import Job, Outcome

MAX_PROCESSES = 4  # more than one, so that a slow job does not hold up the others


class _Process:
    def __init__(self) -> None:
        self._child = subprocess.Popen(
            [sys.executable or "", "-P", Path(__file__).with_name("start.py")],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the caller to handle
        )

    @property
    def alive(self) -> bool:
        """False too in a fork of the process that started it, which must not share its pipes."""
        return self._child.poll() is None

    def run(self, job: Job) -> Outcome:
        assert self._child.stdin is not None
        assert self._child.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.write(json.dumps(job).encode() + b"\n")
            self._child.stdin.flush()
        for line in self._child.stdout:
            if line.startswith(b'["') and line.endswith(b"\n"):  # a sitecustomize may print at start-up
                return Outcome(*json.loads(line))
        status = self._child.wait()
        if sys.platform != "win32" and status == -signal.SIGPROF:
            return Outcome("too slow")
        return Outcome("died", f"status {status}")

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._child:
            self._child.kill()


class _Pool:
    def __init__(self) -> None:
        self._idle: list[_Process] = []
        self.reset_locks()

    def reset_locks(self) -> None:
        """A fork has none of the threads that held them."""
        self._vacancies = threading.Semaphore(MAX_PROCESSES)
        self._lock = threading.Lock()

    def run(self, job: Job) -> Outcome:
        with self._vacancies:
            process = self._take()
            try:
                outcome = process.run(job)
            except BaseException:
                process.close()  # its answer would go to the next job
                raise
            self._idle.append(process)
            return outcome

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> _Process:
        with self._lock:
            while self._idle:
                if (process := self._idle.pop()).alive:
                    return process
                process.close()
        return _Process()


pool = _Pool()
atexit.register(pool.close)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=pool.reset_locks)
