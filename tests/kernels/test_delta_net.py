"""delta_convolve.cu, delta_prefill.cu, delta_norm.cu and delta_decode.cu."""

import itertools
from functools import partial

import numpy as np
import pytest

from cudarun.cuda.driver.launch import Kernels
from cudarun.cuda.launchers.delta_net import (
    LOG_ROWS,
    DeltaLauncher,
    DeltaState,
    join_parameters,
    projected_columns,
)
from cudarun.cuda.launchers.delta_plan import DeltaCapacity, plan_delta
from cudarun.cuda.launchers.heads import heads_round_alone
from cudarun.cuda.launchers.layout import Inputs
from cudarun.cuda.launchers.tables import TableWriter
from cudarun.cuda.weights import pad_columns
from cudarun.model.blocks.delta_net import UNIT_EPSILON, DeltaNetSpec
from cudarun.model.formats import WEIGHT_FORMATS
from tests.harness import HarnessDevice
from tests.kernels.buffers import get, is_poison, normal, poisoned, put, put_rows
from tests.kernels.formats import assert_inputs_close, decode_inputs

EPSILON = 1e-4  # large enough to matter
QWEN = DeltaNetSpec(key_heads=2, value_heads=4, key_size=128, value_size=128, taps=4)
TILED = DeltaNetSpec(key_heads=2, value_heads=8, key_size=64, value_size=32, taps=8, tiled_heads=True)
# Its columns end within a block of the format, so single rows take the kernels for runs.
PADDED = DeltaNetSpec(key_heads=1, value_heads=3, key_size=32, value_size=64, taps=2)
MANY_HEADS = DeltaNetSpec(key_heads=1, value_heads=12, key_size=32, value_size=32, taps=2)
FORMATS = {QWEN: "int8", TILED: "bf16", PADDED: "int8", MANY_HEADS: "bf16"}
SHAPES = pytest.mark.parametrize("spec", [QWEN, TILED, PADDED], ids=["qwen", "tiled", "padded"])


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


