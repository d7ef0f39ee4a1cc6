"""rope.cu, attention_prefill.cu, attention_decode.cu and attention_merge.cu."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from cudarun.cuda.cache import Pages
from cudarun.cuda.driver.device import Architecture
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.attention import AttentionLauncher, Partials
from cudarun.cuda.launchers.attention_plan import AttentionCapacity, AttentionPlan, plan_attention
from cudarun.cuda.launchers.attention_tilings import choose_decode_tiling
from cudarun.cuda.launchers.heads import CHUNK_TOKENS, Heads
from cudarun.cuda.launchers.layout import Inputs
from cudarun.cuda.launchers.tables import TableWriter
from cudarun.cuda.weights import pad_columns
from cudarun.errors import DeviceError
from cudarun.model.formats import WEIGHT_FORMATS
from cudarun.model.rope import Rope
from cudarun.protocol import PAGE_TOKENS
from tests.harness import HarnessDevice
from tests.kernels.buffers import get, is_poison, normal, poisoned, put, put_rows
from tests.kernels.formats import assert_inputs_close, decode_inputs

EPSILON = 1e-2  # large enough to matter
LAYERS = 2
SHAPES = [
    Heads(4, 2, 32, False, qk_norm=True),
    Heads(4, 2, 32, True, qk_norm=True),
    Heads(9, 3, 64, False),
    Heads(7, 1, 64, True, qkv_bias=True),
    Heads(7, 1, 80, False, qk_norm=True, qkv_bias=True),
    Heads(3, 1, 80, True),
    Heads(2, 2, 96, False, qkv_bias=True),
    Heads(12, 1, 96, True, qk_norm=True),
    Heads(12, 4, 64, False),
    Heads(16, 1, 128, False),
    Heads(8, 1, 128, True),
]
SMALL, WIDE = SHAPES[:2], SHAPES[-2:]
# Heads of two bands. The first two are as Qwen3.5's, and the third has the most query heads.
BANDED = [
    Heads(2, 1, 256, False, qk_norm=True, output_gate=True, unturned=192),
    Heads(6, 2, 256, True, qk_norm=True, output_gate=True, unturned=192),
    Heads(16, 1, 256, False, qkv_bias=True),
]
GATED = Heads(6, 2, 80, False, qk_norm=True, output_gate=True, unturned=56)  # the merge applies its gates
WGMMA = SHAPES[2]  # on Hopper its prefill takes wgmma, and its decode does not
FINISHED = Heads(8, 2, 32, False)  # prefill finishes its rows, and leaves the merge to long decode rows
GPT_OSS = Heads(8, 2, 64, False, qkv_bias=True, sinks=True, window=128)
GEMMA_LOCAL = Heads(2, 1, 256, False, qk_norm=True, value_norm=True, window=200)
GEMMA_GLOBAL = Heads(2, 1, 512, False, qk_norm=True, value_norm=True, values_from_keys=True, still_pairs=192)
# Shorter than a tile, and longer than a chunk. The merge finishes all rows of both.
NARROW = Heads(6, 3, 32, True, sinks=True, window=21)
LONG = Heads(2, 1, 32, False, window=CHUNK_TOKENS + 34)


def describe(heads):
    shape = f"{heads.heads}x{heads.size}-on-{heads.kv_heads}-{'int8' if heads.int8_cache else 'f16'}"
    return f"{shape}-window-{heads.window}" if heads.window else shape


def to_f16(values):
    return values.astype(np.float16).astype(np.float64)


def to_int8(values):
    """Steps of 1/127 of each vector's largest magnitude, which is kept as f16."""
    step = to_f16(np.abs(values).max(-1, keepdims=True)) / 127
    return np.clip(np.rint(values / step), -127, 127) * step


def rounded(values, rounding):
    """The rounded values, and how far they move if float32 arithmetic tips them the other way."""
    nudge = 5e-7 * np.sign(values) * np.abs(values).max(-1, keepdims=True)
    middle = rounding(values)
    return middle, np.maximum(*(np.abs(rounding(values + sign * nudge) - middle) for sign in (1, -1)))


def normalized(x):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + EPSILON)


