"""Reads a record: a prompt or a conversation with its settings, from a line or from a row of a table."""

from typing import Any

from cudarun.batch.tasks import Task
from cudarun.engine.request import Request
from cudarun.errors import RequestError
from cudarun.keywords import check_keywords
from cudarun.results import Completion
from cudarun.sampling import KEYWORDS, Sampling
from cudarun.session import Session
from cudarun.text.calls.tools import check_room_for_calls, read_tool_use

FIELDS = ("prompt", "messages", "tools", "template_kwargs", "continue_final_message", *KEYWORDS)

Record = dict[str, Any]
Outcome = Completion | RequestError


def record_task(
    session: Session, sampling: Sampling, record: Record, enforces_tools: bool = True
) -> Task[Outcome]:
    """Without `enforces_tools`, tools only go into the prompt, whatever their `strict` says."""
    try:
        request = _request(session, sampling, record, enforces_tools)
    except RequestError as error:
        refusal = _unnumbered(error)
        return Task([], lambda: refusal)
    return Task([request], lambda: _unnumbered(request.error) if request.error else request.completions[0])


def _request(session: Session, sampling: Sampling, record: Record, enforces_tools: bool) -> Request:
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
    use = read_tool_use(session.tokenizer, tools) if tools and enforces_tools else None
    (request,) = session.reader.requests([prompt], 1, sampling, keywords, tool_use=use)
    if tools:
        check_room_for_calls(request.sampling, use)
    return request


def _integer_if_whole(value: object) -> object:
    """A table's column with gaps holds 3 as 3.0. Beyond 2**53 digits are lost, so that stays a float."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _unnumbered(error: BaseException) -> RequestError:
    return RequestError(str(error).replace("prompt 0:", "the prompt:", 1))
