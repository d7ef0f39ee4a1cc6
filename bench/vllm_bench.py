"""Times cudarun and vLLM on the same calls, one after the other, for a shape with random weights.

    python bench/vllm_bench.py -m weights/qwen3-30b-a3b --vllm path/to/vllm/bin/python --invariant

Calls are greedy and take token ids, with no prefix cache and no speculation. Prefill is a call that
stops at the first token, and decode is a longer call less that one. vLLM runs block-scaled FP8, and
takes several minutes to start.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import time
from functools import partial
from pathlib import Path

from batched_bench import rows
from workload import MIXED_OUTPUTS, MIXED_PROMPTS, draw_mixed_load, random_prompts

import cudarun

STEPS = 128
MAX_BATCH = 256
# The best of a call's runs counts, since the first may compile kernels or capture graphs.
RUNS, RUNS_OF_LONG_CALLS = 3, 2
LONG_CALL_TOKENS = 32768  # of its prompts together
ROWS = "1x128,2x128,4x128,8x128,16x128,32x128,64x128,128x128,256x128,1x4096,32x4096,1x32768"
VLLM_CACHE_BYTES = 48 * 10**9  # shared out between its modes, which are loaded side by side
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it would be compiled at the start, and greedy calls do not use it
}


class Vllm:
    """A process of vllm_peer.py. Making one only starts it, so that several can load side by side."""

    def __init__(self, python, model, options, invariant):
        self._invariant = invariant
        reading, writing = os.pipe()
        self._replies = os.fdopen(reading)
        self._process = subprocess.Popen(
            [python, Path(__file__).with_name("vllm_peer.py"), str(writing), model, json.dumps(options)],
            env=os.environ | VLLM_ENVIRONMENT | {"VLLM_BATCH_INVARIANT": str(int(invariant))},
            stdin=subprocess.PIPE,
            stdout=2,  # its log joins the standard error
            pass_fds=[writing],
            text=True,
        )
        os.close(writing)

    def wait_until_loaded(self):
        """Returns its name for the table."""
        return f"vLLM {self._reply()['version']}" + ", batch-invariant" * self._invariant

    def __call__(self, prompts, lengths):
        print(json.dumps({"prompts": prompts, "lengths": lengths}), file=self._process.stdin, flush=True)
        reply = self._reply()
        return reply["seconds"], reply["tokens"]

    def close(self):
        self._process.communicate()  # it ends with its input
        self._replies.close()

    def _reply(self):
        if line := self._replies.readline():
            return json.loads(line)
        raise SystemExit(f"vLLM ended with status {self._process.wait()}; its log is above")


def call_cudarun(llm, prompts, lengths):
    settings = [cudarun.Sampling(max_tokens=length, ignore_eos=True) for length in lengths]
    start = time.perf_counter()
    outputs = llm.generate(prompts, sampling=settings)
    return time.perf_counter() - start, [output.token_ids for output in outputs]


def best_call(engine, prompts, lengths):
    """An engine takes prompts and their outputs' lengths, and returns its seconds and the outputs."""
    runs = RUNS if sum(map(len, prompts)) < LONG_CALL_TOKENS else RUNS_OF_LONG_CALLS
    seconds, outputs = min(engine(prompts, lengths) for _ in range(runs))
    if list(map(len, outputs)) != lengths:
        raise SystemExit("an engine returned fewer tokens than it was asked for")
    return seconds, outputs


def draw_batch(llm, length, batch, identical):
    return random_prompts(llm, [length]) * batch if identical else random_prompts(llm, [length] * batch)


def measure(engine, batches, mixed=None):
    """Yields a row for each batch of prompts, with batched_bench.py's keys, and one for the mixed load."""
    for prompts in batches:
        batch, length = len(prompts), len(prompts[0])
        prefill, _ = best_call(engine, prompts, [1] * batch)
        whole, outputs = best_call(engine, prompts, [1 + STEPS] * batch)
        yield {
            "pl": batch,
            "pp": length,
            "speed_pp": batch * length / prefill,
            "speed_tg": batch * STEPS / (whole - prefill),
            # Sequences that have fallen onto the same tokens share their experts, which is less work.
            "distinct_tokens": len({output[STEPS // 2] for output in outputs}),
        }
    if mixed:
        prompts, lengths = mixed
        seconds, _ = best_call(engine, prompts, lengths)
        yield {"requests": len(prompts), "speed_tg": sum(lengths) / seconds}


def as_markdown(row):
    if "requests" in row:
        return f"| {row['engine']} | {row['requests']:,} mixed requests | | {row['speed_tg']:,.0f} | |"
    cells = "{engine} | {pl} x {pp:,} | {speed_pp:,.0f} | {speed_tg:,.0f} | {distinct_tokens}"
    return f"| {cells.format_map(row)} |"


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-m", "--model", required=True, help="a folder with a text model's config.json")
    parser.add_argument("--vllm", metavar="PYTHON", required=True, help="the Python that has vLLM")
    parser.add_argument("--invariant", action="store_true", help="also times vLLM's batch-invariant mode")
    parser.add_argument("--rows", type=rows, default=ROWS, help="B x prompt for each row")
    parser.add_argument("--requests", type=int, default=600, help="of the mixed load; 0 leaves it out")
    parser.add_argument(
        "--vllm-options", type=json.loads, default={}, metavar="JSON", help="further keywords of vllm.LLM"
    )
    parser.add_argument("--output-format", choices=["md", "jsonl"], default="md")
    options = parser.parse_args()
    if not shutil.which(options.vllm):
        parser.error(f"--vllm {options.vllm} is not a program")
    if not Path(options.model, "config.json").is_file():
        parser.error(f"{options.model} has no config.json")
    if options.requests < 0:
        parser.error("--requests must be at least 0")
    if not isinstance(options.vllm_options, dict):
        parser.error("--vllm-options must be a JSON object")
    return options


def main():
    options = parse()
    longest = max(MIXED_PROMPTS[1] + MIXED_OUTPUTS[1], *(length + 1 + STEPS for length, _, _ in options.rows))
    modes = [False, True] if options.invariant else [False]
    cache_bytes = VLLM_CACHE_BYTES // len(modes)
    limits = {"max_num_seqs": MAX_BATCH, "max_model_len": longest, "kv_cache_memory_bytes": cache_bytes}
    as_line = as_markdown if options.output_format == "md" else json.dumps

    def report(name, engine, batches, mixed):
        for row in measure(engine, batches, mixed):
            print(as_line({"engine": name} | row), flush=True)

    if options.output_format == "md":
        print("| Engine | B x prompt | Prefill | Decode | Distinct tokens |")
        print("| --- | --- | ---: | ---: | ---: |")
    plain = {"prefix_cache": False, "speculate": False, "max_batch": MAX_BATCH}
    with cudarun.load(options.model, device="cuda", random_weights=True, **plain) as llm:
        batches = [draw_batch(llm, *row) for row in options.rows]
        mixed = draw_mixed_load(llm, options.requests) if options.requests else None
        report("cudarun", partial(call_cudarun, llm), batches, mixed)
    with contextlib.ExitStack() as stack:
        start = partial(Vllm, options.vllm, options.model, limits | options.vllm_options)
        peers = [stack.enter_context(contextlib.closing(start(invariant))) for invariant in modes]
        names = [peer.wait_until_loaded() for peer in peers]  # so that none is timed while another loads
        for name, peer in zip(names, peers, strict=True):
            report(name, peer, batches, mixed)


if __name__ == "__main__":
    try:
        main()
    except cudarun.CudarunError as error:
        raise SystemExit(f"error: {error}") from None
