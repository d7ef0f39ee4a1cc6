import pytest

from cudarun.cuda.driver.launch import Kernels
from cudarun.ops import call
from tests.text.vocabularies import CHATML, byte_level, save_tokenizer
from tests.tiny import save_tiny


@pytest.fixture(scope="session")
def _ops_kernels(device):
    kernels = Kernels(device)
    kernels.overlap = False
    return kernels


@pytest.fixture
def ops_device(monkeypatch, device, _ops_kernels):
    """Runs cudarun.ops on the test device."""
    monkeypatch.setattr(call, "_gpu_kernels", lambda index: _ops_kernels)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder and the reference of a model with a tokenizer, whose middle layer of three is dense."""
    folder, backend = tmp_path_factory.mktemp("tiny"), byte_level()
    settings = {"vocab_size": backend.get_vocab_size(), "max_position_embeddings": 1024}
    reference = save_tiny(folder, "qwen3_moe", num_hidden_layers=3, mlp_only_layers=[1], **settings)
    save_tokenizer(folder, backend, chat_template=CHATML)
    return folder, reference
