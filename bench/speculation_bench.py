"""Decode speed with speculation against without, and whether the outputs are equal.

    python bench/speculation_bench.py -m weights/qwen3-30b-a3b --random-weights --cases right,faulty
    python bench/speculation_bench.py -m HuggingFaceTB/SmolLM2-135M-Instruct --cases copy,prose,wrong

right   a prediction that is the plain output       copy   a request to repeat a passage, with no prediction
faulty  the same, with one token in 20 changed      prose  a request for a story, at temperature 0.8
wrong   that request, with a prediction of noise

A rate is that of a whole call, less a call that stops at the first token. The two ways take turns, and the
best of four runs counts, after one that compiles and captures. On the CPU, whose logprobs differ by rounding,
drafts make Equal false.
"""

import argparse
import time
from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np
from workload import RANDOM_TOKENS, random_prompts

import cudarun
from cudarun.cli.flags import add_load_flags, load_keywords
from cudarun.llm import session_of

BATCHES = {"right": [1], "faulty": [1], "copy": [1], "prose": [1, 32, 256], "wrong": [1, 32, 256]}
PASSAGE = " ".join(topics["objects"].split()[:450])
RUNS = 5


def user_says(llm, text):
    return llm.tokenizer.encode_chat([{"role": "user", "content": text}])


def prepare(llm, case, tokens):
    """The prompt and the settings."""
    sampling = cudarun.Sampling(max_tokens=tokens, ignore_eos=True, seed=0)
    if case in ("right", "faulty"):
        (prompt,), sampling = random_prompts(llm, [128]), replace(sampling, **RANDOM_TOKENS)
        plain = llm.generate(prompt, sampling=sampling)[0].token_ids
        changed = [token ^ (case == "faulty" and index % 20 == 19) for index, token in enumerate(plain)]
        return prompt, replace(sampling, prediction=changed)
    if case == "copy":
        request = user_says(llm, f"{PASSAGE}\n\nRepeat the text above, word for word.")
        start = llm.tokenizer.encode(PASSAGE)[len(llm.tokenizer.encode("")) :][:16]  # a small model needs one
        return request + start, sampling
    noise = np.random.default_rng(0).integers(0, 256, tokens).tolist() if case == "wrong" else None
    prompt = user_says(llm, "Write a long story about a lighthouse keeper and her daughter.")
    return prompt, replace(sampling, temperature=0.8, prediction=noise)


def measure(llm, prompt, batch, sampling):
    """The decode rates without and with speculation, and whether their completions are equal."""

    def timed(speculate, **changes):
        session_of(llm).worker.call(lambda engine: setattr(engine.scheduler, "speculate", speculate))
        start = time.perf_counter()
        completions = llm.generate(prompt, batch, sampling=sampling, **changes)
        return time.perf_counter() - start, completions

    _, *pairs = [(timed(False), timed(True)) for _ in range(RUNS)]
    first = min(timed(False, max_tokens=1)[0] for _ in range(RUNS))
    seconds = [min(seconds for seconds, _ in runs) - first for runs in zip(*pairs, strict=True)]
    equal = all(plain == speculating for (_, plain), (_, speculating) in pairs)
    return *(batch * (sampling.max_tokens - 1) / each for each in seconds), equal


def report(llm, cases, tokens, most_sequences):
    print("| Case | B | Plain | Speculating | Ratio | Drafted | Accepted | Equal |\n" + "| --- " * 8 + "|")
    for case in cases:
        prompt, sampling = prepare(llm, case, tokens)
        for batch in (batch for batch in BATCHES[case] if batch <= most_sequences):
            before = session_of(llm).engine.counters()
            plain, rate, equal = measure(llm, prompt, batch, sampling)
            after = session_of(llm).engine.counters()
            drafted = (after.drafted_tokens - before.drafted_tokens) // RUNS
            accepted = (after.accepted_tokens - before.accepted_tokens) // RUNS
            cells = case, batch, f"{plain:,.0f}", f"{rate:,.0f}", f"{rate / plain:.2f}", drafted, accepted
            print("|", " | ".join(map(str, (*cells, equal))), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_load_flags(parser)
    parser.add_argument("--cases", default=",".join(BATCHES))
    parser.add_argument("--tokens", type=int, default=512, help="of each sequence")
    options = parser.parse_args()
    if unknown := set(options.cases.split(",")) - BATCHES.keys():
        parser.error(f"--cases has {', '.join(sorted(unknown))}; choose from {', '.join(BATCHES)}")
    with cudarun.load(**load_keywords(options) | {"prefix_cache": False}) as llm:
        report(llm, options.cases.split(","), options.tokens, session_of(llm).options.max_batch)


if __name__ == "__main__":
    main()