class Layer:
    """One layer's attention over a cache of its own, whose pages are in no order."""

    def __init__(self, kernels, heads, context, slots=1, format=WEIGHT_FORMATS["q8_0"], frequency=1.0):
        rng, per_slot = np.random.default_rng(0), ceil_div(context, PAGE_TOKENS)
        self.kernels, self.heads, self.format, self.scale = kernels, heads, format, 1.5 * heads.size**-0.5
        self.norms, self.bias = 1 + normal(rng, 2, heads.size) / 4, normal(rng, heads.qkv_columns) / 2
        self.sinks = 2 + 2 * normal(rng, heads.heads * heads.sinks)
        self.parameters = put(kernels, np.concatenate([*self.norms, self.sinks, self.bias]))
        frequencies = frequency * 1e4 ** -np.linspace(0, 1, heads.angles)
        self.angles = Rope((*frequencies, *[0] * heads.still_pairs)).angles(np.arange(context))
        self.pages = Pages(kernels, kernels.device.allocate, slots, per_slot)
        if heads.window:
            self._lay_out_stripes(rng, slots, per_slot)
            return
        self.places = [self.pages.reserve(heads.kv_heads * heads.tile_bytes) for _ in range(LAYERS)]
        order = rng.permutation(self.pages.grow(slots * per_slot, slots * per_slot)).tolist()
        self.pages.assign([(*divmod(index, per_slot), page) for index, page in enumerate(order)])

    def _lay_out_stripes(self, rng, slots, per_slot):
        """A page has room for two tiles, so that some layers go on in the next. The last stripe is NaN."""
        heads, pages = self.heads, self.pages
        pages.reserve(2 * heads.tile_bytes + 256)
        reserve = partial(pages.reserve_in_stripes, heads.kv_heads, heads.tile_bytes, heads.window)
        self.places = [reserve() for _ in range(LAYERS)]
        pages.lay_out(max_rows=per_slot * PAGE_TOKENS)
        count = (slots * per_slot + 1) * pages.stripes.window.stripe_pages
        *stripes, self.spoilt = rng.permutation(pages.grow(count, count)).reshape(slots * per_slot + 1, -1)
        self.stripes = np.reshape(stripes, (slots, per_slot, -1))
        for page in self.spoilt:
            self.kernels.device.upload(pages.pages[page], np.full(pages.page_bytes, 0xFF, np.uint8))

    def _give_stripes(self, runs):
        """Those that a run's window has left behind are NaN."""
        stripes = self.pages.stripes
        entries = [
            (slot, index, own if index >= stripes.window.first_page(first) else self.spoilt)
            for slot, first, _ in runs
            for index, own in enumerate(self.stripes[slot])
        ]
        stripes.assign(entries, self.pages.pages)

    def random_qkv(self, count, seed=1):
        return normal(np.random.default_rng(seed), count, self.heads.qkv_columns)

    def step(self, runs, *, layer=1, spare=0, blocks=3):
        """Each run is a slot, its first position and its rows of qkv. Returns the rows of the output."""
        kernels, heads = self.kernels, self.heads
        if heads.window:
            self._give_stripes(runs)
        slots = np.int32([slot for slot, _, qkv in runs for _ in qkv])
        positions = np.int32([first + i for _, first, qkv in runs for i in range(len(qkv))])
        rows, allocate = len(slots) + spare, partial(poisoned, kernels)
        rounds_alone = heads.rounds_alone(self.format.inputs)
        plan = plan_attention(heads, kernels.device.architecture, rounds_alone, slots, positions)
        items, chunks = len(plan.prefill_items), len(plan.decode_items)
        capacity = AttentionCapacity(
            rows, items and items + spare, chunks, chunks and blocks, plan.needs_merge
        )
        writer = TableWriter(allocate(AttentionPlan.table_bytes(rows, chunks)))
        work = plan.write(writer, capacity)
        writer.upload(kernels.device)
        angles = put(kernels, self.angles[:, : heads.angles])
        attention = AttentionLauncher(
            *(kernels, heads, EPSILON, self.scale, self.parameters, angles),
            *(self.places[layer], allocate(rows * heads.query_bytes)),
        )
        qkv = pad_columns(np.concatenate([qkv for _, _, qkv in runs]))
        qkv = put_rows(kernels, qkv.astype(np.float16) if heads.f16_qkv else qkv, rows)
        output = Inputs.allocate(allocate, self.format.inputs, rows, heads.columns)
        attention(output, qkv, work, Partials.allocate(allocate, heads, plan.partials))
        result = get(kernels, output.buffer, np.uint8, rows, -1)
        assert is_poison(result[len(slots) :])
        return result[: len(slots)]

    def in_pieces(self, qkv, cuts, **options):
        """One sequence, cut before these positions. A piece of one row goes to the decode kernel."""
        pieces = itertools.pairwise(sorted({0, *cuts, len(qkv)}))
        return np.concatenate([self.step([(0, first, qkv[first:end])], **options) for first, end in pieces])

    def check(self, actual, qkv):
        """Compares the last rows of a sequence with float64, whose q, k and v are rounded as stored."""
        heads, first = self.heads, len(qkv) - len(actual)
        x = (qkv + self.bias * heads.qkv_bias).astype(np.float64).reshape(len(qkv), -1, heads.size)
        q, k, v = np.split(
            x.swapaxes(0, 1), np.array([0, heads.kv_heads]) + heads.heads * (1 + heads.output_gate)
        )
        v = k if heads.values_from_keys else v
        v = normalized(v) if heads.value_norm else v
        q, gates = (q[::2], 1 / (1 + np.exp(-q[1::2, first:]))) if heads.output_gate else (q, 1)
        q, q_slack = rounded(self._rotate(q, self.norms[0])[:, first:], to_f16)
        in_cache = to_int8 if heads.int8_cache else to_f16
        stored = *rounded(self._rotate(k, self.norms[1]), in_cache), *rounded(v, in_cache)
        k, k_slack, v, v_slack = (array.repeat(heads.group, 0) for array in stored)

        visible = np.tri(len(actual), len(qkv), first, bool)
        visible &= ~np.tri(len(actual), len(qkv), first - (heads.window or len(qkv)), bool)
        scores = np.where(visible, self.scale * q @ k.mT, -np.inf)
        best = scores.max(-1, keepdims=True)
        weights = np.exp(scores - best)
        weights /= weights.sum(-1, keepdims=True) + (
            np.exp(self.sinks[:, None, None] - best) if heads.sinks else 0
        )
        score_slack = self.scale * (np.abs(q) @ (k_slack + 2e-7 * np.abs(k)).mT + q_slack @ np.abs(k).mT)
        # The kernels round the weights to f16.
        weight_slack = weights * (6e-4 + score_slack + (weights * score_slack).sum(-1, keepdims=True))
        expected, error = weights @ v, weight_slack @ np.abs(v) + weights @ v_slack + 1e-6
        assert_inputs_close(self.format, actual, np.hstack(expected * gates), np.hstack(error * gates))

    def _rotate(self, x, norm):
        if self.heads.qk_norm:
            x = normalized(x) * norm
        cos, sin = np.moveaxis(self.angles[: x.shape[1]], -1, 0)
        low, high, rest = np.split(x, [cos.shape[1], 2 * cos.shape[1]], -1)
        return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], -1)


