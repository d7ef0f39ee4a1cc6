"""From the lines of a batch's input to the rows of its output.

Rows are a stored format: a later release must resume what this one wrote.
"""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from cudarun.batch.lines import Line, parse_line
from cudarun.batch.pins import Pins, record_pins
from cudarun.batch.records import Outcome, Record, record_task
from cudarun.batch.tasks import Task, run_tasks
from cudarun.checks import unwrap
from cudarun.errors import CudarunError, RequestError
from cudarun.json_input import without_nulls
from cudarun.openai_api.options import ApiOptions
from cudarun.sampling import Sampling, sequence_seed
from cudarun.session import Session
from cudarun.text.chat import with_date
from cudarun.text.tokenizer import reads_date

if TYPE_CHECKING:
    from cudarun.batch.openai_lines import OpenAiLines

Row = dict[str, Any]


class RowSettings(NamedTuple):
    """What a job's rows depend on, besides their lines and the model."""

    pins: Pins
    sampling_keywords: dict[str, Any]  # those that the flags gave
    api: ApiOptions


def make_rows(session: Session, settings: RowSettings, lines: Iterable[Line]) -> Iterator[str]:
    """The JSON of each line's row, in order."""
    return run_tasks(session, map(_Reader(session, settings).task, lines))


class _Reader:
    def __init__(self, session: Session, settings: RowSettings) -> None:
        self._session, self._settings = session, settings
        self._sampling = Sampling(**settings.sampling_keywords)
        session.reader.grammars.compile(self._sampling)  # a bad one is the job's fault, and not each line's
        self._date = settings.pins.date if reads_date(session.tokenizer) else None

    def task(self, line: Line) -> Task[str]:
        members = self._members(line)
        head = {"line": line.number}
        tail = record_pins(self._session, self._date) if line.rank == 0 else {}
        tail["fingerprint"] = line.fingerprint
        return Task(members.requests, lambda: json.dumps(head | members.result() | tail))

    def _members(self, line: Line) -> Task[Row]:
        """The task of what stands in a row between the line's number and its fingerprint."""
        try:
            if line.fault:
                raise RequestError(line.fault)
            record = without_nulls(parse_line(line.text))
        except RequestError as error:
            return Task([], _own_members(None, error).copy)
        # Each line gets its own seed, and gets the same one in any worker and after any restart.
        seed = sequence_seed(int(line.fingerprint, 16), line.rank + 1)
        if _is_openai_line(record):
            return self._openai_lines.task(record, f"{line.fingerprint}_{line.number}", seed)
        return self._own_task(record, seed)

    def _own_task(self, record: Record, seed: int) -> Task[Row]:
        if self._sampling.seed is None:
            record.setdefault("seed", seed)
        if self._date and "messages" in record:
            record["template_kwargs"] = with_date(record.get("template_kwargs"), self._date)
        label = record.pop("id", None)
        task = record_task(self._session, self._sampling, record, self._settings.pins.enforces_tools)
        return Task(task.requests, lambda: _own_members(label, task.result()))

    @cached_property
    def _openai_lines(self) -> "OpenAiLines":
        try:
            from cudarun.batch.openai_lines import OpenAiLines
        except ImportError as error:
            raise CudarunError(
                f"{error}; lines with a 'url' and a 'body' need cudarun's serve extra, so install that and "
                "run the same command again"
            ) from None
        return OpenAiLines(self._session, self._settings.api, [*self._settings.sampling_keywords], self._date)


def _is_openai_line(record: Record) -> bool:
    """Other data has a "url" or a "body" too, and its error row must keep the line's id."""
    marks = record.keys() & {"custom_id", "url", "body"}
    return len(marks) > 1 and record.keys().isdisjoint({"prompt", "messages"})


def _own_members(label: object, outcome: Outcome) -> Row:
    if isinstance(outcome, RequestError):
        return {"id": label, "error": str(outcome)}
    names = ["text", "token_ids", "finish_reason", "seed"]
    names += [] if outcome.top_logprobs is None else ["logprobs", "top_logprobs"]
    names += [] if outcome.experts is None else ["experts"]
    return {"id": label} | {name: unwrap(getattr(outcome, name)) for name in names}
