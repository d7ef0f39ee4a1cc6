"""llama-batched-bench's work and table, for cudarun; with --peer, both on the same GGUF.

    python bench/batched_bench.py -m model.gguf -npp 128 -ntg 128 -npl 1,8,32 --peer llama-batched-bench

Every sequence gets a different token at each step, and the prefix cache and speculation are off.
cudarun samples on the GPU and copies tokens to the host; the peer copies logits and does not sample.
"""

import argparse
import itertools
import json
import re
import shutil
import sys

from peer import run_peer
from plot import draw
from workload import Work, run

import cudarun
from cudarun.cli.flags import add_load_flags, load_keywords
from cudarun.cuda.timing import read_ceiling, stage_bytes
from cudarun.llm import session_of

# Heading, key, width and format. The first ten are llama-batched-bench's.
COLUMNS = [
    ("PP", "pp", 5, "d"),
    ("TG", "tg", 6, "d"),
    ("B", "pl", 4, "d"),
    ("N_KV", "n_kv", 6, "d"),
    ("T_PP s", "t_pp", 8, ".3f"),
    ("S_PP t/s", "speed_pp", 8, ".2f"),
    ("T_TG s", "t_tg", 8, ".3f"),
    ("S_TG t/s", "speed_tg", 8, ".2f"),
    ("T s", "t", 8, ".3f"),
    ("S t/s", "speed", 8, ".2f"),
    ("sequences", "sequences", 9, "s"),
    ("experts", "experts", 7, ".1f"),
    ("GB/s", "gb_per_s", 5, ".0f"),
    ("ceiling", "ceiling_share", 7, ".0%"),
]
PEER_COLUMNS = [
    ("peer S_PP", "peer_speed_pp", 9, ".2f"),
    ("peer S_TG", "peer_speed_tg", 9, ".2f"),
    ("x PP", "ratio_pp", 5, ".2f"),
    ("x TG", "ratio_tg", 5, ".2f"),
]


def measure(llm, work, ceiling):
    """One row. The first run compiles, captures graphs and counts experts; the second is timed."""
    experts = run(llm, work, count_experts=True).experts
    timing = run(llm, work)
    decoded = work.batch * work.steps
    cached = work.prompt_tokens + decoded / 2
    step_bytes = sum(stage_bytes(session_of(llm).runner.model, experts, cached, work.batch).values())
    rate = step_bytes * work.steps / timing.decode
    return {
        "pp": work.prompt,
        "tg": work.steps,
        "pl": work.batch,
        "n_kv": work.prompt_tokens + decoded,
        "t_pp": timing.prefill,
        "speed_pp": work.prompt_tokens / timing.prefill,
        "t_tg": timing.decode,
        "speed_tg": decoded / timing.decode,
        "t": timing.prefill + timing.decode,
        "speed": (work.prompt_tokens + decoded) / (timing.prefill + timing.decode),
        "is_pp_shared": int(work.shared_prompt),
        "sequences": "identical" if work.identical else "different",
        "experts": experts,
        "gb_per_s": rate / 1e9,
        "ceiling_share": rate / ceiling,
        "limit_tg": work.batch * ceiling / step_bytes,
        "device": session_of(llm).runner.device.name,
    }


def compare(row, work, peer):
    """The row, with the peer's speeds on the same work."""
    return row | {
        "peer_speed_pp": work.prompt_tokens / peer.prefill,
        "peer_speed_tg": work.batch * work.steps / peer.decode,
        "ratio_pp": peer.prefill / row["t_pp"],
        "ratio_tg": peer.decode / row["t_tg"],
    }


def numbers(text):
    values = [int(value) for value in text.split(",")]
    if min(values) < 1:
        raise argparse.ArgumentTypeError("every number must be at least 1")
    return values


def rows(text):
    found = [re.fullmatch(r"([1-9]\d*)x([1-9]\d*)(i?)", row) for row in text.split(",")]
    if not all(found):
        raise argparse.ArgumentTypeError("rows look like 1x128,32x4096,8x128i")
    return [(int(row[2]), int(row[1]), bool(row[3])) for row in found]


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_load_flags(parser)
    parser.add_argument("-npp", type=numbers, default=[128], help="prompt lengths")
    parser.add_argument("-ntg", type=numbers, default=[128], help="decode steps")
    parser.add_argument("-npl", type=numbers, default=[1, 8, 32, 128], help="batch sizes")
    parser.add_argument("-pps", action="store_true", help="the sequences share one prompt")
    parser.add_argument("--identical", action="store_true", help="every sequence has the same tokens")
    parser.add_argument(
        "--rows", type=rows, help="B x PP for each row, in place of -npl and -npp; i: identical"
    )
    parser.add_argument("--output-format", choices=["md", "jsonl"], default="md")
    parser.add_argument("--peer", metavar="PROGRAM", help="the path of llama-batched-bench")
    parser.add_argument(
        "--plot", metavar="PNG", help="draws decode speed against B, for the first prompt length"
    )
    options = parser.parse_args()
    if options.rows and options.identical:
        parser.error("--identical does not apply to --rows; end a row in i, as in 8x128i")
    if options.peer and not shutil.which(options.peer):
        parser.error(f"--peer {options.peer} is not a program")
    given = load_keywords(options)
    if options.peer and (given.get("weights") in ("int8", "bf16") or given.get("kv_cache") == "int8"):
        parser.error(
            "--peer compares the file's own weights with an f16 cache; drop --weights and --kv-cache"
        )
    return options


def own_rows(options, works):
    keywords = {"device": "cuda", "max_batch": max(256, *(work.batch for work in works))}
    with cudarun.load(
        **keywords | load_keywords(options) | {"prefix_cache": False, "speculate": False}
    ) as llm:
        ceiling = read_ceiling(session_of(llm).runner.model.kernels)
        print(
            f"{session_of(llm).runner.device.name}, read ceiling {ceiling / 1e9:,.0f} GB/s\n", file=sys.stderr
        )
        for work in works:
            yield measure(llm, work, ceiling)


def main():
    """Each row is printed and plotted as soon as it is complete, so an interrupted run keeps those."""
    options = parse()
    shapes = options.rows or itertools.product(options.npp, options.npl, [options.identical])
    works = [Work(pp, tg, pl, options.pps, same) for pp, pl, same in shapes for tg in options.ntg]
    table = own_rows(options, works)
    if options.peer:  # cudarun finishes first, so that each has the GPU to itself
        finished = zip(list(table), works, strict=True)
        table = (compare(row, work, run_peer(options.peer, options.model, work)) for row, work in finished)
    columns = COLUMNS + PEER_COLUMNS * bool(options.peer)
    results = []
    for row in table:
        if options.output_format == "md" and not results:
            print("|", " | ".join(heading.rjust(width) for heading, _, width, _ in columns), "|")
            print("|" + "|".join("-" * (width + 2) for _, _, width, _ in columns) + "|")
        cells = " | ".join(format(row[key], f">{width}{kind}") for _, key, width, kind in columns)
        print(f"| {cells} |" if options.output_format == "md" else json.dumps(row), flush=True)
        results.append(row)
        if options.plot:
            draw(results, options.plot)


if __name__ == "__main__":
    try:
        main()
    except cudarun.CudarunError as error:
        raise SystemExit(f"error: {error}") from None
