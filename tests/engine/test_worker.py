import gc
import os
import pickle
import signal
import sys
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from unittest.mock import Mock

import pytest

from cudarun import CheckpointError, DeviceError, RequestError
from cudarun.engine.request import Sequence
from cudarun.llm import session_of
from tests.engine.fake_runner import (
    NAN_TOKEN,
    FakeRunner,
    expected_scores,
    expected_tokens,
    fake_llm,
    settled,
)
from tests.waiting import wait_until


def slow_runner():
    runner = FakeRunner()
    runner.before_submit = lambda step: time.sleep(0.002)
    return runner


def failing_runner(error, at_step):
    runner = FakeRunner()

    def fail_once(step):
        if len(runner.steps) == at_step:
            runner.before_submit = lambda step: None
            raise error

    runner.before_submit = fail_once
    return runner


def assert_usable(llm):
    counters = settled(llm)
    assert counters.held_pages == counters.running_sequences == counters.waiting_sequences == 0
    assert llm.generate([1] * 70, max_tokens=4)[0].token_ids == expected_tokens([1] * 70, 4)


def test_callers_in_several_threads_share_steps_and_get_their_own_results():
    runner = slow_runner()
    llm = fake_llm(runner)
    with ThreadPoolExecutor(6) as pool:
        outs = list(pool.map(lambda token: llm.generate([token] * 5, max_tokens=60)[0], range(6)))
    assert [out.token_ids for out in outs] == [expected_tokens([token] * 5, 60) for token in range(6)]
    assert len(runner.steps) < 3 * 60


def test_ctrl_c_ends_the_call_and_returns_its_pages():
    runner = FakeRunner()

    def interrupt(step):
        time.sleep(0.002)
        if len(runner.steps) == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    runner.before_submit = interrupt
    llm = fake_llm(runner)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start without it
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate([1] * 70, B=20, max_tokens=900)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_usable(llm)
    assert len(runner.steps) < 500


def test_ctrl_c_at_any_line_of_a_call_leaves_the_model_usable():
    llm = fake_llm()
    for target in range(1, 10_000):
        lines = 0

        def trace(frame, event, argument, target=target):
            nonlocal lines
            lines += event == "line"
            if lines == target:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.endswith(("llm.py", "session.py", "worker.py")) else None

        previous = sys.gettrace()
        try:
            sys.settrace(trace)
            llm.generate([[1] * 70, [2]], B=2, max_tokens=3)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        assert_usable(llm)
    assert target > 25


def test_a_dropped_stream_ends_its_sequences():
    runner = slow_runner()
    llm = fake_llm(runner)
    for _ in llm.stream([1] * 70, B=20, max_tokens=900):
        break
    assert_usable(llm)
    assert len(runner.steps) < 500


def test_a_paused_stream_blocks_no_other_call():
    llm = fake_llm()
    stream = llm.stream([3], max_tokens=30)
    first = next(stream)
    assert_usable(llm)
    assert first.token_ids + [delta.token_ids[0] for delta in stream] == expected_tokens([3], 30)


def test_non_finite_logits_fail_their_own_request_only():
    llm = fake_llm(slow_runner())
    neighbour = llm.stream([3], max_tokens=50)
    first = next(neighbour)
    with pytest.raises(CheckpointError, match="prompt 1: the logits are not finite"):
        llm.generate([[1], [1, NAN_TOKEN]], B=2)
    for method in llm.score, llm.logits:
        with pytest.raises(CheckpointError, match="not finite"):
            method([1, NAN_TOKEN, 2])
    assert first.token_ids + [delta.token_ids[0] for delta in neighbour] == expected_tokens([3], 50)
    assert_usable(llm)


def test_a_device_error_fails_every_request_and_every_later_call():
    runner = failing_runner(DeviceError("illegal address"), at_step=3)
    llm = fake_llm(runner)
    events = SimpleQueue()
    requests = session_of(llm).reader.requests([[1]] * 20, 1, None, {})
    session_of(llm).worker.submit(requests, events.put)
    assert {request for request, _ in events.get(timeout=10)} == set(requests)
    assert all(isinstance(request.error, DeviceError) for request in requests)
    with pytest.raises(DeviceError, match="illegal address"):
        llm.generate([1])
    llm.close()
    assert runner.closed


@pytest.mark.parametrize(("faulted", "cure"), [(False, "; load it again"), (True, "; restart the process")])
def test_only_a_device_that_no_longer_answers_calls_for_a_restart(faulted, cure):
    runner = failing_runner(DeviceError("first cause"), at_step=0)
    if faulted:
        runner.reset = Mock(side_effect=DeviceError("illegal address"))
    llm = fake_llm(runner)
    for message in "^first cause$", cure:
        with pytest.raises(DeviceError, match=message):
            llm.generate([1])


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_any_other_failure_in_a_step_reaches_the_caller_and_leaves_the_model_usable(error):
    llm = fake_llm(failing_runner(error, at_step=1))
    with pytest.raises(error):
        llm.generate([1] * 700)
    assert_usable(llm)


