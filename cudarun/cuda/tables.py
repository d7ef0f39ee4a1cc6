"""A step's numbers as the kernels read them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from cudarun.cuda.driver.device import Buffer, Device
from cudarun.cuda.launchers.layout import Rows
from cudarun.cuda.launchers.sampler import REQUEST_BYTES, Requests
from cudarun.cuda.launchers.tables import TableWriter, table_bytes
from cudarun.protocol import Step


class StepSize(NamedTuple):
    rows: int
    outputs: int


class Planner(Protocol):
    """Works out each step's tables for one kind of mixer. All the layers of that kind share it.

    A plan is whatever `plan` returns, and only the planner looks inside.
    """

    table_bytes: int  # the most that `write` writes
    starting_bytes: int  # of its own buffers, which grow on demand
    bytes_per_page: int  # what those need besides, for each page of the longest context

    def plan(self, step: Step) -> Any: ...

    def has_room(self, plan: Any) -> bool: ...

    def make_room(self, plan: Any, longest_context: int) -> None:
        """Replaces its buffers with larger ones. No queued work and no graph may still use them."""

    def capacity(self, plan: Any, rounded: StepSize | None) -> Hashable:
        """All that shapes its launches: exactly, or for the graph that serves steps of `rounded` size."""

    def write(self, writer: TableWriter, plan: Any, capacity: Any) -> Any:
        """Returns the work that its blocks find in `Tables.work`."""


class Capacity(NamedTuple):
    """Steps of equal capacity have the same launches."""

    rows: int
    outputs: int
    planned: tuple[Hashable, ...]  # by planner
    masked: bool  # the launches end before the sampler, which has to wait for its masks
    drafted: bool  # a slot may sample at several rows
    keeps_experts: bool

    @classmethod
    def of(cls, step: Step, plans: Mapping[Planner, Any], rounded: StepSize | None = None) -> "Capacity":
        """The step's exact capacity, or that of the graph which serves steps of `rounded` size."""
        rows, outputs = rounded or (len(step.row_slots), len(step.output_rows))
        return cls(
            rows=rows,
            outputs=outputs,
            planned=tuple(planner.capacity(plan, rounded) for planner, plan in plans.items()),
            masked=bool(step.masked_outputs),
            drafted=bool(step.decode_rows),
            keeps_experts=step.keep_experts,
        )


class LastRows(NamedTuple):
    """The rows that go through the last layer. See last_layer.py."""

    rows: Rows
    kept: Buffer
    output_rows: Buffer
    work: Mapping[Planner, Any]


@dataclass(frozen=True)
class Tables:
    rows: Rows
    tokens: Buffer
    slots: Buffer
    outputs: Rows
    output_rows: Buffer
    requests: Buffer
    work: Mapping[Planner, Any]
    masked: bool
    drafted: bool
    keeps_experts: bool
    last_rows: LastRows | None = None  # without these, every row goes through the last layer


def most_table_bytes(most: StepSize, planners: Sequence[Planner]) -> int:
    own = table_bytes(4, 4 * most.rows, 4 * most.rows, 4, 4 * most.outputs, REQUEST_BYTES * most.outputs)
    return own + sum(planner.table_bytes for planner in planners)


def upload_tables(
    device: Device,
    buffer: Buffer,
    step: Step,
    requests: Requests,
    plans: Mapping[Planner, Any],
    capacity: Capacity,
) -> Tables:
    writer = TableWriter(buffer)
    planned = zip(plans.items(), capacity.planned, strict=True)
    tables = Tables(
        rows=writer.count(len(step.row_slots), capacity.rows),
        tokens=writer.put(step.row_tokens, capacity.rows),
        slots=writer.put(step.row_slots, capacity.rows),
        outputs=writer.count(len(requests), capacity.outputs),
        output_rows=writer.put(step.output_rows, capacity.outputs),
        requests=writer.put(requests, capacity.outputs),
        work={planner: planner.write(writer, plan, own) for (planner, plan), own in planned},
        masked=capacity.masked,
        drafted=capacity.drafted,
        keeps_experts=capacity.keeps_experts,
    )
    writer.upload(device)
    return tables