@pytest.mark.parametrize("heads", [*SHAPES, *BANDED[:2], GATED], ids=describe)
def test_prefill_matches_float64_and_decode_matches_prefill_to_the_bit(kernels, heads):
    count = CHUNK_TOKENS + 11
    layer = Layer(kernels, heads, count)
    qkv = layer.random_qkv(count)
    whole = layer.step([(0, 0, qkv)], spare=1)
    layer.check(whole, qkv)
    edges = [edge + i for edge in (1, 32, PAGE_TOKENS, CHUNK_TOKENS) for i in range(-1, 3)]
    pieces = Layer(kernels, heads, count).in_pieces(qkv, [*edges, 100, 102, 191, 192, count - 1])
    np.testing.assert_array_equal(pieces, whole)


def check_in_one_piece_and_in_many(kernels, heads, count, cuts, **options):
    layer = Layer(kernels, heads, count, **options)
    qkv = layer.random_qkv(count)
    whole = layer.step([(0, 0, qkv)])
    layer.check(whole, qkv)
    np.testing.assert_array_equal(layer.in_pieces(qkv, cuts), whole)


@pytest.mark.parametrize("heads", [GPT_OSS, GEMMA_LOCAL, NARROW, LONG], ids=describe)
def test_a_window_gives_the_same_bits_wherever_it_starts_and_reads_nothing_behind_it(kernels, heads):
    starts = [edge + i for edge in (0, 8, 32, PAGE_TOKENS, 128, CHUNK_TOKENS) for i in (-1, 0, 1, 2)]
    cuts = [start + heads.window - 1 for start in [*starts, 200]]
    check_in_one_piece_and_in_many(kernels, heads, max(cuts) + 20, cuts)


