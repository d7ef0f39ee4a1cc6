"""Compares concurrent streams over HTTP with one call of `generate`: throughput, and the bits of each.

    python bench/serve_bench.py --model weights/qwen3-30b-a3b --random-weights
    python bench/serve_bench.py --model weights/qwen3-30b-a3b --random-weights --simulate 11

The server shares this process with the engine, as in `cudarun serve`; the clients run in others.
Exits with 1 if a stream differs from `generate`. The CPU runner need only agree to rounding.
"""

import argparse
import asyncio
import http.client
import io
import json
import multiprocessing
import sys
import threading
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import cudarun
from cudarun.checkpoint import open_checkpoint
from cudarun.cli.flags import add_load_flags, load_keywords
from cudarun.cpu.runner import CpuRunner
from cudarun.llm import session_of
from cudarun.protocol import PAGE_TOKENS, RunnerOptions, Step, StepResult
from cudarun.session import Session

TIMEOUT_SECONDS = 120


class Stream(NamedTuple):
    sent: float  # on the monotonic clock, which processes share
    first_token: float
    ended: float
    token_ids: list[int]
    logprobs: list[float]


class SimulatedRunner:
    """A device whose every step takes a fixed time. It leaves only the host's share of the work."""

    max_rows, max_outputs, page_bytes, max_pages, state_pages = 4096, 1024, 1, 1 << 16, 0
    window = None

    def __init__(self, seconds: float, max_batch: int) -> None:
        self.max_batch = max_batch
        self._seconds, self._free_at = seconds, 0.0
        self._results: deque[tuple[float, StepResult]] = deque()

    def grow(self, pages: int) -> int:
        return pages

    def submit(self, step: Step) -> None:
        self._free_at = max(self._free_at, time.monotonic()) + self._seconds
        tokens = step.row_positions[step.output_rows] % 251
        self._results.append((self._free_at, StepResult(tokens, (tokens / -7).astype(np.float32))))

    def collect(self) -> StepResult:
        ready_at, result = self._results.popleft()
        time.sleep(max(0, ready_at - time.monotonic()))
        return result

    def reset(self) -> None:
        self._results.clear()

    close = reset


