"""A template's work is bounded, and done in other processes."""

import multiprocessing
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cudarun.errors import CudarunError, RequestError
from cudarun.text import encode_chat, template
from cudarun.text.sandbox.pool import pool
from tests.text.vocabularies import CHATML, byte_level, save_tokenizer

LOOPS = "{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}"


def doubling(start, step):
    return (
        f"{{% set ns = namespace(x={start}) %}}"
        f"{{% for i in range(60) %}}{{% set ns.x = {step} %}}{{% endfor %}}{{{{ ns.x }}}}"
    )


@pytest.fixture
def chat_with(tmp_path):
    """Makes a function that chats. The message "run" runs the given source, and any other is ChatML."""

    def make(source=""):
        source = "{% if messages[0].content == 'run' %}" + source + "{% else %}" + CHATML + "{% endif %}"
        tokenizer = save_tokenizer(tmp_path, byte_level(), chat_template=source)
        return lambda text: tokenizer.decode(encode_chat(tokenizer, [{"role": "user", "content": text}]))

    return make


def reply_to(text):
    return f"user\n{text}\nassistant\n"


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        (LOOPS, "seconds"),
        ("{% macro f(n) %}{{ (f(n - 1) ~ f(n - 1)) if n }}{% endmacro %}{{ f(60) }}", "seconds"),
        ("{{ 7 ** (7 ** 10 * messages | length) }}", "seconds"),
        (doubling("[]", "[ns.x, ns.x]"), "seconds|memory"),
        (doubling("'a'", "ns.x ~ ns.x"), "seconds|memory"),
        ("{{ 'a'.center(10 ** 9) }}", "memory"),
        ("{{ '%1000000000d' % 1 }}", "memory"),
        ("{{ 'a' * 20000000 }}", "characters"),
        ("{% for i in range(20000) %}" + "a" * 1000 + "{% endfor %}", "characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_template_that_passes_a_limit_fails_only_its_own_call(chat_with, monkeypatch, source, limit):
    if "seconds" in limit:
        monkeypatch.setattr(template, "MAX_SECONDS", 0.3)
    chat = chat_with(source)
    with pytest.raises(RequestError, match=f"passed its limit of .*({limit})"):
        chat("run")
    assert chat("Hello") == reply_to("Hello")


def test_the_limits_grow_with_the_conversation(chat_with, monkeypatch):
    monkeypatch.setattr(template, "MAX_CHARACTERS", 100)
    assert chat_with()("Hello " * 1000) == reply_to("Hello " * 1000)


def test_a_slow_template_holds_up_no_other_call(chat_with):
    chat = chat_with(LOOPS)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(chat, "run")
        time.sleep(0.1)
        assert chat("Hello") == reply_to("Hello")
        assert not slow.done()
        assert isinstance(slow.exception(), RequestError)


def test_each_of_many_threads_gets_its_own_prompt(chat_with):
    texts = [str(number) for number in range(200)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(chat_with(), texts)) == list(map(reply_to, texts))


def test_an_interrupted_call_leaves_no_answer_for_the_next(chat_with):
    chat = chat_with(LOOPS)
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            chat("run")
    finally:
        signal.signal(signal.SIGALRM, handler)
    assert chat("Hello") == reply_to("Hello")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_and_its_parent_chat_at_the_same_time(chat_with):
    chat = chat_with()
    chat("Hello")

    def converse(name):
        for number in range(100):
            assert chat(f"{name} {number}") == reply_to(f"{name} {number}")

    fork = multiprocessing.get_context("fork").Process(target=converse, args=["fork"], daemon=True)
    fork.start()
    converse("parent")
    fork.join(60)
    assert fork.exitcode == 0


def test_an_interpreter_that_cannot_start_is_named(chat_with, monkeypatch, tmp_path):
    pool.close()
    monkeypatch.setattr("sys.executable", str(tmp_path / "absent"))
    with pytest.raises(CudarunError, match=r"could not start.*absent"):
        chat_with()("Hello")


def test_an_interpreter_that_dies_is_not_blamed_on_the_messages(chat_with, monkeypatch):
    pool.close()
    monkeypatch.setattr("sys.executable", shutil.which("false"))
    with pytest.raises(CudarunError, match="ended with status 1") as raised:
        chat_with()("Hello")
    assert not isinstance(raised.value, RequestError)


def test_what_a_start_up_hook_maps_does_not_count_against_the_memory_limit(chat_with, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import mmap\nheld = mmap.mmap(-1, 400 << 20)\n")
    monkeypatch.syspath_prepend(tmp_path)
    pool.close()
    assert chat_with("{{ ('x' * 20_000_000) | length }}")("run") == "20000000"
    pool.close()
