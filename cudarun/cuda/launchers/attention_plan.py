"""Shares out a step's attention among thread blocks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudarun.cuda.driver.device import Architecture, Buffer
from cudarun.cuda.launchers.attention_tilings import choose_prefill_tiling
from cudarun.cuda.launchers.heads import CHUNK_TOKENS, Heads
from cudarun.cuda.launchers.layout import Rows
from cudarun.cuda.launchers.tables import TableWriter, table_bytes
from cudarun.cuda.launchers.work_lists import WorkList, enumerate_runs, find_runs
from cudarun.protocol import Ints

_NO_ITEMS, _NO_ROWS = np.empty((0, 5), np.int32), np.empty((0, 3), np.int32)


class AttentionCapacity(NamedTuple):
    """What shapes attention's launches and tables."""

    rows: int
    prefill_items: int
    decode_items: int
    decode_blocks: int  # they take the items in turn
    needs_merge: bool
    has_decode_runs: bool = False


@dataclass(frozen=True)
class AttentionWork:
    """A plan on the device."""

    rows: Rows
    ranges: Buffer
    rope_rows: WorkList
    prefill_items: WorkList
    decode_items: WorkList
    needs_merge: bool
    has_decode_runs: bool


@dataclass(frozen=True)
class AttentionPlan:
    """A decode row gets a partial result for each chunk that it sees.

    Rows that share a slot need each other's keys and values, so rope.cu writes those first.
    """

    decode_items: Ints  # [chunks, 4]: attention_decode.cu's Item; item i gives partial i
    prefill_items: Ints  # [items, 5]: attention_prefill.cu's Item
    rope_rows: Ints  # [rows, 3]: rope.cu's Row
    ranges: Ints  # [rows, 2]: each row's first partial, and how many it has to merge
    partials: int
    needs_merge: bool  # otherwise the other kernels finish every row
    has_decode_runs: bool  # several decode rows share a slot

    @staticmethod
    def table_bytes(rows: int, decode_items: int) -> int:
        """Enough for any plan of at most this size."""
        return table_bytes(4, 4, 4, 4, 8 * rows, 12 * rows, 20 * rows, 16 * decode_items)

    def exact_capacity(self, most_decode_blocks: int) -> AttentionCapacity:
        items = len(self.decode_items)
        blocks = min(items, most_decode_blocks)
        sizes = len(self.ranges), len(self.prefill_items), items, blocks
        return AttentionCapacity(*sizes, self.needs_merge, self.has_decode_runs)

    def write(self, writer: TableWriter, capacity: AttentionCapacity) -> AttentionWork:
        rope_rows = capacity.rows if capacity.prefill_items or self.has_decode_runs else 0
        return AttentionWork(
            rows=writer.count(len(self.ranges), capacity.rows),
            ranges=writer.put(self.ranges, capacity.rows),
            rope_rows=WorkList.write(writer, self.rope_rows, rope_rows),
            prefill_items=WorkList.write(writer, self.prefill_items, capacity.prefill_items),
            decode_items=WorkList.write(
                writer, self.decode_items, capacity.decode_items, capacity.decode_blocks
            ),
            needs_merge=self.needs_merge,
            has_decode_runs=self.has_decode_runs,
        )


def _plan_decode(heads: Heads, rows: NDArray[np.intp], slots: Ints, positions: Ints) -> tuple[Ints, Ints]:
    """The items of these rows, and their ranges of partials."""
    first_chunks = np.maximum(positions - heads.window + 1, 0) // CHUNK_TOKENS if heads.window else 0
    chunks = positions // CHUNK_TOKENS + 1 - first_chunks
    first_items = chunks.cumsum() - chunks
    items = np.array([rows, slots, positions, first_chunks - first_items], np.int32).T.repeat(chunks, 0)
    items[:, 3] += np.arange(len(items))
    return items, np.array([first_items, chunks], np.int32).T


def plan_attention(
    heads: Heads,
    architecture: Architecture,
    rounds_alone: bool,
    slots: Ints,
    positions: Ints,
    decode_rows: int = 0,
) -> AttentionPlan:
    """Without `rounds_alone` (see Heads), even a prefill row gives a partial for the merge to round.

    `decode_rows` is as in Step.
    """
    if not (slots[1:] == slots[:-1]).any():  # most steps, so the host must be quick
        decode_items, ranges = _plan_decode(heads, np.arange(len(slots)), slots, positions)
        needs_merge = len(decode_items) > len(slots) or not rounds_alone
        return AttentionPlan(decode_items, _NO_ITEMS, _NO_ROWS, ranges, len(decode_items), needs_merge, False)

    starts, lengths = find_runs(slots)
    ranges = np.empty((len(slots), 2), np.int32)
    is_prefill = (lengths > 1) & (starts >= decode_rows)
    in_prefill = np.repeat(is_prefill, lengths)
    decoded = np.flatnonzero(~in_prefill)
    decode_items, ranges[decoded] = _plan_decode(heads, decoded, slots[decoded], positions[decoded])

    row = np.flatnonzero(np.repeat(lengths > 1, lengths)).astype(np.int32)
    rope_rows = np.stack([row, slots[row], positions[row]], 1)
    prefilled = len(slots) - len(decoded)
    ranges[in_prefill, 0] = len(decode_items) + np.arange(prefilled)
    ranges[in_prefill, 1] = 0 if rounds_alone else 1
    item_rows = choose_prefill_tiling(heads, architecture).item_queries // heads.group
    run, index = enumerate_runs((lengths + item_rows - 1) // item_rows * is_prefill)
    first = starts[run] + index * item_rows
    count = np.minimum(lengths[run] - index * item_rows, item_rows)
    items = np.stack([first, count, slots[first], positions[first], ranges[first, 0]], 1)
    longest_first = np.argsort(-positions[first], kind="stable")

    partials = len(decode_items) + (0 if rounds_alone else prefilled)
    needs_merge = len(decode_items) > len(decoded) or not rounds_alone
    has_decode_runs = len(rope_rows) > prefilled
    return AttentionPlan(
        decode_items, items[longest_first], rope_rows, ranges, partials, needs_merge, has_decode_runs
    )
