"""Loads models onto the test device: the GPU, or the CPU harness."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from cudarun import Sampling
from cudarun.checkpoint import open_checkpoint
from cudarun.cuda.driver.device import Architecture, Buffer
from cudarun.cuda.launchers.heads import CHUNK_TOKENS
from cudarun.cuda.runner import CudaRunner
from cudarun.llm import LLM, session_of
from cudarun.loading import automatic_formats
from cudarun.protocol import SAMPLE, RunnerOptions, SlotStart, Step, mask_words
from cudarun.session import Session
from cudarun.text import load_tokenizer

FORMAT_PAIRS = list(
    itertools.product(("int8", "q8_0", "bf16"), ("f16", "int8"))
)  # of the weights and the cache
H200 = Architecture((9, 0), multiprocessors=132, shared_limit=227 * 1024)
SHAPE_30B = Path(__file__).parents[1] / "weights" / "qwen3-30b-a3b"


def load_on(
    device, model, *, max_rows=4096, prefix_cache=False, speculate=False, random_weights=False, **options
):
    """As cudarun.load, through the kernels. `max_rows` is the size of a prefill chunk."""
    checkpoint = open_checkpoint(model, random_weights=random_weights)
    config, tokenizer = checkpoint.config, load_tokenizer(checkpoint)
    vocab = min(config.vocab_size, tokenizer.vocab_size) if tokenizer else config.vocab_size
    defaults = {
        "max_context": config.max_context,
        "max_batch": min(max_rows or 64, 64),
        "sampled_vocab": vocab,
    }
    if options.get("weights") == "auto":
        options |= automatic_formats(checkpoint)
    options = RunnerOptions(**(defaults | options))
    layers = partial(_one_of_each_kind, config, options) if isinstance(device, RecordingDevice) else iter
    runner = CudaRunner(checkpoint, options, device, max_rows, progress=layers)
    return LLM(Session(checkpoint, tokenizer, runner, options, prefix_cache, speculate))


def _one_of_each_kind(config, options, layers):
    """Loading the other layers would launch the same kernels again."""

    def kind(layer):
        return config.layers[layer], *(options.format_of(spec.name, layer) for spec in config.tensors(layer))

    return {kind(layer): layer for layer in layers}.values()


class RecordingDevice:
    """Runs nothing and holds no memory. It keeps what the launchers ask it to compile."""

    name = "recorder"

    def __init__(self, architecture):
        self.architecture = architecture
        self.compiled = {}  # the arguments of each call, in order

    def memory(self):
        return 1 << 40, 1 << 40

    def allocate(self, nbytes):
        return Buffer(256, nbytes)

    def compile(self, source, entry, shared_bytes):
        self.compiled[source, entry, shared_bytes] = None
        return self._ignore

    def capture(self, launches):
        return self._ignore

    def _ignore(self, *arguments):
        pass

    activate = upload = download = copy = synchronize = _ignore


def record_steps(recorder, model, sizes, **options):
    """Loads a model on a RecordingDevice, and submits a decode and a prefill step of each size.

    The last is then repeated with a mask, and followed by a draft, and by a step that reports all it can.
    """
    with load_on(recorder, model, **options) as llm:
        runner = session_of(llm).runner
        runner.grow(1)
        for size in sizes:
            rows = np.arange(size, dtype=np.int32)
            zeros, outputs = np.zeros_like(rows), rows[: runner.max_outputs]
            start = SlotStart(0, Sampling(), 0, zeros, zeros)
            prefill, decode = (zeros, rows), (rows, zeros + CHUNK_TOKENS)  # long enough to need the merge
            for slots, positions in [prefill, decode][: 1 + (size <= session_of(llm).options.max_batch)]:
                sampled = outputs, slots[outputs], np.full_like(outputs, SAMPLE)
                runner.submit(Step([start], [], [(0, 0, 0)], slots, positions, zeros, *sampled))
        runner.submit(Step([start], [], [(0, 0, 0)], slots, positions, zeros, *sampled, masked_outputs=[0]))
        runner.sample(np.zeros((1, mask_words(session_of(llm).options.sampled_vocab)), np.int32))
        rows, slots = np.arange(2, dtype=np.int32), np.zeros(2, np.int32)
        runner.submit(
            Step([], [], [], slots, rows + CHUNK_TOKENS, slots, rows, slots, slots + SAMPLE, decode_rows=2)
        )
        naming = SlotStart(0, Sampling(logprob_token_ids=[0]), 0, zeros, zeros)
        runner.submit(Step([naming], [], [], slots, rows, slots, rows, slots, slots, keep_experts=True))


def compile_ahead(device, model, **options):
    """Fills the GPU's kernel cache on all cores. A model compiles one kernel at a time."""

    def build(arguments):
        device.activate()
        device.compile(*arguments)

    recorder = RecordingDevice(device.architecture)
    record_steps(recorder, model, [2**power for power in range(13)], **options)
    with ThreadPoolExecutor() as pool:
        list(pool.map(build, recorder.compiled))