def test_close_fails_running_calls_and_later_ones():
    runner = slow_runner()
    with fake_llm(runner) as llm:
        stream = llm.stream([1], max_tokens=900)
        next(stream)
    assert runner.closed
    for call in lambda: list(stream), lambda: llm.generate([1]), lambda: settled(llm):
        with pytest.raises(RequestError, match="closed"):
            call()
    llm.close()


@pytest.mark.parametrize("fails", [False, True])
def test_dropping_a_model_frees_its_runner_and_thread_without_the_cycle_collector(fails):
    llm = fake_llm()
    runner, thread = weakref.ref(session_of(llm).runner), session_of(llm).worker.thread
    gc.disable()
    try:
        try:
            llm.generate([NAN_TOKEN if fails else 1], B=2, max_tokens=3)
        except CheckpointError:
            assert fails
        del llm
        assert runner() is None
        assert not thread.is_alive()
    finally:
        gc.enable()


def test_a_stream_keeps_its_model_alive():
    assert len(list(fake_llm().stream([1], max_tokens=5))) == 5


def test_a_listener_has_the_prompt_logprobs_before_the_first_delta():
    llm = fake_llm()
    seen = SimpleQueue()
    prompt = list(range(100))
    requests = session_of(llm).reader.requests([prompt], 2, None, {"max_tokens": 2}, stream=True, scored=True)
    session_of(llm).worker.submit(requests, lambda events: seen.put(list(events[0][0].score.logprobs)))
    assert seen.get(timeout=10) == expected_scores(prompt)


def test_a_listener_that_raises_loses_its_requests_and_nothing_else():
    llm = fake_llm()
    session_of(llm).worker.submit(
        session_of(llm).reader.requests([[1]], 1, None, {}, stream=True), lambda events: 1 / 0
    )
    assert settled(llm).aborted_requests == 1
    assert_usable(llm)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_gets_an_error_and_does_not_hang():
    llm = fake_llm()
    if not (child := os.fork()):
        signal.alarm(10)
        try:
            llm.generate([1])
        except DeviceError:
            os._exit(7)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_sequences_share_their_prompt_until_a_caller_reads_it():
    llm, prompt = fake_llm(), [1] * 1000
    tracemalloc.start()
    try:
        outs = llm.generate(prompt, B=2048, max_tokens=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2048 * len(prompt) * 8 / 4
    outs[0].prompt_token_ids.append(2)
    assert [out.prompt_token_ids for out in outs[:2]] == [[*prompt, 2], prompt]
    assert pickle.loads(pickle.dumps(outs[2])) == outs[2]


@pytest.mark.parametrize(
    "call",
    [
        lambda llm: llm.generate([9], B=3, max_tokens=0),
        lambda llm: llm.generate([9], B=3, max_tokens=2),
        lambda llm: llm.score([9, 9]),
    ],
    ids=["on arrival", "after a sample", "after a score"],
)
def test_an_exception_in_one_requests_output_fails_only_its_call(call, monkeypatch):
    llm, finish = fake_llm(slow_runner()), Sequence.finish

    def finish_or_fail(sequence, reason):
        if sequence.request.prompt_ids[0] == 9:
            raise MemoryError
        finish(sequence, reason)

    monkeypatch.setattr(Sequence, "finish", finish_or_fail)
    neighbour = llm.stream([3], max_tokens=100)
    first = next(neighbour)
    with pytest.raises(MemoryError):
        call(llm)
    assert first.token_ids + [delta.token_ids[0] for delta in neighbour] == expected_tokens([3], 100)
    assert_usable(llm)


def test_an_engine_that_dies_fails_the_calls_whose_events_it_has_lost(monkeypatch):
    llm = fake_llm()
    engine = session_of(llm).engine
    take_events = engine.take_events

    def lose_events():
        if take_events():
            raise MemoryError
        return []

    monkeypatch.setattr(engine, "take_events", lose_events)
    for _ in "the call that was running", "a later one":
        with pytest.raises(DeviceError, match=r"the engine has stopped.*MemoryError"):
            llm.generate([1], max_tokens=2)


def test_a_call_runs_after_earlier_requests_and_before_later_ones():
    runner, gate = FakeRunner(), threading.Event()
    session = session_of(llm := fake_llm(runner))
    earlier, later, dropped = (session.reader.requests([[1]], 1, None, {"max_tokens": n}) for n in (3, 9, 9))
    events, inbox = SimpleQueue(), session.worker._inbox
    runner.before_submit = lambda step: (events.put([]), gate.wait(30))
    session.worker.submit(earlier, events.put)
    events.get(timeout=30)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(settled, llm)
        wait_until(lambda: not inbox.empty())
        session.worker.submit(later + dropped, events.put)
        session.worker.abort(dropped)
        gate.set()
        assert (call.result().requests, call.result().generated_tokens) == (1, 3)
    assert settled(llm).generated_tokens == 3 + 9
