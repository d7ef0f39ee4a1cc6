"""The process that renders. It answers each job on its standard input, and ends when that closes."""

import contextlib
import functools
import json
import mmap
import signal
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from jinja2 import TemplateError, TemplateSyntaxError

from cudarun.text.sandbox.dialect import Program, Refusal
from cudarun.text.sandbox.jobs import Job, Outcome
from cudarun.text.sandbox.seals import show_seals

_MAX_CAUSE_CHARACTERS = 2000

_compile = functools.lru_cache(maxsize=16)(Program)


@functools.cache
def _bytes_at_start() -> int:
    """The address space before the first job, which the site's start-up hooks may have made large."""
    return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE


@contextlib.contextmanager
def _limited(job: Job) -> Iterator[None]:
    """Past the memory limit, allocations fail. Past the time limit, SIGPROF ends the process."""
    if sys.platform == "win32":  # which has neither limit
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (_bytes_at_start() + job.max_memory, before[1]))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, job.max_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def _render(job: Job) -> Outcome:
    try:
        program = _compile(job.source, job.markers)
        text = program.render(job.named_tokens, job.variables, datetime.fromisoformat(job.now))
        if len(text) > job.max_characters:
            return Outcome("too long")
        text.encode()  # fails on a lone surrogate, which could pass for a seal
        return Outcome("rendered", show_seals(text))
    except MemoryError:
        return Outcome("too large")
    except Refusal as error:
        return Outcome("refused", _printable(error))
    except TemplateSyntaxError as error:
        return Outcome("broken", _printable(f"line {error.lineno} ({error.message})"))
    except Exception as error:  # a template is a program, and can fail in any way
        cause = error if isinstance(error, TemplateError) else f"{type(error).__name__}: {error}"
        return Outcome("failed", _printable(cause))


def _printable(cause: object) -> str:
    return str(cause)[:_MAX_CAUSE_CHARACTERS].encode(errors="ignore").decode()


def main() -> None:
    for line in sys.stdin.buffer:
        job = Job(*json.loads(line))
        try:
            with _limited(job):
                outcome = _render(job)
        except MemoryError:  # while describing another error
            outcome = Outcome("too large")
        print(json.dumps(outcome), flush=True)