class Connection(asyncio.Protocol):
    """Only stores what arrives, so that the client is never the bottleneck."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.first_token = 0.0
        self.ended: asyncio.Future[float] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.parts.append(data)
        if not self.first_token and b"data:" in data:
            self.first_token = time.monotonic()

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set_result(time.monotonic())

    def read(self, sent: float) -> Stream:
        received: Any = SimpleNamespace(makefile=lambda mode: io.BytesIO(b"".join(self.parts)))
        response = http.client.HTTPResponse(received)
        response.begin()
        body = response.read().decode()
        events = [event.removeprefix("data: ") for event in body.strip().split("\n\n")]
        if events.pop() != "[DONE]":
            raise RuntimeError(f"a stream failed with status {response.status}: {body[-500:]}")
        choices = [json.loads(event)["choices"][0] for event in events]
        token_ids = [token for choice in choices for token in choice["token_ids"]]
        logprobs = [value for c in choices if c["logprobs"] for value in c["logprobs"]["token_logprobs"]]
        return Stream(sent, self.first_token, self.ended.result(), token_ids, logprobs)


def run_client(port: int, bodies: list[dict[str, Any]], start: float) -> list[Stream]:
    async def fetch(body: bytes) -> tuple[Connection, float]:
        await asyncio.sleep(start - time.monotonic())
        sent = time.monotonic()
        transport, connection = await asyncio.get_running_loop().create_connection(
            Connection, "127.0.0.1", port
        )
        head = f"Host: localhost\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
        transport.write(b"POST /v1/completions HTTP/1.1\r\n" + head.encode() + body)
        await connection.ended
        return connection, sent

    async def fetch_all() -> list[tuple[Connection, float]]:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            return await asyncio.gather(*(fetch(json.dumps(body).encode()) for body in bodies))

    return [connection.read(sent) for connection, sent in asyncio.run(fetch_all())]


def load(arguments: argparse.Namespace) -> cudarun.LLM:
    """Without the prefix cache or drafts, so that every round does the same work."""
    context = arguments.prompt_tokens + arguments.tokens
    keywords = {"max_context": context, "prefix_cache": False, "max_batch": max(256, arguments.streams)}
    keywords |= {"speculate": False} | load_keywords(arguments)
    if not arguments.simulate:
        return cudarun.load(**keywords)
    checkpoint = open_checkpoint(keywords["model"], random_weights=True)
    options = RunnerOptions(context, keywords["max_batch"], checkpoint.config.vocab_size)
    return cudarun.LLM(
        Session(
            checkpoint, None, SimulatedRunner(arguments.simulate / 1000, options.max_batch), options, False
        )
    )


def measure(llm: cudarun.LLM, port: int, clients: ProcessPoolExecutor, arguments: argparse.Namespace) -> bool:
    count, tokens = arguments.streams, arguments.tokens
    shape = count, arguments.prompt_tokens
    prompts = np.random.default_rng(0).integers(session_of(llm).options.sampled_vocab, size=shape).tolist()
    settings = {"temperature": arguments.temperature, "ignore_eos": True}
    exact = not isinstance(session_of(llm).runner, CpuRunner)

    def generate(lengths: list[int], first: int = 0) -> list[cudarun.Completion]:
        samplings = [cudarun.Sampling(max_tokens=n, seed=i, **settings) for i, n in enumerate(lengths, first)]
        return llm.generate(prompts[first : first + len(lengths)], sampling=samplings)

    def stream(streams: int, **fields: Any) -> list[Stream]:
        fields |= settings | {"stream": True, "return_token_ids": True}
        bodies = [{"prompt": prompt, "seed": i, **fields} for i, prompt in enumerate(prompts[:streams])]
        share, start = -(-streams // arguments.clients), time.monotonic() + 0.05
        shares = [
            clients.submit(run_client, port, bodies[i : i + share], start) for i in range(0, streams, share)
        ]
        return [stream for share in shares for stream in share.result()]

    def same(stream: Stream, completion: cudarun.Completion, logprobs: bool = True) -> bool:
        return stream.token_ids == completion.token_ids and (
            not logprobs or np.allclose(stream.logprobs, completion.logprobs, 0, 0 if exact else 1e-2)
        )

    # The warm-up takes the cache's memory, and meets every batch size on its way down.
    pages = count * (
        -(-(arguments.prompt_tokens + tokens) // PAGE_TOKENS) + 1 + session_of(llm).runner.state_pages
    )
    session_of(llm).worker.call(lambda engine: engine.runner.grow(min(pages, engine.runner.max_pages)))
    generate([min(tokens, 2 + i // 2 + min(i, 8)) for i in reversed(range(count))])
    for streams in 1, count:
        stream(streams, max_tokens=min(tokens, 8), logprobs=0)

    start = time.monotonic()
    completions = generate([tokens] * count)
    baseline = count * tokens / (time.monotonic() - start)
    print(f"{count} streams, {arguments.prompt_tokens} prompt tokens and {tokens} generated tokens each")
    print(f"{'generate':<22}{baseline:>8,.0f} tokens/s", flush=True)
    matches = []
    for label, logprobs in ("server", None), ("server with logprobs", 0):
        results = stream(count, max_tokens=tokens, logprobs=logprobs)
        speed = count * tokens / (max(s.ended for s in results) - min(s.sent for s in results))
        median, worst = np.percentile([1000 * (s.first_token - s.sent) for s in results], [50, 100])
        equal = [same(*pair, logprobs is not None) for pair in zip(results, completions, strict=True)]
        matches += equal
        print(
            f"{label:<22}{speed:>8,.0f} tokens/s, {speed / baseline:.1%} of generate; first token after "
            f"{median:.0f} ms (median), {worst:.0f} ms (worst); {sum(equal)} of {count} equal generate's",
            flush=True,
        )
    (lone,) = stream(1, max_tokens=1)
    print(f"one stream: first token after {1000 * (lone.first_token - lone.sent):.0f} ms")
    alone = [same(results[i], generate([tokens], i)[0]) for i in sorted({0, count // 2, count - 1})]
    print(
        f"{sum(alone)} of {len(alone)} equal the same request alone ({'to the bit' if exact else 'to 0.01'})"
    )
    return all(matches + alone)


def main() -> int:
    from cudarun.serve.server import bind, make_server  # the clients need not import it

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_load_flags(parser)
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=256, help="generated for each stream")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--clients", type=int, default=2, help="processes")
    parser.add_argument("--simulate", type=float, metavar="MS", help="no device: each step takes this long")
    arguments = parser.parse_args()

    with ProcessPoolExecutor(arguments.clients, multiprocessing.get_context("spawn")) as clients:
        for _ in range(arguments.clients):  # they start while the model loads
            clients.submit(time.sleep, 0.2)
        with bind("127.0.0.1", 0) as listener, load(arguments) as llm:
            server = make_server(session_of(llm))
            listener.listen()
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            try:
                return 0 if measure(llm, listener.getsockname()[1], clients, arguments) else 1
            finally:
                server.should_exit = True
                thread.join(5)


if __name__ == "__main__":
    sys.exit(main())
