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


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder and the reference of a model with a tokenizer, whose middle layer of three is dense."""
    from tests.text.vocabularies import CHATML, byte_level, save_tokenizer
    from tests.tiny import save_tiny  # imports PyTorch, which is slow

    folder, backend = tmp_path_factory.mktemp("tiny"), byte_level()
    settings = {"vocab_size": backend.get_vocab_size(), "max_position_embeddings": 1024}
    reference = save_tiny(folder, "qwen3_moe", num_hidden_layers=3, mlp_only_layers=[1], **settings)
    save_tokenizer(folder, backend, chat_template=CHATML)
    return folder, reference
