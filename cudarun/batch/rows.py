"""From the lines of a batch's input to the rows of its output.

Rows are a stored format: a later release must resume what this one wrote.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from cudarun.batch.lines import Line, parse_line
from cudarun.batch.pins import record_pins
from cudarun.batch.records import PromptOnlyTools, Record, run_records
from cudarun.errors import RequestError
from cudarun.json_input import without_nulls
from cudarun.sampling import Sampling, sequence_seed
from cudarun.session import Session
from cudarun.text.chat import DATE_KEY, reads_date


def make_rows(session: Session, sampling: Sampling, lines: Iterable[Line]) -> Iterator[str]:
    """The JSON of each line's row, in order."""
    dated = reads_date(session.tokenizer)
    for (line, label), outcome in run_records(
        session, sampling, (_read(line, sampling, dated) for line in lines)
    ):
        row = {"line": line.number, "id": label}
        if isinstance(outcome, RequestError):
            row["error"] = str(outcome)
        else:
            names = ["text", "token_ids", "finish_reason", "seed"]
            names += [] if outcome.top_logprobs is None else ["logprobs", "top_logprobs"]
            row |= {name: getattr(outcome, name) for name in names}
        if line.rank == 0:
            row |= record_pins(session, line.date)
        yield json.dumps(row | {"fingerprint": line.fingerprint})


def _read(line: Line, sampling: Sampling, dated: bool) -> tuple[tuple[Line, Any], Record | RequestError]:
    """What the line's row needs, which is its id and all but its text, and the record to run."""
    heading = line._replace(text="")
    try:
        if line.fault:
            raise RequestError(line.fault)
        record = without_nulls(parse_line(line.text))
    except RequestError as error:
        return (heading, None), error
    if sampling.seed is None:
        # Each line gets its own seed, and gets the same one in any worker and after any restart.
        record.setdefault("seed", sequence_seed(int(line.fingerprint, 16), line.rank + 1))
    if dated and "messages" in record and isinstance(extras := record.get("template_kwargs", {}), dict):
        record["template_kwargs"] = {DATE_KEY: line.date} | extras
    label = record.pop("id", None)
    return (heading, label), record if line.enforces_tools else PromptOnlyTools(record)
