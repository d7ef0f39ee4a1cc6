"""Receives the bodies of requests, and has them parsed and tokenised away from the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cudarun.openai_api.errors import Refusal
from cudarun.openai_api.queries import Compiling
from cudarun.serve.pacing import Pacer

MAX_BODY_BYTES = 8 << 20
MAX_WAITING_BYTES = 256 << 20  # of all the large bodies that are arriving, or waiting for their turn
MAX_WAITING_GRAMMARS = 1024  # a request counts until it is compiled, even if its client has left

_SMALL_BYTES = 64 << 10
_SMALL_THREADS = 4
_GRAMMAR_THREADS = 2
_REST_PER_SECOND = 4  # of a large body's parsing, which keeps the interpreter from everyone else

_Result = TypeVar("_Result")


class Intake:
    """Large bodies take turns on one thread, which bounds their memory. Small ones never wait for them.

    Templates and grammars can be slow, so they have threads of their own, for which nothing else waits.
    """

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._small = ThreadPoolExecutor(_SMALL_THREADS, "cudarun-small-bodies")
        self._templates = ThreadPoolExecutor(_SMALL_THREADS, "cudarun-small-chats")
        self._large = ThreadPoolExecutor(1, "cudarun-large-bodies")
        self._grammars = ThreadPoolExecutor(_GRAMMAR_THREADS, "cudarun-grammars")
        self._waiting_bytes = 0
        self._waiting_grammars = 0
        self._rested_at = 0.0

    async def read(
        self,
        parts: AsyncIterator[bytes],
        parse: Callable[[bytes], _Result | Compiling[_Result]],
        *,
        may_render: bool,
    ) -> _Result:
        """`may_render` says that `parse` may have to render a chat template."""
        body, counted = bytearray(), 0
        try:
            async for part in parts:
                body += part
                if len(body) > _SMALL_BYTES:
                    self._waiting_bytes += len(body) - counted
                    counted = len(body)
                    self._check_size(body)
                    await self._pacer.rest()
            run = asyncio.get_running_loop().run_in_executor
            if counted:
                parsed = await run(self._large, lambda: self._parse_large(parse, body))
            else:
                parsed = await run(self._templates if may_render else self._small, parse, bytes(body))
            return await self._compile(parsed) if isinstance(parsed, Compiling) else parsed
        finally:
            self._waiting_bytes -= counted
            body.clear()  # an error's traceback may keep this frame for a while

    async def _compile(self, parsed: Compiling[_Result]) -> _Result:
        if self._waiting_grammars >= MAX_WAITING_GRAMMARS:
            raise Refusal(
                f"the server has its limit of {MAX_WAITING_GRAMMARS:,} schemas and grammars to compile; "
                "try again shortly",
                429,
            )
        self._waiting_grammars += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._grammars, parsed.finish)
        finally:
            self._waiting_grammars -= 1

    def _parse_large(self, parse: Callable[[bytes], _Result], body: bytearray) -> _Result:
        time.sleep(max(self._rested_at - time.monotonic(), 0))
        start = time.thread_time()
        try:
            return parse(bytes(body))
        finally:
            self._rested_at = time.monotonic() + _REST_PER_SECOND * (time.thread_time() - start)

    def _check_size(self, body: bytearray) -> None:
        if len(body) > MAX_BODY_BYTES:
            raise Refusal(f"the body is over the limit of {MAX_BODY_BYTES:,} bytes; split the request", 413)
        if self._waiting_bytes > MAX_WAITING_BYTES:
            raise Refusal(
                f"the server is reading its limit of {MAX_WAITING_BYTES:,} bytes of large requests; "
                "try again shortly",
                429,
            )