class Layer:
    """One layer, whose states start as NaN and lie in pieces that are in no order."""

    def __init__(self, kernels, spec, slots=1):
        rng = np.random.default_rng(0)
        self.kernels, self.spec, self.format = kernels, spec, WEIGHT_FORMATS[FORMATS[spec]]
        self.tensors = {
            "convolution": normal(rng, spec.channels, spec.taps) / 2,
            "head_norm": 1 + normal(rng, spec.value_size) / 4,
            "alpha_bias": normal(rng, spec.value_heads),
            "decay_rate": np.geomspace(1e-3, 2, spec.value_heads, dtype=np.float32),
        }
        self._pieces = []

        def reserve(count, nbytes):
            order, buffer = rng.permutation(slots * count), poisoned(kernels, slots * count * nbytes)
            self._pieces.append((buffer, order.reshape(slots, count)))
            return put(kernels, buffer.address + nbytes * order, np.uint64)

        self.state = DeltaState.reserve(spec, reserve)

    def random_rows(self, count, seed=1):
        return normal(np.random.default_rng(seed), count, projected_columns(self.spec))

    def states(self, slot):
        """The bytes of a slot's memories, of its logs and of its tail."""
        return [
            get(self.kernels, buffer, np.uint8, order.size, -1)[order[slot]] for buffer, order in self._pieces
        ]

    def memories(self, slot):
        """With the corrections in their logs."""
        (stored, logs, _), spec = self.states(slot), self.spec
        memories = stored.view(np.float32).reshape(-1, spec.value_size, spec.key_size).astype(np.float64)
        for memory, log in zip(memories, logs, strict=True):
            for row in log.view(np.float32)[4:].reshape(LOG_ROWS, -1)[: log.view(np.int32)[0]]:
                key, errors, padded_decay = np.split(row, [spec.key_size, -4])
                memory[:] = memory * padded_decay[0] + np.outer(errors, key)
        return memories

    def step(self, runs, spare=0):
        """Each run is a slot, its first position and its projected rows. Returns the rows of the output."""
        kernels, spec, allocate = self.kernels, self.spec, partial(poisoned, self.kernels)
        slots = np.int32([slot for slot, _, rows in runs for _ in rows])
        positions = np.int32([first + i for _, first, rows in runs for i in range(len(rows))])
        plan = plan_delta(
            heads_round_alone(spec.value_heads, spec.value_size, self.format.inputs), slots, positions
        )
        count, capacity = len(slots) + spare, DeltaCapacity(*(n and n + spare for n in plan.exact_capacity))
        writer = TableWriter(allocate(capacity.table_bytes))
        work = plan.write(writer, capacity)
        writer.upload(kernels.device)
        launcher = DeltaLauncher(
            *(kernels, spec, EPSILON, put(kernels, join_parameters(self.tensors.get)), self.state),
            *(allocate(4 * count * spec.channels), allocate(8 * count * spec.value_heads)),
        )
        projected = put_rows(kernels, pad_columns(np.concatenate([rows for _, _, rows in runs])), count)
        output = Inputs.allocate(allocate, self.format.inputs, count, spec.value_columns)
        launcher(output, projected, work)
        result = get(kernels, output.buffer, np.uint8, count, -1)
        assert is_poison(result[len(slots) :])
        return result[: len(slots)]

    def in_pieces(self, rows, cuts):
        """One sequence, cut before these positions."""
        pieces = itertools.pairwise(sorted({0, *cuts, len(rows)}))
        return np.concatenate([self.step([(0, first, rows[first:end])]) for first, end in pieces])

    def check(self, actual, rows, slot=0):
        """Compares a sequence's last rows, and the memories that it ends with, with float64."""
        spec, tensors, heads = self.spec, self.tensors, self.spec.value_heads
        channels, gates, beta, alpha = np.split(
            rows.astype(np.float64), [spec.channels, -2 * heads, -heads], 1
        )
        padded = np.pad(channels, [(spec.taps - 1, 0), (0, 0)])
        mixed = (np.lib.stride_tricks.sliding_window_view(padded, spec.taps, 0) * tensors["convolution"]).sum(
            -1
        )
        both, v = np.split(mixed * sigmoid(mixed), [2 * spec.key_columns], 1)
        both = both.reshape(len(rows), 2, spec.key_heads, -1)[:, :, list(map(spec.key_head, range(heads)))]
        both /= np.sqrt(np.square(both).sum(-1, keepdims=True) + UNIT_EPSILON)
        decays = np.exp(-tensors["decay_rate"] * np.logaddexp(0, alpha + tensors["alpha_bias"]))

        memory, results = np.zeros((heads, spec.value_size, spec.key_size)), []
        for (q, k), value, decay, strength in zip(both, v, decays, sigmoid(beta), strict=True):
            memory *= decay[:, None, None]
            error = (value.reshape(heads, -1) - np.einsum("hvk,hk->hv", memory, k)) * strength[:, None]
            memory += error[:, :, None] * k[:, None]
            results.append(np.einsum("hvk,hk->hv", memory, q) / np.sqrt(spec.key_size))
        results = results / np.sqrt(np.square(results).mean(-1, keepdims=True) + EPSILON)
        weights = (np.tile(tensors["head_norm"], heads) * gates * sigmoid(gates))[-len(actual) :]
        expected = results.reshape(len(rows), -1)[-len(actual) :] * weights
        assert_inputs_close(self.format, actual, expected, 1e-5 * np.abs(weights) + 1e-30)
        np.testing.assert_allclose(
            self.memories(slot), memory, rtol=0, atol=2e-6 * np.abs(memory).max() + 1e-30
        )


@SHAPES
def test_a_run_matches_float64_and_any_cut_of_it_has_the_same_bits(kernels, spec):
    layer, cut = Layer(kernels, spec), Layer(kernels, spec)
    rows = layer.random_rows(68)
    whole = layer.step([(0, 0, rows)], spare=2)
    layer.check(whole, rows)
    # Single rows and runs that are shorter than the tail, single rows that fill a log twice, and runs
    # at the edges of a batch and a stage.
    lengths = [1, 1, 2, 1, 3, *[1] * (2 * LOG_ROWS + 1), 8, 9, 1, 16, 17, 2]
    np.testing.assert_array_equal(cut.in_pieces(rows, np.cumsum(lengths)), whole)
    np.testing.assert_array_equal(cut.states(0)[0], layer.states(0)[0])


