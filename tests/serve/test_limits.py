"""No client's work is unbounded, or done on another's path."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from cudarun.engine import scheduler
from cudarun.llm import session_of
from tests.engine.fake_runner import FakeRunner, settled
from tests.serve.clients import fetch, send, serving, slow_runner
from tests.waiting import wait_until

pytest.importorskip("fastapi")

from cudarun.openai_api import replies
from cudarun.serve import answers, app, connections, dispatch, intake, pacing

SMALL = {"prompt": "a", "max_tokens": 1}
ENDLESS = {"prompt": "a", "n": 9, "max_tokens": 4000, "ignore_eos": True, "stream": True}
# Its events are more than the kernel's buffers hold.
HUGE_STREAM = {"prompt": ["a" * 1000] * 4, "n": 64, "echo": True, "logprobs": 10, "stream": True}


def gated_runner(stack, **settings):
    """Runs no step until the gate is set."""
    runner, gate = FakeRunner(**settings), threading.Event()
    runner.before_submit = lambda step: gate.wait(30)
    stack.callback(gate.set)
    return runner, gate


@pytest.fixture
def stack(start):
    """Closes a test's clients before its servers stop."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def blocked_reading(monkeypatch, stack):
    """Bodies that hold the word "block" are not parsed until the test ends. Returns a list of them."""
    read, blocked, gate = app.read_completion, [], threading.Event()

    def read_later(session, options, data):
        if b"block" in data:
            blocked.append(data)
            gate.wait(30)
        return read(session, options, data)

    monkeypatch.setattr(app, "read_completion", read_later)
    stack.callback(gate.set)
    return blocked


def test_slow_bodies_hold_up_no_small_request_and_large_ones_take_turns(start, stack, blocked_reading):
    server = start()
    for prompt in ["block" * 20_000] * 6 + ["block"]:
        stack.enter_context(closing(send(server.port, {"prompt": prompt})))
    wait_until(lambda: len(blocked_reading) >= 2)
    assert [fetch(server.port, SMALL)[0], fetch(server.port, None, "/health")[0]] == [200, 200]
    assert len(blocked_reading) == 2


def test_large_bodies_beyond_the_limit_get_429(start, stack, blocked_reading, monkeypatch):
    monkeypatch.setattr(intake, "MAX_WAITING_BYTES", 150_000)
    server, large = start(), SMALL | {"user": "a" * 100_000}
    assert [fetch(server.port, large)[0] for _ in range(2)] == [200, 200]
    stack.enter_context(closing(send(server.port, large | {"prompt": "block"})))
    wait_until(lambda: blocked_reading)
    status, body = fetch(server.port, large)
    assert (status, fetch(server.port, SMALL)[0]) == (429, 200)
    assert "150,000 bytes" in body


