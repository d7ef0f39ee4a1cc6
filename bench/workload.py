"""llama-batched-bench's work, run on the engine that `generate` uses."""

import time
from dataclasses import dataclass

import numpy as np

from cudarun.cuda.timing import ExpertCounter
from cudarun.llm import LLM, session_of
from cudarun.text.thinking import find_thinking

# So hot that every sequence draws a random token at each step, as the peer feeds one.
RANDOM_TOKENS = {"temperature": 100.0}
MIXED_PROMPTS, MIXED_OUTPUTS = (32, 1024), (16, 512)  # the least and the most tokens


@dataclass(frozen=True)
class Work:
    prompt: int
    steps: int
    batch: int
    shared_prompt: bool = False
    identical: bool = False  # every sequence has the same tokens
    constraint: dict | None = None  # a keyword such as json_schema; no answer may end within the steps

    @property
    def prompt_tokens(self):
        return self.prompt * (1 if self.shared_prompt else self.batch)


@dataclass(frozen=True)
class Timing:
    prefill: float
    decode: float
    experts: float  # in use per sparse layer; 0 unless counted


def random_prompts(llm: LLM, lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, session_of(llm).config.vocab_size, length).tolist() for length in lengths]


def draw_mixed_load(llm: LLM, count):
    """Prompts of many lengths, and the length of each one's output."""
    rng = np.random.default_rng(count)
    prompts = random_prompts(llm, rng.integers(*MIXED_PROMPTS, count, endpoint=True), count)
    return prompts, rng.integers(*MIXED_OUTPUTS, count, endpoint=True).tolist()


def run(llm: LLM, work: Work, count_experts=False) -> Timing:
    """Prefills every sequence, then decodes them together. Counting experts slows two of the steps."""
    prompts = random_prompts(llm, [work.prompt] * (1 if work.shared_prompt else work.batch))
    if work.constraint and (thinking := find_thinking(llm.tokenizer, [])):
        prompts = [[*prompt[:-1], thinking.close_id] for prompt in prompts]  # the answer begins at once
    if work.identical:
        prompts = prompts[:1] * len(prompts)
    settings = {"max_tokens": work.steps + 1, "ignore_eos": True} | ({} if work.identical else RANDOM_TOKENS)
    if work.constraint:
        settings |= work.constraint | {"ignore_eos": False}
    samplings = [settings | ({} if work.identical else {"seed": seed}) for seed in range(len(prompts))]
    requests = [
        session_of(llm).reader.requests([prompt], work.batch // len(prompts), None, keywords)[0]
        for prompt, keywords in zip(prompts, samplings, strict=True)
    ]
    counter = ExpertCounter()

    def drive(engine):
        start = time.perf_counter()
        for request in requests:
            engine.add(request)
        while engine.step(decode=False):
            pass
        if work.steps and engine.counters().running_sequences != work.batch:
            for request in requests:
                engine.abort(request)
            raise SystemExit(f"{work.batch} sequences of {work.prompt:,} tokens do not fit at once")
        prefilled = time.perf_counter()
        session_of(llm).runner.observer = counter if count_experts else None
        while engine.step():
            session_of(llm).runner.observer = None
        session_of(llm).runner.observer = None
        return prefilled - start, time.perf_counter() - prefilled

    seconds = session_of(llm).worker.call(drive)
    for request in requests:
        if request.error:
            raise request.error
        assert all(completion.finish_reason == "length" for completion in request.completions)
    return Timing(*seconds, counter.mean)
