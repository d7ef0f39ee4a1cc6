"""Measures how long running streams wait while a long prompt is read, and what that costs the prompt.

python bench/stream_gaps.py -m weights/qwen3-30b-a3b --random-weights
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from workload import RANDOM_TOKENS, random_prompts

import cudarun
from cudarun.cli.flags import add_load_flags, load_keywords
from cudarun.llm import session_of

SETTLING_TOKENS = 8  # that the streams decode before the prompt comes


def read_prompt(llm, prompt):
    start = time.perf_counter()
    llm.generate(prompt, max_tokens=1)
    return time.perf_counter() - start


def read_beside_streams(llm, prompt, streams):
    """The prompt's time, and the longest gap between two tokens of a stream."""
    prompts, times, reading = random_prompts(llm, [128] * streams), [[] for _ in range(streams)], None
    with ThreadPoolExecutor(1) as thread:
        for delta in llm.stream(prompts, max_tokens=4096, ignore_eos=True, **RANDOM_TOKENS):
            times[delta.index].append(time.perf_counter())
            if reading is None and len(times[-1]) == SETTLING_TOKENS:
                reading = thread.submit(read_prompt, llm, prompt)
            if reading and reading.done() and delta.index == streams - 1:
                break
    return reading.result(), max(np.diff(own[SETTLING_TOKENS - 1 :]).max() for own in times)


def measure(llm, length, streams):
    (prompt,) = random_prompts(llm, [length], seed=1)
    for _ in range(2):  # the first round compiles kernels and captures graphs
        alone = read_prompt(llm, prompt)
        beside, gap = read_beside_streams(llm, prompt, streams)
    print(f"{session_of(llm).runner.device.name}: a prompt of {length:,} tokens takes {alone:.2f} s alone")
    print(f"and {beside:.2f} s beside {streams} streams, whose longest gap is {gap * 1e3:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_load_flags(parser)
    parser.add_argument("--prompt", type=int, default=32768, help="its length")
    parser.add_argument("--streams", type=int, default=32)
    options = parser.parse_args()
    with cudarun.load(
        **load_keywords(options) | {"device": "cuda", "prefix_cache": False, "speculate": False}
    ) as llm:
        measure(llm, options.prompt, options.streams)


if __name__ == "__main__":
    main()
