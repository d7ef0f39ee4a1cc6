"""Compiles a grammar once in a child process, to learn whether it is safe to compile in this one.

llguidance limits most of its own work, but not all. A long chain of rules or of $refs overflows its stack,
which kills the process, and some large regexes and objects take it minutes.

The child runs this file as a script. So that it starts quickly, the file imports only the standard library.
"""

import contextlib
import importlib
import json
import signal
import sys
import threading
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace

MAX_SECONDS = 2.0  # of processor time
MAX_MEMORY = 1 << 30
_STACK_BYTES = 1 << 20  # well below that of the threads which compile and use a grammar afterwards
_WAIT_SECONDS = 60  # for a system that cannot limit processor time


def exceeded_limit(source: str, vocab_size: int, special_names: Mapping[int, str]) -> str | None:
    """What compiling the grammar would run out of, if anything. A grammar that is merely wrong passes."""
    import subprocess  # which the child does not need

    if "<" not in source:  # it names no token, and a vocabulary takes longer to build than most grammars
        vocab_size, special_names = 0, {}
    job = [list(sys.modules["llguidance"].__path__), MAX_SECONDS, source, vocab_size, special_names]
    too_slow = f"takes over the limit of {MAX_SECONDS:g} seconds to compile"
    try:
        status = subprocess.run(
            [sys.executable, "-I", "-S", __file__],
            input=json.dumps(job).encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_WAIT_SECONDS,
            check=False,
        ).returncode
    except subprocess.TimeoutExpired:
        return too_slow
    if sys.platform != "win32" and status == -signal.SIGPROF:
        return too_slow
    if status:
        return (
            f"has too long a chain of rules or references, or needs over {MAX_MEMORY >> 30} GiB to compile "
            f"(a trial ended with status {status})"
        )
    return None


def _limit_resources(seconds: float) -> None:
    if sys.platform == "win32":
        return
    import resource

    for kind, limit in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, MAX_MEMORY):
        with contextlib.suppress(ValueError, OSError):  # a lower limit is in force, or the system has none
            resource.setrlimit(kind, (limit, limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _main() -> None:
    package_path, seconds, source, vocab_size, special_names = json.load(sys.stdin.buffer)
    # The package's __init__ takes longer than all the rest, and only its extension is needed.
    package = sys.modules["llguidance"] = ModuleType("llguidance")
    package.__path__ = package_path
    library = importlib.import_module("llguidance._lib")

    class Bytes(SimpleNamespace):
        """A vocabulary with the model's ids and special tokens, which a grammar may name, and the bytes."""

        def __call__(self, text: str) -> list[int]:
            return []

    tokens = [b""] * vocab_size + [bytes([byte]) for byte in range(256)] + [b"<end>"]
    special_ids = [*map(int, special_names), len(tokens) - 1]
    for token, name in special_names.items():
        tokens[int(token)] = name.encode()
    vocabulary = Bytes(
        tokens=tokens,
        special_token_ids=special_ids,
        eos_token_id=special_ids[-1],
        bos_token_id=None,
        is_tokenizer_wrapper=True,
    )
    tokenizer = library.LLTokenizer(vocabulary, slices=[])

    _limit_resources(seconds)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(
        target=lambda: library.LLMatcher(tokenizer, source, log_level=0).compute_bitmask()
    ).start()


if __name__ == "__main__":
    _main()
