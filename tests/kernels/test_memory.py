"""scatter.cu and read_ceiling.cu."""

import numpy as np

from cudarun.cuda.cache import Pages
from cudarun.cuda.timing import launch_read, read_ceiling
from tests.kernels.buffers import get, poisoned, put


def test_the_page_table_changes_only_where_it_is_told_and_the_last_entry_wins(kernels):
    pages, rng = Pages(kernels, kernels.device.allocate, 20, 15), np.random.default_rng(0)
    pages.reserve(256)
    pages.grow(50, 50)
    expected = np.zeros((20, 15), np.uint64)
    for count in (1, 129, 300, 128, 2):
        entries = [(*divmod(place, 15), int(rng.integers(50))) for place in rng.permutation(300).tolist()]
        entries = [(*entries[0][:2], 49), *entries[:count]]
        pages.assign(entries)
        for slot, index, page in entries:
            expected[slot, index] = pages.pages[page].address
        np.testing.assert_array_equal(get(kernels, pages.table.buffer, np.uint64, 20, 15), expected)


def test_the_read_ceiling_reads_every_part_of_its_buffer(kernels):
    """The kernel writes only when the words that one thread has read fold to 0x5eed."""
    words = 2 * 8192
    for place in [*range(0, words, 1021), words - 1]:
        data, folded = np.zeros(words, np.int32), poisoned(kernels, 4)
        data[place] = 0x5EED
        launch_read(kernels, folded, put(kernels, data))
        assert get(kernels, folded, np.int32).tolist() == [0x5EED], place
    assert 1e5 < read_ceiling(kernels, 1 << 20) < 1e14
