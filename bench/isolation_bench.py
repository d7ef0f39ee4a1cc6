"""Measures what a heavy client costs the server's other clients.

    python bench/isolation_bench.py

Each case starts `cudarun serve` twice, on the CPU with a tiny random model: under its heavy load, and
under an ordinary load of as many sequences. Meanwhile /health and a request for one token are sent at a
steady rate, and timed until they get a 200. Exits with 1 if either takes over three times as long beside
the heavy load, on average, or if the server reaches 1 GB or writes to its log. Needs Linux.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

MOST_SLOWDOWN = 3
MOST_BYTES = 10**9
PROBE_INTERVAL_SECONDS = 0.05
RETRY_SECONDS = 0.25
TIMEOUT_SECONDS = 60  # a probe that takes longer counts as this
AMPLE_FILES = 10_000

CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 40_960,
}
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


@dataclass(frozen=True)
class Load:
    """Clients that each send one body, again and again."""

    body: dict[str, Any]
    clients: int = 1
    repeats: bool = True
    pause: float = 0  # seconds between sending the request and reading its reply
    files: int = AMPLE_FILES  # the soft limit on open files that the server starts with


class Result(NamedTuple):
    health: list[float]  # seconds
    small: list[float]
    peak_bytes: int
    log_lines: int


def text(characters: int) -> str:
    return ("Some words. " * characters)[:characters]


def make_cases() -> dict[str, tuple[Load, Load]]:
    """The heavy and the ordinary load of each case."""
    short, huge = {"prompt": text(100), "max_tokens": 16}, text(2_600_000)
    streams = Load(short | {"stream": True}, clients=1100)
    samples = {"prompt": text(1000), "n": 32, "max_tokens": 64}
    echoed = samples | {"echo": True, "logprobs": 10}
    many = short | {"prompt": [text(10)] * 32, "n": 128}
    crowd = Load(many | {"stream": True}, repeats=False)
    return {
        "long-prompts": (Load({"prompt": huge}, clients=6), Load(short, clients=6)),
        "long-chats": (
            Load({"messages": [{"role": "user", "content": huge}]}, clients=6),
            Load(short, clients=6),
        ),
        "long-ids": (Load({"prompt": [65] * 650_000}, clients=6), Load(short, clients=6)),
        "many-messages": (
            Load({"messages": [{"role": "user", "content": "Hi you"}] * 65_000}, clients=6),
            Load(short, clients=6),
        ),
        "long-uploads": (Load({"prompt": text(8_000_000)}, clients=6), Load(short, clients=6)),
        "many-streams": (replace(streams, files=1024), streams),
        "echo-stream": (Load(echoed | {"stream": True}, pause=1), Load(samples | {"stream": True})),
        "echo-whole": (Load(echoed), Load(samples)),
        "unread-stream": (replace(crowd, pause=3600), crowd),
        "slow-grammars": (Load(short | {"regex": "a?" * 30_000}, clients=6), Load(short, clients=6)),
        "shared-prompts": (
            Load(many | {"prompt": [text(32_000)] * 32, "max_tokens": 0}),
            Load(many | {"max_tokens": 0}),
        ),
    }


def write_model(folder: Path) -> None:
    """A config, and a tokenizer with a token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))


def http_request(body: dict[str, Any] | None) -> bytes:
    route = "GET /health" if body is None else f"POST /v1/{'chat/' * ('messages' in body)}completions"
    data = "" if body is None else json.dumps(body)
    head = f"{route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(data)}"
    return f"{head}\r\n\r\n{data}".encode()


async def exchange(port: int, request: bytes, pause: float = 0) -> int:
    """Sends a request, discards its reply, and returns the status, or 0 if the connection was lost."""
    with suppress(ConnectionError, asyncio.IncompleteReadError):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(request)
            await asyncio.sleep(pause)
            status = int((await reader.readuntil(b"\r\n")).split()[1])
            while await reader.read(1 << 20):
                pass
            return status
        finally:
            writer.close()
    return 0


