"""RoPE and attention, over a paged cache that lasts for one call."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cudarun.checks import check_choice, check_number
from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import ceil_div
from cudarun.cuda.launchers.attention import AttentionLauncher, CachePlace, Partials
from cudarun.cuda.launchers.attention_plan import AttentionPlan, plan_attention
from cudarun.cuda.launchers.heads import Heads
from cudarun.cuda.launchers.layout import Inputs
from cudarun.cuda.launchers.tables import TableWriter
from cudarun.cuda.launchers.work_lists import WorkList
from cudarun.errors import RequestError
from cudarun.keywords import checking_keywords
from cudarun.model.formats import CACHE_FORMATS
from cudarun.model.limits import HEAD_SIZE_MULTIPLE, MAX_HEAD_SIZE, MAX_HEADS_PER_KV_HEAD, WIDE_HEAD_SIZE
from cudarun.model.rope import Rope
from cudarun.ops.arguments import Array, check_format
from cudarun.ops.call import Call, calling
from cudarun.protocol import PAGE_TOKENS, Ints

_MAX_POSITION = 1 << 24  # float32 holds it exactly


class _Cache:
    """`batch` slots with a position for each row of `angles`, by which keys and queries turn."""

    def __init__(self, call: Call, heads: Heads, batch: int, angles: NDArray[np.float32]) -> None:
        self._call, self._length = call, len(angles)
        pages_per_slot, page_bytes = ceil_div(self._length, PAGE_TOKENS), heads.kv_heads * heads.tile_bytes
        pages = call.allocate(batch * pages_per_slot * page_bytes)
        table = pages.address + page_bytes * np.arange(batch * pages_per_slot, dtype=np.uint64)
        nothing = pages.region(0, 0)
        self._launcher = AttentionLauncher(
            kernels=call.kernels,
            heads=heads,
            epsilon=0.0,
            scale=1.0,
            parameters=nothing,
            angles=call.put(angles),
            cache=CachePlace(call.put(table), pages_per_slot, offset=0),
            queries=nothing,
        )

    def fill(self, k: Array, v: Array) -> Buffer:
        """Writes every position, from rows [batch x length, columns]. Returns the turned keys, as f16.

        The `rope` kernel writes the cache. It also turns queries, so the keys stand in for those.
        """
        call, heads = self._call, replace(self._launcher.heads, heads=self._launcher.heads.kv_heads)
        queries, rows = call.allocate(len(k) * heads.query_bytes), np.arange(len(k), dtype=np.int32)
        every_row = WorkList(call.put(np.stack([rows, *np.divmod(rows, self._length)], 1)), call.rows(len(k)))
        replace(self._launcher, heads=heads, queries=queries).rope(call.put_rows(k, k, v), every_row)
        return queries

    def attend(self, qkv: Buffer, slots: Ints, positions: Ints, scale: float, format: str) -> Array:
        call, heads, rows = self._call, self._launcher.heads, len(slots)
        output = Inputs.allocate(call.allocate, check_format(format).inputs, rows, heads.columns)
        architecture = call.kernels.device.architecture
        plan = plan_attention(heads, architecture, heads.rounds_alone(output.format), slots, positions)
        writer = TableWriter(call.allocate(AttentionPlan.table_bytes(rows, len(plan.decode_items))))
        work = plan.write(writer, plan.exact_capacity(most_decode_blocks=len(plan.decode_items)))
        writer.upload(call.kernels.device)
        launcher = replace(self._launcher, scale=scale, queries=call.allocate(rows * heads.query_bytes))
        launcher(output, qkv, work, Partials.allocate(call.allocate, heads, plan.partials))
        return call.get_inputs(output, rows, heads.columns).reshape(rows, heads.heads, heads.size)


def _check_heads(heads: int, kv_heads: int, size: int, kv_cache: str = "f16") -> Heads:
    if size % HEAD_SIZE_MULTIPLE:
        raise RequestError(f"head_size must be a multiple of {HEAD_SIZE_MULTIPLE}, not {size}")
    if MAX_HEAD_SIZE < size < WIDE_HEAD_SIZE:
        raise RequestError(f"head_size must be {WIDE_HEAD_SIZE}, or at most {MAX_HEAD_SIZE}, not {size}")
    if heads % kv_heads or heads // kv_heads > MAX_HEADS_PER_KV_HEAD:
        raise RequestError(
            f"kv_heads must divide the {heads} query heads into groups of at most "
            f"{MAX_HEADS_PER_KV_HEAD}, and {kv_heads} does not"
        )
    return Heads(heads, kv_heads, size, check_choice("kv_cache", kv_cache, CACHE_FORMATS) == "int8")


@checking_keywords()
def rope(x: Array, positions: Array | None = None, *, theta: float = 1e4, pairing: str = "half") -> Array:
    """Turns x [tokens, heads, head_size] in float32, and returns the float16 that attention reads.

    Pair i turns by position / theta ** (2i / head_size); `positions` count from 0 by default. "half" pairs
    dimension i with i + head_size / 2. "adjacent" pairs 2i with 2i + 1, by a permutation around the kernel.
    """
    adjacent = check_choice("pairing", pairing, ("half", "adjacent")) == "adjacent"
    theta = check_number("theta", theta, 1, 1e30)
    with calling(x, positions) as call:
        x = call.floats("x", x, "tokens", "heads", "head_size")
        tokens, count, size = x.shape
        heads = _check_heads(count, count, size)
        positions = np.arange(tokens) if positions is None else positions
        positions = call.integers("positions", positions, "tokens", 0, _MAX_POSITION)
        angles = Rope(tuple(theta ** (-np.arange(0, size, 2) / size))).angles(positions)
        rows = (x.reshape(tokens, count, -1, 2).swapaxes(2, 3) if adjacent else x).reshape(tokens, -1)
        queries = _Cache(call, heads, 1, angles).fill(rows, rows)
        turned = call.get(queries, np.float16, tokens, count, -1)[:, :, :size]
        turned = turned.reshape(tokens, count, 2, -1).swapaxes(2, 3) if adjacent else turned
        return call.xp.ascontiguousarray(turned).reshape(x.shape)


@checking_keywords()
def prefill_attention(
    q: Array, k: Array, v: Array, *, scale: float | None = None, kv_cache: str = "f16", format: str = "q8_0"
) -> Array:
    """Causal attention of q [tokens, heads, head_size], the last of k and v [length, kv_heads, head_size].

    Queries and softmax weights are rounded to f16, k and v to `kv_cache`, and the result as
    `round_activations` rounds a token's heads. `scale` defaults to head_size ** -0.5. There is no RoPE.
    """
    with calling(q, k, v) as call:
        q = call.floats("q", q, "tokens", "heads", "head_size")
        k = call.floats("k", k, "length", "kv_heads", "head_size")
        v = call.floats("v", v, "length", "kv_heads", "head_size")
        if len(q) > len(k):
            raise RequestError(f"q has {len(q):,} tokens and k only {len(k):,}; each query needs its own key")
        slots, positions = np.zeros(len(q), np.int32), np.arange(len(k) - len(q), len(k), dtype=np.int32)
        return _attend(call, q, k[None], v[None], slots, positions, scale, kv_cache, format)


@checking_keywords()
def decode_attention(
    q: Array,
    k: Array,
    v: Array,
    lengths: Array | None = None,
    *,
    scale: float | None = None,
    kv_cache: str = "f16",
    format: str = "q8_0",
) -> Array:
    """One query per sequence: q [batch, heads, head_size], k and v [batch, length, kv_heads, head_size].

    Sequence b sees its first lengths[b] positions, by default all. The bits are `prefill_attention`'s.
    """
    with calling(q, k, v, lengths) as call:
        q = call.floats("q", q, "batch", "heads", "head_size")
        k = call.floats("k", k, "batch", "length", "kv_heads", "head_size")
        v = call.floats("v", v, "batch", "length", "kv_heads", "head_size")
        batch, length = k.shape[:2]
        lengths = np.full(batch, length) if lengths is None else lengths
        positions = call.integers("lengths", lengths, "batch", 1, length) - 1
        return _attend(call, q, k, v, np.arange(batch, dtype=np.int32), positions, scale, kv_cache, format)


def _attend(
    call: Call,
    q: Array,
    k: Array,
    v: Array,
    slots: Ints,
    positions: Ints,
    scale: float | None,
    kv_cache: str,
    format: str,
) -> Array:
    batch, length, kv_heads, size = k.shape
    heads = _check_heads(q.shape[1], kv_heads, size, kv_cache)
    scale = size**-0.5 if scale is None else check_number("scale", scale, 0, 1e6, above=True)
    k, v = (call.xp.asarray(array).reshape(batch * length, -1) for array in (k, v))
    cache = _Cache(call, heads, batch, Rope((0.0,) * (size // 2)).angles(np.zeros(length)))
    cache.fill(k, v)
    own = call.xp.asarray(slots.astype(np.int64) * length + positions)  # a step brings its rows' k and v
    qkv = call.put_rows(q.reshape(len(q), -1), k[own], v[own])
    return cache.attend(qkv, slots, positions, scale, format)
