"""Recurrent states, and the stripes of windowed layers, in the pages of a device."""

from itertools import pairwise
from unittest import mock

import numpy as np
import pytest

from cudarun.cuda.cache import Pages
from cudarun.cuda.driver.launch import Kernels
from cudarun.protocol import Step

SLOTS, PAGES = 3, 24
RESERVED = [(5, 1000), (3, 8192), (2, 100), (3, 8192)]  # pieces, and the bytes of each
MANY_PIECES = [(200, 128), (100, 100)]  # more than a thread block places


def make_pages(device, kv_bytes=20_480, reserved=RESERVED):
    pages = Pages(Kernels(device), device.allocate, SLOTS, pages_per_slot=2)
    pages.reserve(kv_bytes)
    tables = [pages.reserve_state(*reservation) for reservation in reserved]
    pages.lay_out(max_rows=1)
    pages.states.load()
    assert pages.grow(PAGES, PAGES) == PAGES
    return pages, tables


def prepare(pages, copies=(), page_table=(), **others):
    pages.prepare(Step([], list(copies), list(page_table), *[np.zeros(0, np.int32)] * 6, **others))


def fill(device, pages):
    contents = np.random.default_rng(0).integers(1, 256, (PAGES, pages.page_bytes), np.uint8)
    for page, content in zip(pages.pages, contents, strict=True):
        device.upload(page, content)
    return contents


def read(device, pages):
    return np.array([device.download(page)() for page in pages.pages])


@pytest.mark.parametrize(
    ("kv_bytes", "reserved", "state_pages"),
    [
        (20_480, RESERVED, 4),
        (65_536, RESERVED, 1),
        (256, RESERVED, 7),
        (0, RESERVED, 7),
        (20_480, MANY_PIECES, 2),
    ],
)
def test_the_pieces_of_a_state_lie_apart_and_each_within_one_of_its_pages(
    device, kv_bytes, reserved, state_pages
):
    pages, tables = make_pages(device, kv_bytes, reserved)
    assert pages.states.pages_per_state == state_pages
    owned = np.random.default_rng(0).permutation(PAGES)[: SLOTS * state_pages].reshape(SLOTS, -1).tolist()
    prepare(pages, states=[(2, owned[1]), (0, owned[0])])
    prepare(pages, states=[(1, owned[1]), (2, owned[2])])
    for slot in range(SLOTS):
        starts = [pages.pages[page].address for page in owned[slot]]
        pieces = sorted(
            (address, address + nbytes)
            for table, (_, nbytes) in zip(tables, reserved, strict=True)
            for address in device.download(table)().view(np.uint64).reshape(SLOTS, -1)[slot].tolist()
        )
        assert len(pieces) == sum(count for count, _ in reserved)
        assert all(end <= following for (_, end), (following, _) in pairwise(pieces))
        for first, end in pieces:
            assert first % 128 == 0
            assert any(start <= first and end <= start + pages.page_bytes for start in starts)


@pytest.mark.parametrize("kv_bytes", [20_480, 40_960])
def test_copies_take_effect_in_order_and_independent_ones_share_a_launch(device, kv_bytes):
    pages, _ = make_pages(device, kv_bytes)
    expected = fill(device, pages)
    independent = [(0, page) for page in range(8, 16)]
    dependent = np.random.default_rng(1).permuted(np.tile(np.arange(8), (30, 1)), axis=1)[:, :2].tolist()
    with mock.patch.object(Kernels, "launch", autospec=True, side_effect=Kernels.launch) as launch:
        prepare(pages, independent)
    assert launch.call_count == 1
    prepare(pages, dependent)
    for source, destination in independent + dependent:
        expected[destination] = expected[source]
    assert np.array_equal(read(device, pages), expected)


def test_a_page_that_held_a_state_is_cleared_once_before_it_holds_keys(device):
    pages, _ = make_pages(device)
    prepare(pages, states=[(0, [0, 1, 2, 3])])
    expected = fill(device, pages)
    prepare(pages, copies=[(0, 4), (4, 5), (7, 8)], page_table=[(1, 0, 0), (1, 1, 5), (2, 0, 8)])
    expected[4], expected[8], expected[[0, 5]] = expected[0], expected[7], 0
    assert np.array_equal(read(device, pages), expected)
    expected = fill(device, pages)
    prepare(pages, page_table=[(2, 0, 0), (2, 1, 4)])
    expected[4] = 0
    assert np.array_equal(read(device, pages), expected)


def test_a_page_is_cleared_when_it_passes_between_full_layers_and_tiles_of_each_size(device):
    pages = Pages(Kernels(device), device.allocate, SLOTS, pages_per_slot=2)
    pages.reserve(2560)
    places = [pages.reserve_in_stripes(*share, window=70) for share in [(3, 512), (1, 1024), (3, 512)]]
    pages.lay_out(max_rows=1)
    assert pages.stripes.tile_bytes == [512, 512, 1024]
    assert [divmod(place.offset, place.page_tiles) for place in places] == [(0, 0), (2, 0), (0, 3)]
    pages.grow(PAGES, PAGES)
    prepare(pages, page_table=[(0, 0, 0), (0, 1, 1)], stripes=[(0, 0, [2, 3, 4]), (0, 1, [5, 6, 7])])
    expected = fill(device, pages)
    prepare(pages, page_table=[(1, 0, 1), (1, 1, 2)], stripes=[(1, 0, [0, 4, 3]), (1, 1, [6, 5, 7])])
    expected[[0, 2, 3, 4]] = 0
    assert np.array_equal(read(device, pages), expected)
