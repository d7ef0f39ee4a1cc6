"""The checks that the kernel tests rely on do fail."""

import numpy as np
import pytest

from cudarun.cuda.driver.device import Buffer
from cudarun.errors import DeviceError
from tests.kernels.buffers import GuardedDevice, assert_close, uneven
from tests.kernels.formats import assert_inputs_close, encode_inputs


@pytest.mark.parametrize("offset", [-1, 10])
def test_a_write_beside_a_guarded_buffer_is_noticed(device, offset):
    guarded = GuardedDevice(device)
    buffer = guarded.allocate(10)
    guarded.upload(Buffer(buffer.address + offset, 1), np.zeros(1, np.uint8))
    with pytest.raises(DeviceError, match="10 bytes"):
        guarded.check_guards()


def test_nan_is_close_to_nothing():
    with pytest.raises(AssertionError):
        assert_close(np.array([1.0, np.nan]), np.array([1.0, np.nan]), np.inf)


def test_input_rows_may_differ_by_their_rounding_and_no_more(format):
    values = uneven(np.random.default_rng(0), 3, 576)
    assert_inputs_close(format, encode_inputs(format, values), values, 0)
    with pytest.raises(AssertionError):
        assert_inputs_close(format, encode_inputs(format, values * np.float32(1.002)), values, 0)
