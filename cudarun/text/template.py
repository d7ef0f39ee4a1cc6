"""Renders a checkpoint's chat template, within limits on its time, memory and output."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from cudarun.errors import CudarunError, RequestError
from cudarun.text.markers import Markers
from cudarun.text.sandbox.jobs import Job, Outcome
from cudarun.text.sandbox.pool import pool

# Each limit has a fixed part, and a part for each character of the template's variables as JSON.
MAX_SECONDS, SECONDS_PER_CHARACTER = 2.0, 1e-5
MAX_MEMORY, MEMORY_PER_CHARACTER = 256 << 20, 64
MAX_CHARACTERS, CHARACTERS_PER_CHARACTER = 1_000_000, 4

_CURE = "format the prompt yourself and call generate"


class RejectedMessages(RequestError):
    """The template cannot take these messages, though it may take them in another form."""


class ChatTemplate:
    """A checkpoint's templates by name. Each compiles on first use, so a broken one only stops chat."""

    def __init__(self, sources: Mapping[str, str], named_tokens: Mapping[str, str], markers: Markers) -> None:
        self._sources = sources
        self._named_tokens = named_tokens
        self._markers = markers

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self._sources.values())

    def render(self, variables: Mapping[str, Any], now: datetime) -> str:
        """The prompt, with the template's own markers sealed. The variables must be JSON values."""
        name = "tool_use" if variables["tools"] and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise RequestError(
                f"this model has no {'default ' if self._sources else ''}chat template; "
                f"use an instruct model, or {_CURE}"
            )
        try:
            size = len(json.dumps(variables, ensure_ascii=False))
            job = Job(
                self._sources[name],
                self._markers.sealable,
                dict(self._named_tokens),
                dict(variables),
                now.isoformat(),
                max_seconds=MAX_SECONDS + SECONDS_PER_CHARACTER * size,
                max_memory=MAX_MEMORY + MEMORY_PER_CHARACTER * size,
                max_characters=MAX_CHARACTERS + CHARACTERS_PER_CHARACTER * size,
            )
            outcome = pool.run(job)
        except RecursionError:
            raise RequestError("the messages or tools are nested too deeply for a chat template") from None
        except OSError as error:
            raise CudarunError(f"the process that runs chat templates could not start: {error}") from error
        if outcome.kind == "died":  # which is no fault of the messages
            raise CudarunError(f"the process that runs chat templates ended with {outcome.text}")
        if outcome.kind in ("refused", "failed"):
            raise RejectedMessages(_explain(outcome, job))
        if outcome.kind != "rendered":
            raise RequestError(_explain(outcome, job))
        return outcome.text


def _explain(outcome: Outcome, job: Job) -> str:
    limits = {
        "too slow": f"{job.max_seconds:.1f} seconds of processor time",
        "too large": f"{job.max_memory >> 20:,} MiB of memory",
        "too long": f"{job.max_characters:,} characters of output",
    }
    if outcome.kind in limits:
        return f"the chat template passed its limit of {limits[outcome.kind]} for these messages; {_CURE}"
    if outcome.kind == "broken":
        return f"this model's chat template is broken at {outcome.text}; {_CURE}"
    if outcome.kind == "refused":
        return f"the chat template refused these messages: {outcome.text}"
    return f"the chat template failed on these messages: {outcome.text}"
