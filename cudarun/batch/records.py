"""Runs a stream of records, each a prompt with its settings, in order and in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

from cudarun.engine.request import Event, Request
from cudarun.engine.worker import raise_copy
from cudarun.errors import CheckpointError, RequestError
from cudarun.keywords import check_keywords
from cudarun.results import Completion
from cudarun.sampling import KEYWORDS, Sampling
from cudarun.session import Session
from cudarun.text.calls.tools import check_room_for_calls, read_tool_use
from cudarun.text.grammar import GrammarError

FIELDS = ("prompt", "messages", "tools", "template_kwargs", "continue_final_message", *KEYWORDS)

# How far the input is read ahead of the output. A record is held from when it is read until it is
# yielded, which may be long after it has finished if an earlier record is slow.
_RUNNING_PER_SLOT = 2  # more than one, so that a freed slot is filled at once
_HELD_PER_SLOT = 32
_HELD_TOKENS = 2**23  # in the prompts of the held records

Tag = TypeVar("Tag")
Record = dict[str, Any]
Outcome = Completion | RequestError


class PromptOnlyTools(Record):
    """A record whose tools only go into its prompt, whatever their `strict` says, as in release 0.1.0."""


def run_records(
    session: Session, sampling: Sampling, records: Iterable[tuple[Tag, Record | RequestError]]
) -> Iterator[tuple[Tag, Outcome]]:
    """Yields each record's tag and outcome. A bad record gives an error; a device fault is raised."""
    session.reader.grammars.compile(sampling)  # a bad one is the job's fault, and not each record's
    inbox: SimpleQueue[list[Event]] = SimpleQueue()
    held: deque[tuple[Tag, Request | RequestError]] = deque()
    running: set[Request] = set()
    remaining, slots, tokens = iter(records), session.options.max_batch, 0

    def has_room() -> bool:
        fits = len(held) < _HELD_PER_SLOT * slots and tokens < _HELD_TOKENS
        return fits and len(running) < _RUNNING_PER_SLOT * slots

    try:
        while True:
            while has_room() and (entry := next(remaining, None)):
                request = _request(session, sampling, entry[1])
                held.append((entry[0], request))
                if isinstance(request, Request):
                    running.add(request)
                    tokens += len(request.prompt)
                    session.worker.submit([request], inbox.put)
            if not held:
                return
            tag, request = held[0]
            if request in running or not inbox.empty():
                running.difference_update(ended for ended, _ in inbox.get())
                continue
            held.popleft()
            if isinstance(request, Request):
                tokens -= len(request.prompt)
                if request.error and not isinstance(request.error, CheckpointError | GrammarError):
                    raise_copy(request.error)
                yield tag, _unnumbered(request.error) if request.error else request.completions[0]
            else:
                yield tag, request
    finally:
        session.worker.abort(list(running))


def _request(session: Session, sampling: Sampling, record: Record | RequestError) -> Request | RequestError:
    if isinstance(record, RequestError):
        return record
    try:
        check_keywords(record, FIELDS)
        if ("prompt" in record) == ("messages" in record):
            raise RequestError("give exactly one of 'prompt' and 'messages'")
        tools = record.get("tools")
        extras = tools, record.get("template_kwargs")
        if "prompt" in record and any(extras):
            raise RequestError("'tools' and 'template_kwargs' need 'messages', not 'prompt'")
        continues = record.get("continue_final_message", False)
        if "prompt" in record and continues:
            raise RequestError("'continue_final_message' needs 'messages', not 'prompt'")
        prompt = (
            record["prompt"]
            if "prompt" in record
            else session.reader.chat_ids(record["messages"], *extras, continue_final_message=continues)
        )
        keywords = {name: _integer_if_whole(record[name]) for name in KEYWORDS if name in record}
        enforced = tools and not isinstance(record, PromptOnlyTools)
        use = read_tool_use(session.tokenizer, tools) if enforced else None
        (request,) = session.reader.requests([prompt], 1, sampling, keywords, tool_use=use)
        if tools:
            check_room_for_calls(request.sampling, use)
        return request
    except RequestError as error:
        return _unnumbered(error)


def _integer_if_whole(value: object) -> object:
    """A table's column with gaps holds 3 as 3.0. Beyond 2**53 digits are lost, so that stays a float."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _unnumbered(error: BaseException) -> RequestError:
    return RequestError(str(error).replace("prompt 0:", "the prompt:", 1))
