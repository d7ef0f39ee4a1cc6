"""Draws decode and prefill speeds against both peers, from two benchmarks' `--output-format jsonl`.

python bench/plot_peers.py vllm.jsonl llama.jsonl docs/speed.png
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from plot import label_speed_axes

DECODE_PROMPT = 128
PREFILL_ROWS = [(256, 128), (1, 4096), (32, 4096), (1, 32768)]  # B and the length of the prompt
OURS, OURS_IN_Q8_0, LLAMA = "cudarun, int8", "cudarun, Q8_0", "llama.cpp, Q8_0"
STYLES = {
    OURS: {"color": "#1a7f37", "marker": "o"},
    OURS_IN_Q8_0: {"color": "#8ccf9b", "marker": "o", "linestyle": "--"},
    "vLLM, FP8": {"color": "#1f5fbf", "marker": "^"},
    "vLLM, FP8, batch-invariant": {"color": "#93b7ee", "marker": "^", "linestyle": "--"},
    LLAMA: {"color": "#b35900", "marker": "s"},
}


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def name_of(engine):
    return OURS if engine == "cudarun" else "vLLM, FP8" + ", batch-invariant" * ("invariant" in engine)


def speeds_by_engine(vllm_rows, llama_rows):
    """For each engine, its prefill and decode speeds by B and the length of the prompt.

    vLLM's rows may come from runs with several settings, and then the best of each speed counts.
    """
    speeds = defaultdict(dict)
    for row in vllm_rows:
        if "requests" not in row:
            own, key = speeds[name_of(row["engine"])], (row["pl"], row["pp"])
            prefill, decode = own.get(key, (0, 0))
            own[key] = max(prefill, row["speed_pp"]), max(decode, row["speed_tg"])
    for row in llama_rows:
        if row["sequences"] == "different":
            speeds[OURS_IN_Q8_0][row["pl"], row["pp"]] = row["speed_pp"], row["speed_tg"]
            speeds[LLAMA][row["pl"], row["pp"]] = row["peer_speed_pp"], row["peer_speed_tg"]
    return {name: speeds[name] for name in STYLES if name in speeds}


def draw_decode(axes, speeds):
    sizes = set()
    for name, rows in speeds.items():
        points = {
            batch: decode for (batch, prompt), (_, decode) in sorted(rows.items()) if prompt == DECODE_PROMPT
        }
        axes.loglog(list(points), list(points.values()), label=name, markersize=4, **STYLES[name])
        sizes.update(points)
    label_speed_axes(axes, sorted(sizes))
    axes.set(xlabel="B", title=f"Decode, after prompts of {DECODE_PROMPT}")
    axes.legend(fontsize=9)


def draw_prefill(axes, speeds):
    width = 0.8 / len(speeds)
    for index, (name, rows) in enumerate(speeds.items()):
        offset = (index - (len(speeds) - 1) / 2) * width
        bars = {place + offset: rows[row][0] for place, row in enumerate(PREFILL_ROWS) if row in rows}
        axes.bar(list(bars), list(bars.values()), width, color=STYLES[name]["color"], zorder=2)
    axes.set_xticks(range(len(PREFILL_ROWS)), [f"{batch} x {prompt:,}" for batch, prompt in PREFILL_ROWS])
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="B x prompt", title="Prefill")
    axes.grid(axis="y", alpha=0.25)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("vllm", help="the rows of vllm_bench.py, from one run or several")
    parser.add_argument("llama", help="the rows of batched_bench.py --peer, on a Q8_0 file")
    parser.add_argument("png")
    parser.add_argument("--title", default="")
    options = parser.parse_args()
    try:
        speeds = speeds_by_engine(read_rows(options.vllm), read_rows(options.llama))
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"these are not the two benchmarks' JSON Lines, in that order: {error!r}")
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(options.title)
    decode, prefill = figure.subplots(1, 2)
    draw_decode(decode, speeds)
    draw_prefill(prefill, speeds)
    figure.savefig(options.png, dpi=120)


if __name__ == "__main__":
    main()
