import functools
import gc
import json
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from cudarun.errors import DeviceError
from cudarun.llm import session_of
from tests.engine.fake_runner import TEMPLATE, FakeRunner, byte_backend, fake_llm
from tests.harness import HarnessDevice

_SMALLEST_CONFIG = {
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 4096,
}


@functools.cache
def _find_device():
    from cudarun.cuda.driver.gpu import Gpu

    try:
        return Gpu()
    except DeviceError:
        return HarnessDevice()


def pytest_collection_finish():
    """Every full collection would otherwise walk the objects of PyTorch and transformers."""
    gc.freeze()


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


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A folder to load with random weights."""
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(_SMALLEST_CONFIG))
    byte_backend().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return str(folder)


@pytest.fixture
def start():
    """Starts a real server on loopback, over a fake runner."""
    pytest.importorskip("fastapi")
    openai = pytest.importorskip("openai")
    from cudarun.serve.options import Options
    from cudarun.serve.server import bind, make_server

    with ExitStack() as stack:

        def start(runner=None, api_key=None, options=None, **settings):
            runner = runner or FakeRunner()
            llm = stack.enter_context(fake_llm(runner, **settings))
            listener = stack.enter_context(bind("127.0.0.1", 0))
            listener.listen(256)
            port = listener.getsockname()[1]
            server = make_server(session_of(llm), Options(api_key=api_key, **options or {}))
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            stack.callback(thread.join, 30)
            stack.callback(setattr, server, "should_exit", True)
            client = openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key=api_key or "none", max_retries=0, timeout=30
            )
            return SimpleNamespace(llm=llm, runner=runner, port=port, client=stack.enter_context(client))

        yield start