def test_a_prefill_masks_what_only_the_last_rows_of_a_warp_have_left_behind(kernels):
    """The second piece's first warp has eight rows, and the window leaves position 0 at the seventh."""
    check_in_one_piece_and_in_many(kernels, LONG, LONG.window + 2, [LONG.window - 6])


def test_heads_of_512_take_their_values_from_their_keys(kernels):
    check_in_one_piece_and_in_many(kernels, GEMMA_GLOBAL, CHUNK_TOKENS + 3, [1, 70, 71, CHUNK_TOKENS + 2])


@pytest.mark.parametrize("name", ["bf16", "int8"])
@pytest.mark.parametrize("heads", [SHAPES[0], SHAPES[5], WIDE[0]], ids=describe)
def test_the_output_may_be_in_any_format(kernels, heads, name):
    layer = Layer(kernels, heads, 70, format=WEIGHT_FORMATS[name])
    qkv = layer.random_qkv(70)
    layer.check(layer.in_pieces(qkv, [67, 68]), qkv)


@pytest.mark.parametrize("heads", [WIDE[0], BANDED[0], replace(WIDE[0], heads=6, sinks=True)], ids=describe)
def test_prefill_rounds_to_int8_as_decode_does(kernels, heads):
    check_in_one_piece_and_in_many(kernels, heads, 21, range(21), format=WEIGHT_FORMATS["int8"])


@pytest.mark.parametrize("heads", [GPT_OSS, BANDED[0], GATED], ids=describe)
def test_a_row_of_f16_gives_the_bits_of_the_same_values_in_float32(kernels, heads):
    layer = Layer(kernels, heads, 20)
    qkv = layer.random_qkv(20).astype(np.float16).astype(np.float32)
    in_f16 = Layer(kernels, replace(heads, f16_qkv=True), 20)
    np.testing.assert_array_equal(in_f16.in_pieces(qkv, [18, 19]), layer.in_pieces(qkv, [18, 19]))


@pytest.mark.parametrize("heads", [WGMMA, SHAPES[5]], ids=describe)
def test_a_later_span_may_exceed_a_chunks_first_maximum_by_little_or_by_much(kernels, heads):
    """Each row's scores are its own multiple of the keys', which rise in the second span."""
    count, span = 2 * PAGE_TOKENS + 40, 2 * PAGE_TOKENS
    layer = Layer(kernels, heads, count, frequency=0.0)
    qkv, keys = layer.random_qkv(count), slice(heads.columns, -heads.kv_heads * heads.size)
    excess = np.linspace(0, 20, count - span, dtype=np.float32)[:, None]  # in base 2
    qkv[:, keys] *= 0.05
    qkv[span : span + 2, keys] = 1
    qkv[span:, : heads.columns] = excess * np.log(2) / (layer.scale * heads.size)
    qkv[:, keys.stop :] *= 1000  # an int8 cache multiplies the weights by these values' ranges
    whole = layer.step([(0, 0, qkv)])
    layer.check(whole, qkv)
    np.testing.assert_array_equal(layer.in_pieces(qkv, range(span, count)), whole)


@pytest.mark.parametrize("heads", [WGMMA, *WIDE, GPT_OSS], ids=describe)
def test_decode_matches_prefill_on_a_gpu_without_wgmma(heads):
    kernels, count = Kernels(HarnessDevice(capability=(8, 0))), CHUNK_TOKENS + 11
    check_in_one_piece_and_in_many(kernels, heads, count, [70, 71, 200, 201, count - 1])


@pytest.mark.parametrize(
    ("heads", "count"),
    [
        (BANDED[0], CHUNK_TOKENS + 11),
        (BANDED[2], 9),
        (replace(GEMMA_GLOBAL, heads=8, int8_cache=True), 9),
        (replace(GEMMA_GLOBAL, heads=8), 9),
    ],
)
def test_wide_heads_fit_a_gpu_with_99_kb_of_shared_memory(heads, count):
    kernels = Kernels(HarnessDevice(capability=(8, 9), shared_limit=99 * 1024))
    check_in_one_piece_and_in_many(kernels, heads, count, [5, 6, count - 1], format=WEIGHT_FORMATS["int8"])


