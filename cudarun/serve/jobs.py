"""Runs a stream of records, each a prompt with its settings, in order and in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

from cudarun.checks import check_keywords
from cudarun.engine.request import Event, Request
from cudarun.engine.worker import raise_copy
from cudarun.errors import CheckpointError, RequestError
from cudarun.results import Completion
from cudarun.sampling import KEYWORDS, Sampling
from cudarun.serve.inputs import chat_prompt
from cudarun.session import Session

FIELDS = ("prompt", "messages", "tools", "template_kwargs", *KEYWORDS)

_RUNNING_BATCHES = 2  # times max_batch, so that a freed slot is filled at once
_HELD_BATCHES = 32  # the same, with the results that wait for an earlier one
_HELD_TOKENS = 2**23  # of their prompts

Tag = TypeVar("Tag")
Record = dict[str, Any]
Outcome = Completion | RequestError


def run_records(
    session: Session, sampling: Sampling, records: Iterable[tuple[Tag, Record | RequestError]]
) -> Iterator[tuple[Tag, Outcome]]:
    """A fault of one record is its outcome. Any other, such as the device's, is raised."""
    inbox: SimpleQueue[list[Event]] = SimpleQueue()
    held: deque[tuple[Tag, Request | RequestError]] = deque()
    running: set[Request] = set()
    remaining, batch, tokens = iter(records), session.options.max_batch, 0

    def has_room() -> bool:
        fits = len(held) < _HELD_BATCHES * batch and tokens < _HELD_TOKENS
        return fits and len(running) < _RUNNING_BATCHES * batch

    try:
        while True:
            while has_room() and (entry := next(remaining, None)):
                job = _request(session, sampling, entry[1])
                held.append((entry[0], job))
                if isinstance(job, Request):
                    running.add(job)
                    tokens += len(job.prompt)
                    session.worker.submit([job], inbox.put)
            if not held:
                return
            tag, job = held[0]
            if job in running or not inbox.empty():
                running.difference_update(request for request, _ in inbox.get())
                continue
            held.popleft()
            if isinstance(job, Request):
                tokens -= len(job.prompt)
                if job.error and not isinstance(job.error, CheckpointError):
                    raise_copy(job.error)
                yield tag, _unnumbered(job.error) if job.error else job.completions[0]
            else:
                yield tag, job
    finally:
        session.worker.abort(list(running))


def _request(session: Session, sampling: Sampling, record: Record | RequestError) -> Request | RequestError:
    if isinstance(record, RequestError):
        return record
    try:
        check_keywords(record, FIELDS)
        if ("prompt" in record) == ("messages" in record):
            raise RequestError("give exactly one of 'prompt' and 'messages'")
        extras = record.get("tools"), record.get("template_kwargs")
        if "prompt" in record and any(extras):
            raise RequestError("'tools' and 'template_kwargs' need 'messages', not 'prompt'")
        prompt = (
            record["prompt"]
            if "prompt" in record
            else chat_prompt(session.reader, record["messages"], *extras)
        )
        keywords = {name: _integer_if_whole(record[name]) for name in KEYWORDS if name in record}
        return session.reader.requests([prompt], 1, sampling, keywords)[0]
    except RequestError as error:
        return _unnumbered(error)


def _integer_if_whole(value: object) -> object:
    """A table's column with gaps holds 3 as 3.0. Beyond 2**53 digits are lost, so that stays a float."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _unnumbered(error: BaseException) -> RequestError:
    return RequestError(str(error).replace("prompt 0:", "the prompt:", 1))
