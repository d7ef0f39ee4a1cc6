import pytest

from cudarun.cuda.driver.launch import Kernels
from cudarun.ops import call


@pytest.fixture(scope="session")
def _ops_kernels(device):
    kernels = Kernels(device)
    kernels.overlap = False
    return kernels


@pytest.fixture
def ops_device(monkeypatch, device, _ops_kernels):
    """Runs cudarun.ops on the test device."""
    monkeypatch.setattr(call, "_gpu_kernels", lambda index: _ops_kernels)
