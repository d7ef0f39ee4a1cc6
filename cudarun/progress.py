"""The progress bars of a long call, and of loading."""

import sys
import time
import warnings
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from cudarun.engine.request import Request

with warnings.catch_warnings(action="ignore"):  # a notebook without ipywidgets just gets a plain bar
    from tqdm.auto import tqdm

DELAY_SECONDS = 2.0
REFRESH_SECONDS = 0.25


def show_loading(layers: Iterable[int]) -> Iterable[int]:
    bar: Iterable[int] = tqdm(layers, "Loading", unit="layer", delay=1, disable=None)
    return bar


class Progress:
    """Counts tokens read and written. It appears after a delay, in terminals and notebooks only."""

    def __init__(self, requests: list[Request]) -> None:
        self._total = sum(request.work for request in requests)
        self._ended = 0
        visible = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        self._enabled = visible and not any(request.stream for request in requests)
        self._due = time.monotonic() + DELAY_SECONDS
        self._bar: Any = None

    def end(self, request: Request) -> None:
        self._ended += request.work

    def refresh(self, unfinished: Iterable[Request]) -> None:
        if not self._enabled or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + REFRESH_SECONDS
        # Requests start in order, so none after the first untouched one has begun.
        done = self._ended + sum(takewhile(bool, (request.progress for request in unfinished)))
        if self._bar is None:
            self._bar = tqdm(total=self._total, initial=done, unit="token", unit_scale=True, leave=False)
        self._bar.update(max(0, done - self._bar.n))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
