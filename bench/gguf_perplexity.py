"""Compares cudarun's perplexity with llama-perplexity's on the same GGUF files, and shows a reply from each.

    python bench/gguf_perplexity.py --peer path/to/llama-perplexity MODEL.gguf ...

Both score the second half of each chunk of a text from Python's documentation. The exit status is 1
if they differ by more than 2%.
"""

import argparse
import math
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import cudarun

TEXT = topics["specialnames"].rstrip("\n")  # the peer drops a final newline
CHUNK_TOKENS = 512
TOLERANCE = 0.02
QUESTION = "What is the capital of France?"


def our_perplexity(llm: cudarun.LLM, chunks: int) -> float:
    if llm.tokenizer is None:
        sys.exit("error: the GGUF has no vocabulary")
    ids, bos = llm.tokenizer.encode(TEXT), llm.tokenizer.encode("")
    starts = range(0, len(ids) - CHUNK_TOKENS + 1, CHUNK_TOKENS)[:chunks]
    # As in the peer, a model's BOS replaces the first token of every chunk.
    scores = llm.score([bos + ids[start + len(bos) : start + CHUNK_TOKENS] for start in starts])
    return math.exp(-statistics.fmean(p for score in scores for p in score.logprobs[CHUNK_TOKENS // 2 :]))


def peer_perplexity(peer: str, model: Path, chunks: int) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
        text.write(TEXT)
        text.flush()
        command = [peer, "-m", str(model), "-f", text.name, "-c", str(CHUNK_TOKENS), "--chunks", str(chunks)]
        run = subprocess.run([*command, "--no-escape"], capture_output=True, text=True, errors="replace")
    match = re.search(r"Final estimate: PPL = ([\d.]+)", run.stdout + run.stderr)
    if match is None:
        sys.exit(f"error: {peer} gave no perplexity:\n{run.stderr[-2000:]}")
    return float(match[1])


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare perplexity with llama-perplexity on GGUF files.")
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.gguf")
    parser.add_argument("--peer", default="llama-perplexity", help="the path of llama-perplexity")
    parser.add_argument("--chunks", type=int, default=2, help=f"of {CHUNK_TOKENS} tokens each")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    print(f"| File | llama.cpp | cudarun | Difference | {QUESTION} |\n| --- | --- | --- | --- | --- |")
    agree = True
    for model in arguments.models:
        theirs = peer_perplexity(arguments.peer, model, arguments.chunks)
        with cudarun.load(model, device=arguments.device) as llm:
            ours = our_perplexity(llm, arguments.chunks)
            (reply,) = llm.chat([{"role": "user", "content": QUESTION}], max_tokens=16)
        difference = ours / theirs - 1
        agree &= abs(difference) <= TOLERANCE
        print(
            f"| {model.name} | {theirs:.3f} | {ours:.3f} | {difference:+.2%} | {reply.text!r} |", flush=True
        )
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
