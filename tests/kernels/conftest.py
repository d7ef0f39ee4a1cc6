import pytest

from cudarun.cuda.driver.launch import Kernels
from cudarun.model.formats import WEIGHT_FORMATS
from tests.harness import HarnessDevice

pytest.register_assert_rewrite("tests.kernels.buffers")

from tests.kernels.buffers import GuardedDevice  # noqa: E402


@pytest.fixture(scope="session")
def kernels(device):
    """The launchers' way to the device. The harness has guard bytes of its own."""
    return Kernels(device if isinstance(device, HarnessDevice) else GuardedDevice(device))


@pytest.fixture(autouse=True)
def _check_kernel_guards(kernels):
    yield
    kernels.device.check_guards()


@pytest.fixture(scope="session", params=WEIGHT_FORMATS)
def format(request):
    return WEIGHT_FORMATS[request.param]
