import json
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from cudarun.llm import session_of
from tests.engine.fake_runner import TEMPLATE, FakeRunner, byte_backend, fake_llm

CONFIG = {
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 4096,
}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A folder to load with random weights."""
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    byte_backend().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return str(folder)


@pytest.fixture
def start():
    """Starts a real server on loopback, over a fake runner."""
    pytest.importorskip("fastapi")
    openai = pytest.importorskip("openai")
    from cudarun.serve.server import bind, make_server

    with ExitStack() as stack:

        def start(runner=None, api_key=None, **settings):
            runner = runner or FakeRunner()
            llm = stack.enter_context(fake_llm(runner, **settings))
            listener = stack.enter_context(bind("127.0.0.1", 0))
            listener.listen(256)
            port, server = listener.getsockname()[1], make_server(session_of(llm), api_key)
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            stack.callback(thread.join, 30)
            stack.callback(setattr, server, "should_exit", True)
            client = openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key=api_key or "none", max_retries=0, timeout=30
            )
            return SimpleNamespace(llm=llm, runner=runner, port=port, client=stack.enter_context(client))

        yield start