def test_prompts_beyond_the_limit_on_held_tokens_get_429_until_there_is_room(start, stack, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_PROMPT_TOKENS", 100)
    runner, gate = gated_runner(stack)
    server, body = start(runner), SMALL | {"prompt": "a" * 60}
    first = stack.enter_context(closing(send(server.port, body | {"stream": True}))).getresponse()
    status, reply = fetch(server.port, body)
    assert (status, "60 tokens of prompts" in reply) == (429, True)
    gate.set()
    first.read()
    assert fetch(server.port, body)[0] == 200


@pytest.mark.parametrize("stream", [True, False])
def test_a_reply_is_the_same_in_the_smallest_fragments(start, monkeypatch, stream):
    server = start()
    body = {"prompt": ["é" * 100, "b"], "n": 2, "echo": True, "logprobs": 3, "seed": 1, "stream": stream}

    def choices():
        parts = fetch(server.port, body)[1].removesuffix("\n\ndata: [DONE]\n\n").split("\n\n")
        found = [choice for part in parts for choice in json.loads(part.removeprefix("data: "))["choices"]]
        return sorted(found, key=lambda choice: choice["index"])

    expected = choices()
    monkeypatch.setattr(pacing, "_BURST_SECONDS", 0)
    monkeypatch.setattr(pacing, "_REST_SECONDS", 0)
    monkeypatch.setattr(replies, "_VALUES_PER_FRAGMENT", 4)
    monkeypatch.setattr(answers, "_UNCHUNKED_BYTES", 100)
    assert choices() == expected
    assert len(expected[0]["logprobs"]["top_logprobs"]) > 200


@pytest.mark.parametrize("stream", [True, False])
def test_others_are_answered_while_a_long_reply_is_formatted(start, stack, monkeypatch, stream):
    server, written, write = start(), [], replies._Choice.write
    monkeypatch.setattr(replies._Choice, "write", lambda *given: written.append(1) or write(*given))
    stack.enter_context(closing(send(server.port, HUGE_STREAM | {"max_tokens": 0, "stream": stream})))
    wait_until(lambda: written)
    assert fetch(server.port, None, "/health")[0] == 200
    assert len(written) < 64


def test_a_long_prompt_is_read_in_short_steps_beside_a_reply_that_is_not_streamed(start, stack, monkeypatch):
    monkeypatch.setattr(scheduler, "_WORK_BESIDE_INTERACTIVE", 10)
    runner = slow_runner()
    server = start(runner)
    stack.enter_context(closing(send(server.port, ENDLESS | {"n": 1, "stream": False})))
    wait_until(lambda: runner.steps)
    assert fetch(server.port, SMALL | {"prompt": "b" * 60})[0] == 200
    assert 1 < max(len(step.row_slots) for step in list(runner.steps)) <= 1 + 10


def test_ended_sequences_of_an_unread_stream_free_their_slots(start, stack, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_SEQUENCES", 256)
    server = start()
    stack.enter_context(closing(send(server.port, HUGE_STREAM | {"max_tokens": 0}))).getresponse()
    assert settled(server.llm).requests == 4
    assert fetch(server.port, SMALL)[0] == 200


def test_a_reader_that_stalls_is_dropped_and_its_sequences_end(start, stack, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.2)
    server = start(slow_runner())
    client = stack.enter_context(closing(send(server.port, HUGE_STREAM | {"max_tokens": 24})))
    client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    wait_until(lambda: session_of(server.llm).engine.counters().aborted_requests)
    assert settled(server.llm).held_pages == 0


@pytest.mark.parametrize(
    "sent", [b"", b"POST /v1/comp", b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{"]
)
def test_a_client_that_stops_sending_is_dropped(start, monkeypatch, sent):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.1)
    with socket.create_connection(("127.0.0.1", start().port), timeout=30) as client:
        client.sendall(sent)
        assert client.recv(1) == b""


def test_a_client_that_waits_for_the_engine_is_not_dropped(start, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.3)
    assert fetch(start(slow_runner()).port, {"prompt": "a", "max_tokens": 40})[0] == 200


def test_idle_connections_give_way_to_a_request(start, stack, monkeypatch):
    monkeypatch.setattr(connections, "MAX_OPEN_REQUESTS", 1)
    monkeypatch.setattr(connections, "_SPARE_CONNECTIONS", 2)
    port = start().port
    idle = [stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30)) for _ in range(3)]
    assert fetch(port, SMALL)[0] == 200
    assert idle[0].recv(100).startswith(b"HTTP/1.1 503")


@pytest.mark.parametrize(("hard_limit", "accepted"), [(1024, 420), (392, 8)])
def test_the_limit_on_files_is_raised_and_requests_beyond_it_get_503(model, hard_limit, accepted):
    limits = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, {hard_limit}))"
    with serving(model, "--max-batch", "1", setup=limits) as (process, port):
        with ExitStack() as stack:
            clients = (stack.enter_context(closing(send(port, ENDLESS))) for _ in range(420))
            statuses = [client.getresponse().status for client in clients]
            assert statuses == [200] * accepted + [503] * (420 - accepted)
            assert fetch(port, None, "/health")[0] == 200
        process.terminate()
        assert (process.wait(30), process.stderr.read()) == (0, b"")


def test_a_second_ctrl_c_stops_a_busy_server_with_one_line(model):
    setup = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with serving(model, setup=setup) as (process, port), ThreadPoolExecutor() as pool:
        waiting = pool.submit(fetch, port, ENDLESS | {"n": 128, "stream": False})
        wait_until(lambda: "cudarun_requests_total 1" in fetch(port, None, "/metrics")[1])
        with closing(send(port, ENDLESS | {"n": 128})) as client:
            client.getresponse()
            process.send_signal(signal.SIGINT)
            wait_until(lambda: not is_listening(port))
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        assert process.stderr.read() == b"cudarun: warning: stopped without finishing 2 of the requests\n"
        assert isinstance(waiting.exception(), ConnectionError)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_dead_engine_fails_its_requests_and_the_health_check(start, monkeypatch):
    server = start()
    monkeypatch.setattr(session_of(server.llm).engine, "add", lambda request: 1 / 0)
    for status, body in fetch(server.port, SMALL), fetch(server.port, None, "/health"):
        assert (status, "the engine has stopped" in body) == (503, True)