def test_with_99_kb_a_thread_block_takes_several_chunks_through_one_stage():
    kernels = Kernels(HarnessDevice(capability=(8, 9), shared_limit=99 * 1024))
    heads, count = Heads(2, 1, 128), CHUNK_TOKENS + 11
    assert choose_decode_tiling(heads, kernels.device.architecture).stages == 1
    layer = Layer(kernels, heads, count)
    qkv = layer.random_qkv(count)
    whole = layer.step([(0, 0, qkv)])
    np.testing.assert_array_equal(layer.step([(0, count - 1, qkv[-1:])], blocks=1), whole[-1:])


def test_heads_that_outgrow_the_shared_memory_are_refused_with_a_cure_that_fits():
    small = Architecture((8, 9), multiprocessors=128, shared_limit=99 * 1024)
    with pytest.raises(DeviceError, match=r"16 query heads of 512 .* use kv_cache='int8'"):
        choose_decode_tiling(Heads(16, 1, 512), small)
    for heads in Heads(16, 1, 512, int8_cache=True), Heads(8, 1, 512), Heads(16, 1, 256):
        assert choose_decode_tiling(heads, small).shared_bytes <= small.shared_limit


@pytest.mark.parametrize("heads", [*SMALL, WGMMA, FINISHED, BANDED[0], GPT_OSS], ids=describe)
def test_sequences_that_share_a_step_keep_their_bits(kernels, heads):
    spans = {3: (300, 301), 0: (0, 70), 4: (0, 1), 2: (511, 512), 1: (250, 262), 5: (512, 513)}
    layer = Layer(kernels, heads, 513, slots=6)
    runs, alone = [], []
    for slot, (first, end) in spans.items():
        qkv = layer.random_qkv(end, seed=slot)
        if first:
            layer.step([(slot, 0, qkv[:first])])
        runs.append((slot, first, qkv[first:]))
        alone.append(layer.step(runs[-1:]))
        layer.check(alone[-1], qkv)
    for blocks in (1, 4, 20):
        np.testing.assert_array_equal(layer.step(runs, spare=3, blocks=blocks), np.concatenate(alone))
    np.testing.assert_array_equal(layer.step(runs[1:3]), np.concatenate(alone[1:3]))  # one chunk each


@pytest.mark.parametrize(
    ("heads", "stages"),
    [*((heads, 2) for heads in (SMALL[0], WGMMA, *WIDE)), (WGMMA, 3), (WGMMA, 5)],
    ids=lambda value: describe(value) if isinstance(value, Heads) else value,
)
def test_prefill_keeps_its_bits_with_fewer_stages(kernels, heads, stages, monkeypatch):
    count = 7 * PAGE_TOKENS  # both teams have rows while every stage is reused
    layer = Layer(kernels, heads, count)
    qkv = layer.random_qkv(count)
    roomy = layer.step([(0, 0, qkv)])
    monkeypatch.setattr(kernels, "_compiled", {})
    limit = (2 * stages + 1) * heads.key_tile_bytes + 256 * heads.padded_size + 2048
    monkeypatch.setattr(
        kernels.device, "architecture", replace(kernels.device.architecture, shared_limit=limit)
    )
    np.testing.assert_array_equal(layer.step([(0, 0, qkv)]), roomy)
    assert [dict(key[1:])["kStages"] for key in kernels._compiled if key[0] == "attention_prefill"] == [
        stages
    ]


