import shutil

import pytest

from tests.tiny import save_tiny


@pytest.fixture(scope="session")
def _saved_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny(folder, "llama")


@pytest.fixture
def llama(_saved_llama, tmp_path):
    """A tiny Llama, saved in `tmp_path` for the test to edit."""
    folder, model = _saved_llama
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    return model
