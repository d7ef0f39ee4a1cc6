"""Times decoding with a JSON schema on every sequence, against plain decoding.

    python bench/grammar_bench.py --tokenizer llama.cpp/models/ggml-vocab-qwen2.gguf
    python bench/grammar_bench.py --tokenizer llama.cpp/models/ggml-vocab-qwen2.gguf --host-only

Weights are random, and the work of a mask grows with the vocabulary, so give a real one of about the shape's
size. Every token is drawn at random from those that the schema allows, which puts the sequences at different
places in it. Each run draws other tokens. The first meets the schema with no mask known. With --unshared, the
schema goes inside a Lark grammar, as in an enforced tool call, so that each sequence needs its own masks.

"Host" is the time from the end of a step's `submit` to the end of its `sample`, without the wait for the
previous tokens. It is hidden for as long as it is shorter than the forward pass. "CPU" is the processor time
of all threads in that span. Both are in milliseconds a step.
"""

import argparse
import json
import tempfile
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

import numpy as np
from workload import Work, run

import cudarun
from cudarun.checkpoint.gguf_file import read_gguf
from cudarun.llm import session_of
from cudarun.protocol import StepResult
from cudarun.text.calls.lark import json_rule
from cudarun.text.from_gguf import tokenizer_from_gguf

SHAPE = Path(__file__).parents[1] / "weights/qwen3-30b-a3b"
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "active": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "active"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 100}
RUNS = 3
WARM_UP_STEPS = 4
SMALLEST = {"num_hidden_layers": 1, "hidden_size": 64, "num_experts": 8}  # for a model that never runs


class HostTimer:
    """Wraps a runner's methods, and records the host's time for each step that has masks."""

    def __init__(self, runner):
        self.steps = []  # seconds on the clock, and of processor time
        self._submit, self._collect, self._sample = runner.submit, runner.collect, runner.sample
        runner.submit, runner.collect, runner.sample = self.submit, self.collect, self.sample
        self._began = self._now()

    @staticmethod
    def _now():
        return np.array([time.perf_counter(), time.process_time()])

    def submit(self, step):
        self._submit(step)
        self._began = self._now()

    def collect(self):
        before = self._now()
        result = self._collect()
        self._began += self._now() - before
        return result

    def sample(self, masks):
        self._sample(masks)
        self.steps.append(self._now() - self._began)


class NoDevice:
    """Replaces a runner's steps. It copies the masks as an upload does, and draws when collected."""

    def __init__(self, runner, vocab_size):
        runner.submit, runner.collect, runner.sample = self.submit, self.collect, self.sample
        self._vocab_size, self._rng, self._steps = vocab_size, np.random.default_rng(0), deque()
        self._stages = {}  # by shape; one for each of the two steps in flight

    def submit(self, step):
        self._steps.append([len(step.output_rows), None])

    def sample(self, masks):
        if masks.shape not in self._stages:
            self._stages[masks.shape] = deque([masks.copy(), masks.copy()])
        stages = self._stages[masks.shape]
        stages.rotate()
        np.copyto(stages[0], masks)
        self._steps[-1][1] = stages[0]

    def collect(self):
        count, masks = self._steps.popleft()
        tokens = [self._draw(mask) for mask in masks] if count else []
        return StepResult(np.array(tokens, np.int32), np.zeros(count, np.float32))

    def _draw(self, mask):
        allowed = np.unpackbits(mask.view(np.uint8), count=self._vocab_size, bitorder="little")
        return self._rng.choice(np.flatnonzero(allowed.view(np.bool_)))


def write_model(folder, config, tokenizer_file):
    """A config with a tokenizer, whose first special token ends a sequence."""
    if tokenizer_file.suffix == ".gguf":
        text = tokenizer_from_gguf(read_gguf(tokenizer_file)[0], tokenizer_file.name)._backend.to_str()
    else:
        text = tokenizer_file.read_text(encoding="utf-8")
    eos = min(token["id"] for token in json.loads(text)["added_tokens"] if token["special"])
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": eos}), encoding="utf-8")
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")


def decode_rate(llm, work):
    return work.batch * work.steps / run(llm, work).decode


def measure(llm, timer, work, host_only, unshared):
    """Prints a line for each run with the schema."""
    if not host_only:
        plain = max(decode_rate(llm, work) for _ in range(RUNS))
        # This compiles the kernels and captures the graphs of masked steps.
        run(llm, replace(work, steps=WARM_UP_STEPS, constraint={"json_schema": {"const": "-" * 1000}}))
    # A title of its own makes the schema new, so that no earlier batch size has computed its masks.
    schema = SCHEMA | {"title": f"B={work.batch}"}
    constraint = {"grammar": f"start: {json_rule(schema)}"} if unshared else {"json_schema": schema}
    for number in range(RUNS):
        timer.steps.clear()
        # The sampler's noise depends on the position, so one more token of prompt gives other answers.
        rate = decode_rate(llm, replace(work, constraint=constraint, prompt=work.prompt + number))
        host, cpu = np.array(timer.steps[-work.steps :]).T * 1e3
        times = f"{host.mean():9.2f} {np.median(host):7.2f} {host.max():7.2f} {cpu.mean():9.2f}"
        rates = "" if host_only else f" {plain:9,.0f} {rate:9,.0f} {rate / plain:7.1%}"
        print(f"{work.batch:4} {number + 1:3} {times}{rates}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", type=Path, required=True, help="a tokenizer.json, or a GGUF with one")
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--host-only", action="store_true", help="time only the host, with no GPU")
    parser.add_argument("--unshared", action="store_true", help="compute a mask for each sequence")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("-B", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--steps", type=int, default=96)
    arguments = parser.parse_args()
    config = json.loads((arguments.shape / "config.json").read_text(encoding="utf-8"))
    options = {"device": "cuda", "weights": arguments.weights, "random_weights": True, "prefix_cache": False}
    if arguments.host_only:
        config, options = config | SMALLEST, options | {"device": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), config, arguments.tokenizer)
        with cudarun.load(model=folder, speculate=False, **options) as llm:
            runner = session_of(llm).runner
            if arguments.host_only:
                NoDevice(runner, llm.tokenizer.vocab_size)
            timer = HostTimer(runner)
            print(f"{'No device' if arguments.host_only else runner.device.name}, {llm.tokenizer}")
            rates = "" if arguments.host_only else f" {'plain/s':>9} {'schema/s':>9} {'kept':>7}"
            print(f"{'B':>4} {'run':>3} {'host mean':>9} {'median':>7} {'worst':>7} {'CPU mean':>9}{rates}")
            for batch in arguments.B:
                work = Work(arguments.prompt, arguments.steps, batch)
                measure(llm, timer, work, arguments.host_only, arguments.unshared)


if __name__ == "__main__":
    main()