@pytest.mark.parametrize(
    ("heads", "chunks"),
    [(SMALL[0], 65), (SMALL[1], 33), (Heads(2, 1, 64), 17), (Heads(2, 1, 256), 9)],
    ids=lambda value: describe(value) if isinstance(value, Heads) else value,
)
def test_a_row_of_very_many_chunks_decodes_as_it_prefills(kernels, heads, chunks):
    """The cache is filled by copying a few pages, as a prefill of this length would be slow."""
    pages, count = 3, chunks * CHUNK_TOKENS + 2
    layer = Layer(kernels, heads, count, frequency=0.0)
    qkv = np.resize(layer.random_qkv(pages * PAGE_TOKENS), (count, heads.qkv_columns))
    layer.pages.assign([(0, index, index) for index in range(layer.pages.pages_per_slot)])
    layer.step([(0, 0, qkv[: pages * PAGE_TOKENS])])
    for page in range(pages, layer.pages.pages_per_slot):
        layer.pages.copy(page % pages, page)
    prefilled = layer.step([(0, count - 4, qkv[-4:])])
    layer.check(prefilled, qkv)
    for back, spare in [(3, 0), (1, 0), (1, 8)]:
        decoded = layer.step([(0, count - back, qkv[-back:][:1])], spare=spare)
        np.testing.assert_array_equal(decoded[0], prefilled[-back])


@pytest.mark.parametrize("chunk", [0, 31], ids=["first lane", "last lane"])
def test_the_merge_carries_one_chunks_greatest_score_to_all_later_chunks(kernels, chunk):
    """A warp folds 32 chunks at a time. All pages are copies of the first, but for one with larger keys."""
    heads, count = Heads(2, 1, 64), 33 * CHUNK_TOKENS + 2
    layer, loud = Layer(kernels, heads, count, frequency=0.0), chunk * CHUNK_TOKENS // PAGE_TOKENS + 1
    qkv = np.resize(layer.random_qkv(PAGE_TOKENS), (count, heads.qkv_columns))
    louder = qkv[loud * PAGE_TOKENS :][:PAGE_TOKENS]
    louder[:, heads.columns : -heads.size] *= 2
    layer.pages.assign([(0, index, index) for index in range(layer.pages.pages_per_slot)])
    layer.step([(0, 0, qkv[:PAGE_TOKENS])])
    for page in range(1, layer.pages.pages_per_slot):
        layer.pages.copy(0, page)
    layer.step([(0, loud * PAGE_TOKENS, louder)])
    layer.check(layer.step([(0, count - 1, qkv[-1:])]), qkv)


@pytest.mark.parametrize("stale", [np.nan, np.inf, -1e30, 6e4])
@pytest.mark.parametrize("heads", [*SMALL, WGMMA, *SHAPES[4:6]], ids=describe)
def test_what_an_earlier_sequence_left_in_masked_positions_changes_no_bit(kernels, heads, stale):
    layer, cuts = Layer(kernels, heads, 2 * PAGE_TOKENS), [1, 2, 40, 41, 66]
    qkv = layer.random_qkv(67)
    fresh = layer.in_pieces(qkv, cuts)
    layer.in_pieces(np.full((2 * PAGE_TOKENS, heads.qkv_columns), stale, np.float32), [50, 51])
    np.testing.assert_array_equal(layer.in_pieces(qkv, cuts), fresh)


@pytest.mark.parametrize("heads", SMALL, ids=describe)
def test_layers_keep_their_caches_apart(kernels, heads):
    layer = Layer(kernels, heads, 20)
    sequences = [layer.random_qkv(20, seed=index) for index in range(LAYERS)]
    for index, qkv in enumerate(sequences):
        layer.step([(0, 0, qkv[:19])], layer=index)
    for index, qkv in enumerate(sequences):
        layer.check(layer.step([(0, 19, qkv[19:])], layer=index), qkv)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("heads", WIDE, ids=describe)
def test_queries_and_keys_of_30_in_every_dimension_do_not_overflow(kernels, heads, sign):
    layer = Layer(kernels, heads, 70, frequency=0.0)
    qkv = layer.random_qkv(70)
    qkv[:, : heads.columns], qkv[:, heads.columns : -heads.kv_heads * heads.size] = 30, 30 * sign
    layer.check(layer.in_pieces(qkv, [68, 69]), qkv)


@pytest.mark.parametrize("heads", [*SMALL, WGMMA], ids=describe)
def test_a_key_that_is_not_finite_shows_in_later_rows_only(kernels, heads):
    layer = Layer(kernels, heads, 20)
    qkv = layer.random_qkv(20)
    qkv[12, heads.columns] = np.nan
    values = decode_inputs(layer.format, layer.in_pieces(qkv, [18, 19]), heads.columns)
    assert np.isfinite(values).all(1).tolist() == [True] * 12 + [False] * 8
