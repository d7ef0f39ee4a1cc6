"""Times `update_weights` from bf16 PyTorch tensors on the GPU, and scoring many endings of one context.

    python bench/training_bench.py [--shape FOLDER]

The weights are random. It needs PyTorch for CUDA, and room for both copies of the model: 93 GB for the
30B shape. Exits with 1 if a result misses its limit.
"""

import argparse
import threading
import time
from pathlib import Path

import torch
import transformers
from workload import random_prompts

import cudarun
from cudarun.llm import session_of

SHAPE = Path(__file__).parents[1] / "weights" / "qwen3-30b-a3b"
UPDATE_SECONDS, UPDATE_BYTES, SCORE_RATIO = 3, 2e9, 2
REPEATS = 2
POLL_SECONDS = 0.005


def best_seconds(work):
    """The first run, which compiles, does not count."""
    seconds = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds[1:])


def extra_bytes(device, work):
    """How far the GPU's free memory falls during the work, as often as a thread can look."""
    free, done = [device.memory()[0]], threading.Event()

    def watch():
        device.activate()
        while not done.wait(POLL_SECONDS):
            free.append(device.memory()[0])

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return free[0] - min(free)


def by_expert(stacked):
    """Views of the same memory, with a tensor for each matrix of each expert, as most files have them."""
    for name, tensor in stacked.items():
        block, _, last = name.rpartition(".")
        if not block.endswith(".mlp.experts"):
            yield name, tensor
            continue
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for expert, matrices in enumerate(tensor):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                yield f"{block}.{expert}.{part}.weight", matrix


def time_updates(llm, stacked):
    single = dict(by_expert(stacked))
    updates = {
        "stacked experts, a mapping": lambda: llm.update_weights(stacked),
        "stacked experts, an iterator": lambda: llm.update_weights(iter(stacked.items())),
        "single experts, a mapping": lambda: llm.update_weights(single),
        "single experts, an iterator": lambda: llm.update_weights(iter(single.items())),
    }
    for label, update in updates.items():
        extra, seconds = extra_bytes(session_of(llm).runner.device, update), best_seconds(update)
        within = seconds <= UPDATE_SECONDS and extra <= UPDATE_BYTES
        yield f"Update from {label}", f"{seconds:.2f} s, {extra / 1e9:.2f} GB more memory", within


def time_scores(llm, context_tokens, count, ending_tokens):
    context, *endings = random_prompts(llm, [context_tokens] + [ending_tokens] * count)
    one = best_seconds(lambda: llm.score(context, continuations=endings[:1]))
    many = best_seconds(lambda: llm.score(context, continuations=endings))
    figures = f"{many * 1e3:.0f} ms against {one * 1e3:.0f} ms for one"
    yield f"{count} endings of {context_tokens:,} tokens", figures, many <= SCORE_RATIO * one

    together = [score.logprobs for score in llm.score(context, continuations=endings)]
    same = together == [llm.score(context + ending)[0].logprobs[-ending_tokens:] for ending in endings]
    yield "Against scoring each alone", "the same bits" if same else "other bits", same


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--context", type=int, default=2000)
    parser.add_argument("--endings", type=int, default=64)
    parser.add_argument("--ending-tokens", type=int, default=8)
    parser.add_argument("--trainer-device", default="cuda", help="where PyTorch keeps its tensors")
    options = parser.parse_args()
    with torch.device(options.trainer_device):
        config = transformers.AutoConfig.from_pretrained(options.shape)
        trainer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with cudarun.load(
        options.shape, device="cuda", weights=options.weights, random_weights=True, prefix_cache=False
    ) as llm:
        rows = [
            *time_scores(llm, options.context, options.endings, options.ending_tokens),
            *time_updates(llm, trainer.state_dict()),
        ]
    for label, figures, within in rows:
        print(f"{label}: {figures}{'' if within else ' (MISSES ITS LIMIT)'}")
    raise SystemExit(not all(within for _, _, within in rows))


if __name__ == "__main__":
    main()
