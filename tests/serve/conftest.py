import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from cudarun.llm import session_of
from tests.engine.fake_runner import FakeRunner, fake_llm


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
