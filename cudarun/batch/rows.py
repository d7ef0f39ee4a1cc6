"""From the lines of a batch's input to the rows of its output.

Rows are a stored format: a later release must resume what this one wrote.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from cudarun.batch.lines import Line, parse_line
from cudarun.batch.records import Record, run_records
from cudarun.errors import RequestError
from cudarun.json_input import without_nulls
from cudarun.sampling import Sampling, sequence_seed
from cudarun.session import Session


def make_rows(session: Session, sampling: Sampling, lines: Iterable[Line]) -> Iterator[str]:
    """The JSON of each line's row, in order."""
    for (number, label, mark), outcome in run_records(
        session, sampling, (_read(line, sampling) for line in lines)
    ):
        row = {"line": number, "id": label}
        if isinstance(outcome, RequestError):
            row["error"] = str(outcome)
        else:
            names = ["text", "token_ids", "finish_reason", "seed"]
            names += [] if outcome.top_logprobs is None else ["logprobs", "top_logprobs"]
            row |= {name: getattr(outcome, name) for name in names}
        yield json.dumps(row | {"fingerprint": mark})


def _read(line: Line, sampling: Sampling) -> tuple[tuple[int, Any, str], Record | RequestError]:
    """The line's number, id and fingerprint, which its row repeats, and the record to run."""
    try:
        if line.fault:
            raise RequestError(line.fault)
        record = without_nulls(parse_line(line.text))
    except RequestError as error:
        return (line.number, None, line.fingerprint), error
    if sampling.seed is None:
        # Each line gets its own seed, and gets the same one in any worker and after any restart.
        record.setdefault("seed", sequence_seed(int(line.fingerprint, 16), line.rank + 1))
    return (line.number, record.pop("id", None), line.fingerprint), record