@SHAPES
def test_sequences_that_share_a_step_keep_their_bits_and_leave_other_slots_alone(kernels, spec):
    spans = {3: (5, 6), 0: (0, 18), 4: (0, 1), 1: (2, 4), 5: (1, 2)}
    together, runs, alone = Layer(kernels, spec, slots=6), [], []
    for slot, (first, end) in spans.items():
        rows = together.random_rows(end, seed=slot)
        alone.append(Layer(kernels, spec).step([(0, 0, rows)])[first:])
        runs.append((slot, first, rows[first:]))
        if first:
            together.step([(slot, 0, rows[:first])])
    np.testing.assert_array_equal(together.step(runs, spare=3), np.concatenate(alone))
    assert all(map(is_poison, together.states(2)))


@pytest.mark.parametrize("cuts", [[], [1, 2]], ids=["run", "single rows"])
@pytest.mark.parametrize("earlier_cuts", [[], [8]], ids=["empty log", "a row in the log"])
def test_position_0_forgets_the_sequence_before(kernels, earlier_cuts, cuts):
    layer = Layer(kernels, TILED)
    layer.in_pieces(layer.random_rows(9, seed=2), earlier_cuts)
    rows = layer.random_rows(3)
    layer.check(layer.in_pieces(rows, cuts), rows)


def test_a_passage_may_have_more_rates_than_a_thread_block_has_threads(kernels):
    layer = Layer(kernels, MANY_HEADS)
    rows = layer.random_rows(16)
    layer.check(layer.step([(0, 0, rows)]), rows)


def test_rows_of_zeros_and_saturated_gates_match_float64(kernels):
    layer, heads = Layer(kernels, TILED), TILED.value_heads
    rows = layer.random_rows(12)
    rows[:2] = 0
    rows[4:10, -2 * heads :] = np.random.default_rng(2).choice([-200, -30, 30, 200], (6, 2 * heads))
    rows[10, TILED.channels : -2 * heads] *= 100
    layer.check(layer.in_pieces(rows, [1, 4, 5, 6]), rows)


@pytest.mark.parametrize("cuts", [[], [5, 6]], ids=["run", "single row"])
@pytest.mark.parametrize("column", [0, TILED.key_columns, TILED.channels - 1, -1 - TILED.value_heads, -1])
def test_a_value_that_is_not_finite_shows_in_later_rows_only(kernels, column, cuts):
    layer = Layer(kernels, TILED)
    rows = layer.random_rows(8)
    rows[5, column] = np.nan
    values = decode_inputs(layer.format, layer.in_pieces(rows, cuts), TILED.value_columns)
    assert np.isfinite(values).all(1).tolist() == [True] * 5 + [False] * 3


@pytest.mark.parametrize("cuts", [[], [2]], ids=["run", "single row"])
@pytest.mark.parametrize("column", [0, TILED.channels - 1], ids=["query", "value"])
def test_a_length_that_overflows_gives_nan_and_not_zeros(kernels, column, cuts):
    layer = Layer(kernels, TILED)
    rows = layer.random_rows(3)
    rows[2, column] = 1e30 * np.sign(layer.tensors["convolution"][column, -1])
    values = decode_inputs(layer.format, layer.in_pieces(rows, cuts), TILED.value_columns)
    assert np.isnan(values).any(1).tolist() == [False, False, True]


def test_the_order_of_thread_blocks_changes_no_bit():
    """Blocks share a tail, and a run's results replace its values."""
    results = []
    for reverse in (False, True):
        layer = Layer(Kernels(HarnessDevice(reverse=reverse)), TILED)
        results.append(layer.in_pieces(layer.random_rows(46), [9, 10, 11, 45]))
    np.testing.assert_array_equal(*results)
