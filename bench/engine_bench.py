"""Measures what the engine adds to the kernels: sampling and text, mixed requests, shared prompts.

    python bench/engine_bench.py -m weights/qwen3-30b-a3b --random-weights --tokenizer MODEL
    python bench/engine_bench.py --scaling

A model without a tokenizer borrows another's, filled up to its own vocabulary with made-up words, so that
text is really decoded.
"""

import argparse
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import tokenizers
from workload import Work, draw_mixed_load, random_prompts, run

import cudarun
from cudarun.checkpoint import open_checkpoint
from cudarun.cli.flags import add_load_flags, load_keywords
from cudarun.cuda.timing import time_launches
from cudarun.llm import session_of
from cudarun.text import Tokenizer

SAMPLED = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True}
PROMPT, STEPS = 128, 128


def seconds(function, *arguments, **keywords):
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def borrow_tokenizer(llm, model):
    folder = open_checkpoint(model, random_weights=True).folder
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    missing = range(backend.get_vocab_size(), session_of(llm).config.vocab_size)
    backend.add_tokens([f" word{token}" for token in missing])
    tokenizer = Tokenizer(backend)
    session_of(llm).reader = replace(session_of(llm).reader, tokenizer=tokenizer)


def against_bare_graph(llm, batch):
    """`generate`'s decode rate is that of a whole call, less a call that stops at the first token."""
    runner = session_of(llm).runner
    with mock.patch("workload.RANDOM_TOKENS", {}):  # greedy, at the mean context of the call below
        run(llm, Work(PROMPT + STEPS // 2, 1, batch))
    with runner.model.kernels.recording() as launches:
        runner.model.forward(runner.last_tables)
    bare = batch / time_launches(runner.model.kernels, launches, 0.2)
    prompts = random_prompts(llm, [PROMPT] * batch)
    whole, prefill = (
        min(seconds(llm.generate, prompts, max_tokens=tokens, **SAMPLED) for _ in range(3))
        for tokens in (STEPS + 1, 1)
    )
    rate = batch * STEPS / (whole - prefill)
    print(
        f"B={batch}: generate decodes {rate:,.0f} tokens/s, bare greedy graph {bare:,.0f}: {rate / bare:.1%}"
    )


def draw_requests(llm, count):
    prompts, outputs = draw_mixed_load(llm, count)
    return prompts, [cudarun.Sampling(max_tokens=tokens, **SAMPLED) for tokens in outputs]


def mixed_requests(llm, count):
    """Returns the time and the GPU memory in use.

    The GPU may wait for the host until a step is wholly queued, but not from then to the step's end.
    So its busy time is at least the latter, and at most the whole of each step.
    """
    runner, (prompts, samplings) = session_of(llm).runner, draw_requests(llm, count)
    device, submit, steps = runner.device, runner.submit, []
    idle_stream = device.cupy.cuda.Stream(non_blocking=True)  # its events take the host's time

    def timed_submit(step):
        start = device.stream.record()
        submit(step)
        steps.append((start, device.stream.record(), idle_stream.record()))

    with mock.patch.object(runner, "submit", timed_submit):
        elapsed = seconds(llm.generate, prompts, sampling=samplings)
    device.synchronize()
    idle_stream.synchronize()
    between = device.cupy.cuda.get_elapsed_time
    whole = np.array([between(start, end) for start, end, _ in steps]) / 1e3
    once_queued = np.clip(np.array([between(queued, end) for _, end, queued in steps]) / 1e3, 0, whole)
    free, total = device.memory()
    cache = session_of(llm).engine.counters().allocated_pages * runner.page_bytes
    outputs = sum(sampling.max_tokens for sampling in samplings)
    print(
        f"{count:,} requests: {elapsed:.1f} s, {sum(map(len, prompts)) / elapsed:,.0f} prompt and "
        f"{outputs / elapsed:,.0f} output tokens/s, "
        f"GPU busy {once_queued.sum() / elapsed:.1%} to {whole.sum() / elapsed:.1%}, "
        f"{(total - free) / 1e9:.2f} GB in use, {cache / 1e9:.2f} GB of it KV cache"
    )
    return elapsed, total - free


def shared_prompt(llm):
    (prompt,) = random_prompts(llm, [4096])
    one, many = (
        min(seconds(llm.generate, prompt, batch, max_tokens=1, **SAMPLED) for _ in range(3))
        for batch in (1, 64)
    )
    print(f"first tokens after 4,096: B=1 {one * 1e3:.1f} ms, B=64 {many * 1e3:.1f} ms: {many / one:.2f}x")


def warm_up(llm):
    """Compiles kernels and captures graphs: for each bucket of batch sizes, and for mixed steps."""
    for batch in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256):
        llm.generate(random_prompts(llm, [16] * batch), max_tokens=3, **SAMPLED)
    prompts, samplings = draw_requests(llm, 400)
    llm.generate(prompts, sampling=samplings)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_load_flags(parser)
    parser.add_argument("--tokenizer", metavar="MODEL", help="whose tokenizer.json to borrow")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--scaling", action="store_true", help="only the requests, then ten times as many")
    options = parser.parse_args()
    with cudarun.load(
        **load_keywords(options) | {"device": "cuda", "prefix_cache": options.scaling, "speculate": False}
    ) as llm:
        print(f"{session_of(llm).runner.device.name}, prefix cache {'on' if options.scaling else 'off'}")
        if options.tokenizer:
            borrow_tokenizer(llm, options.tokenizer)
        elif session_of(llm).reader.tokenizer is None:
            parser.error("the model has no tokenizer, so no text would be decoded; give --tokenizer")
        warm_up(llm)
        if options.scaling:
            few, many = (mixed_requests(llm, options.requests * factor) for factor in (1, 10))
            print(f"ten times as many: {many[0] / few[0]:.2f}x the time, {many[1] / few[1]:.2f}x the memory")
            return
        for batch in (1, 256):
            against_bare_graph(llm, batch)
        shared_prompt(llm)
        mixed_requests(llm, options.requests)


if __name__ == "__main__":
    main()
