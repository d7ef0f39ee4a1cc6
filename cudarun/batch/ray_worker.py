"""The class that Ray Data runs on each GPU. Importing it does not import Ray."""

import functools
import inspect
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudarun.batch.records import FIELDS, Outcome, record_task
from cudarun.batch.tasks import run_tasks
from cudarun.checks import brief
from cudarun.errors import RequestError
from cudarun.keywords import check_keywords
from cudarun.llm import session_of
from cudarun.loading import load
from cudarun.sampling import KEYWORDS, Sampling
from cudarun.session import Session

Columns = Mapping[str, Any]

# Release 0.1.0 passed other columns through, and data often has its own "choices" or "prediction".
_ALWAYS_READ = (
    "prompt",
    "messages",
    "tools",
    "template_kwargs",
    *KEYWORDS[: KEYWORDS.index("top_logprobs") + 1],
)
_UNREPORTED = {"logprob_token_ids", "return_experts"}


class _Result(NamedTuple):
    """One row of the new columns."""

    text: str = ""
    token_ids: Sequence[int] = ()
    finish_reason: str = ""
    seed: int = 0
    error: str = ""

    @classmethod
    def of(cls, outcome: Outcome) -> "_Result":
        if isinstance(outcome, RequestError):
            return cls(error=str(outcome))
        return cls(outcome.text, outcome.token_ids, outcome.finish_reason, outcome.seed)


class RayWorker:
    """For `Dataset.map_batches`: one engine, loaded by the first batch.

    The keywords are those of `cudarun.load` and `cudarun.Sampling`. `columns` names the further columns to
    read as settings, such as "json_schema".
    """

    def __init__(
        self, model: str | os.PathLike[str] | None = None, *, columns: Collection[str] = (), **keywords: Any
    ) -> None:
        if not isinstance(columns, list | tuple | set) or not all(isinstance(name, str) for name in columns):
            raise RequestError(f"columns must be a list of names, not {brief(columns)}")
        check_keywords(columns, FIELDS)
        self._columns = {*_ALWAYS_READ, *columns}
        check_keywords(keywords, [*inspect.signature(load).parameters, *KEYWORDS])
        if unreported := sorted(_UNREPORTED & {*columns, *keywords}):
            raise RequestError(f"RayWorker has no column for {unreported[0]}; use cudarun batch --workers")
        self._sampling = Sampling(**{name: keywords.pop(name) for name in KEYWORDS if name in keywords})
        self._load_keywords = {"model": model, **keywords}

    def __call__(self, batch: Columns) -> dict[str, Any]:
        """Reads `prompt` or `messages`, and the columns that are settings. Keeps every column."""
        if "prompt" not in batch and "messages" not in batch:
            raise RequestError(f"the data needs a column 'prompt' or 'messages'; it has {list(batch)}")
        names = [name for name in FIELDS if name in batch and name in self._columns]
        if passed := [name for name in FIELDS if name in batch and name not in self._columns]:
            warnings.warn(
                f"the columns {passed} are kept as data; to apply them as settings, name them in columns",
                stacklevel=1,
            )
        rows = zip(*(batch[name] for name in names), strict=True)
        records = (_plain(dict(zip(names, row, strict=True))) for row in rows)
        self._session.reader.grammars.compile(self._sampling)  # a bad one is no fault of each row
        tasks = (record_task(self._session, self._sampling, record) for record in records)
        results = list(map(_Result.of, run_tasks(self._session, tasks)))
        # Each column has one type whatever the rows hold, so that batches can be joined.
        return {
            **batch,
            "text": _objects([result.text for result in results]),
            "token_ids": _objects([np.array(result.token_ids, np.int64) for result in results]),
            "finish_reason": _objects([result.finish_reason for result in results]),
            "seed": np.array([result.seed for result in results], np.uint64),
            "error": _objects([result.error for result in results]),
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    @functools.cached_property
    def _session(self) -> Session:
        return session_of(load(**self._load_keywords))


def _plain(value: Any) -> Any:
    """A value as it was before Arrow, which fills gaps with nulls or NaN."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        items = ((key, _plain(item)) for key, item in value.items())
        return {key: item for key, item in items if (item is not None or key == "content") and item == item}
    return value


def _objects(values: list[Any]) -> NDArray[np.object_]:
    return np.fromiter(values, object, len(values))
