import functools

import pytest

from cudarun.errors import DeviceError
from tests.harness import HarnessDevice


@functools.cache
def _find_device():
    from cudarun.cuda.driver.gpu import Gpu

    try:
        return Gpu()
    except DeviceError:
        return HarnessDevice()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and isinstance(_find_device(), HarnessDevice):
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def device():
    """The GPU where there is a usable one, and the CPU harness otherwise."""
    return _find_device()


@pytest.fixture(autouse=True)
def _check_guards(request):
    """Fails a test whose kernels wrote beside a buffer of the harness."""
    yield
    if "device" in request.fixturenames and isinstance(_find_device(), HarnessDevice):
        _find_device().check_guards()