def run_load(port: int, load: Load, started: Any, seconds: float) -> None:
    request = http_request(load.body)

    async def client() -> None:
        while True:
            await exchange(port, request, load.pause)
            if not load.repeats or time.monotonic() > deadline:
                return

    async def all_clients() -> None:
        await asyncio.gather(*(client() for _ in range(load.clients)))

    started.set()
    deadline = time.monotonic() + seconds
    asyncio.run(all_clients())


async def probe(port: int, body: dict[str, Any] | None, seconds: float) -> list[float]:
    """Sends at a steady rate, without waiting for replies, so that a stall counts for as long as it lasts."""

    async def timed(delay: float) -> float:
        await asyncio.sleep(delay)
        start = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                while await exchange(port, http_request(body)) != 200:
                    await asyncio.sleep(RETRY_SECONDS)
        return time.monotonic() - start

    count = round(seconds / PROBE_INTERVAL_SECONDS)
    first = PROBE_INTERVAL_SECONDS * (1 if body else 0.5)  # the two kinds of probe take turns
    return await asyncio.gather(*(timed(first + i * PROBE_INTERVAL_SECONDS) for i in range(count)))


def limit_files(soft: int) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, hard), hard))


@contextmanager
def serving(model: Path, files: int, log: Path) -> Iterator[tuple[int, int]]:
    """Yields the server's process id and port."""
    flags = ["--model", str(model), "--random-weights", "--device", "cpu", "--port", "0"]
    with log.open("w") as stderr:
        server = subprocess.Popen(
            [sys.executable, "-m", "cudarun", "serve", *flags],
            cwd=Path(__file__).resolve().parents[1],
            env=os.environ
            | {"OPENBLAS_NUM_THREADS": "1"},  # its idle threads spin, and take the probes' core
            stderr=stderr,
            preexec_fn=lambda: limit_files(files),
        )
    try:
        while not (address := re.search(r":(\d+)/v1", log.read_text())):
            if server.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.05)
        yield server.pid, int(address[1])
    finally:
        server.kill()
        server.wait()


def measure(model: Path, load: Load, seconds: float) -> Result:
    async def probes() -> tuple[list[float], list[float]]:
        return await asyncio.gather(probe(port, None, seconds), probe(port, small, seconds))

    small, log = {"prompt": "Hi", "max_tokens": 1}, model / "log"
    with serving(model, load.files, log) as (pid, port):
        for body in None, small:  # the first request of a route is slow
            asyncio.run(exchange(port, http_request(body)))
        started = multiprocessing.Event()
        clients = multiprocessing.Process(target=run_load, args=(port, load, started, seconds))
        clients.start()
        try:
            started.wait()
            health, small_times = asyncio.run(probes())
            (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
            return Result(health, small_times, int(peak_kib) * 1024, len(log.read_text().splitlines()) - 1)
        finally:
            clients.kill()
            clients.join()


def compare(heavy: list[float], ordinary: list[float]) -> tuple[float, str]:
    """The ratio of the means, and a cell of the table."""
    ratio = statistics.mean(heavy) / statistics.mean(ordinary)
    times = (f"{1000 * statistics.mean(some):,.1f} ({1000 * max(some):,.0f})" for some in (heavy, ordinary))
    return ratio, f"{' | '.join(times)} | {ratio:.1f}"


def main() -> int:
    cases = make_cases()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--seconds", type=float, default=6, help="of probing, beside each load")
    arguments = parser.parse_args()

    limit_files(AMPLE_FILES)
    print("Milliseconds: the mean, and the worst in brackets.")
    print("| Case | /health: heavy | ordinary | ratio | Small request: heavy | ordinary | ratio | Peak MB |")
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        for name in arguments.cases:
            heavy, ordinary = (measure(Path(folder), load, arguments.seconds) for load in cases[name])
            health, health_cells = compare(heavy.health, ordinary.health)
            small, small_cells = compare(heavy.small, ordinary.small)
            print(f"| {name} | {health_cells} | {small_cells} | {heavy.peak_bytes / 1e6:,.0f} |", flush=True)
            if heavy.log_lines:
                print(f"The server logged {heavy.log_lines:,} lines.")
            if max(health, small) > MOST_SLOWDOWN or heavy.peak_bytes >= MOST_BYTES or heavy.log_lines:
                failed.append(name)
    print(f"Over a limit: {', '.join(failed)}" if failed else "All within the limits.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
