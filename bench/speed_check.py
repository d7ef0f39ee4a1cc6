"""Times a few rows of the 30B shape, and says which have moved by over 3% from docs/performance.md.

    python bench/speed_check.py

It takes under a minute on an H200, which is the card that the figures are from. It exits with 1 if a
row has become slower. Weights are random, so there is nothing to download.
"""

import argparse
import itertools
from pathlib import Path

from workload import Work, run

import cudarun
from cudarun.llm import session_of

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/performance.md"
TOLERANCE = 0.03
STEPS = 128
TIMED_RUNS = 3  # the best counts, as one short prefill can be 10% slower than the next
ROWS = [(1, 128), (8, 128), (32, 128), (256, 128), (1, 4096)]  # B and the length of the prompt
LEAST_PREFILL_TOKENS = 4096  # a smaller prefill is over too soon to be timed to 3%


def documented(weights):
    """The table below the page's marker for this format: each row's cells, by its B and prompt."""
    lines = PAGE.read_text(encoding="utf-8").partition(f"<!-- speed check: {weights} -->\n")[2].splitlines()
    table = [[cell.strip() for cell in line.split("|")] for line in itertools.takewhile(bool, lines)]
    if not table:
        raise SystemExit(f"{PAGE} has no table for {weights}")
    rows = [dict(zip(table[0], cells, strict=True)) for cells in table[2:]]
    return {(row["B"], row["Prompt"]): row for row in rows}


def verdict(ratio):
    return "level" if abs(ratio - 1) <= TOLERANCE else "faster" if ratio > 1 else "SLOWER"


def measure(llm, batch, prompt):
    """Tokens a second, by column of the table. The first run compiles kernels and captures graphs."""
    work = Work(prompt, STEPS, batch)
    _, *timings = [run(llm, work) for _ in range(1 + TIMED_RUNS)]
    speeds = {"Decode": batch * STEPS / min(timing.decode for timing in timings)}
    if work.prompt_tokens >= LEAST_PREFILL_TOKENS:
        speeds["Prefill"] = work.prompt_tokens / min(timing.prefill for timing in timings)
    return speeds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--weights", default="int8", help="or q8_0")
    weights = parser.parse_args().weights
    figures, verdicts = documented(weights), []
    options = {"device": "cuda", "weights": weights, "random_weights": True}
    options |= {"prefix_cache": False, "speculate": False}
    with cudarun.load(model=ROOT / "weights/qwen3-30b-a3b", **options) as llm:
        print(f"{session_of(llm).runner.device.name}, {weights}: tokens a second, now and in the docs")
        for batch, prompt in ROWS:
            for column, speed in measure(llm, batch, prompt).items():
                before = int(figures[f"{batch:,}", f"{prompt:,}"][column].replace(",", ""))
                verdicts.append(verdict(speed / before))
                change = f"{speed:8,.0f} {before:8,} {speed / before - 1:+7.1%}"
                print(f"{column:8} {batch:3} x {prompt:<6,} {change}  {verdicts[-1]}", flush=True)
    raise SystemExit("SLOWER" in verdicts)


if __name__ == "__main__":
    main()
