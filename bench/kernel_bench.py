"""Breaks a step down by kernel, at a model's real shapes and with a cold L2.

python bench/kernel_bench.py -m weights/qwen3-30b-a3b --decode 1x128,32x4096 --prefill 32x128

The expert stages replay one layer's routing but are charged the mean layer's bytes, so their GB/s is
approximate.
"""

import argparse

from workload import Work, run

import cudarun
from cudarun.cuda.blocks.base import Workload
from cudarun.cuda.timing import read_ceiling, stage_bytes, time_stages
from cudarun.llm import session_of


def shapes(text):
    return [tuple(map(int, shape.split("x"))) for shape in text.split(",") if shape]


def stage_operations(model, rows, mean_context):
    costs = model.costs(Workload(rows, prefill_context=mean_context))
    return {stage: cost.operations for stage, cost in costs.items() if cost.operations}


def report(llm, title, sizes, operations, ceiling):
    runner = session_of(llm).runner
    whole, stages = session_of(llm).worker.call(lambda engine: time_stages(runner.model, runner.last_tables))
    floor = sum(sizes.values()) / ceiling
    print(f"\n{title}: {whole * 1e3:.3f} ms" + (f", {floor / whole:.0%} of the ceiling" if floor else ""))
    print(f"{'stage':18} {'launches':>8} {'us each':>9} {'ms':>8} {'GB/s':>6} {'ceiling':>7} {'TOP/s':>6}")
    for name, stage in stages.items():
        rate = sizes.get(name, 0) / stage.seconds
        memory = f"{rate / 1e9:6.0f} {rate / ceiling:7.0%}" if rate else " " * 14
        arithmetic = f"{operations[name] / stage.seconds / 1e12:6.0f}" if name in operations else ""
        times = f"{stage.seconds / stage.launches * 1e6:9.2f} {stage.seconds * 1e3:8.3f}"
        print(f"{name:18} {stage.launches:8} {times} {memory} {arithmetic}".rstrip())


def measure(llm, decode, prefill):
    model = session_of(llm).runner.model
    ceiling = read_ceiling(model.kernels)
    print(f"{session_of(llm).runner.device.name}, read ceiling {ceiling / 1e9:,.0f} GB/s")
    for batch, context in decode:
        experts = run(llm, Work(context, 4, batch), count_experts=True).experts
        sizes = stage_bytes(model, experts, batch * (context + 4), batch)
        title = f"decode, B={batch} after {context:,} tokens, {experts:.1f} experts a layer"
        report(llm, title, sizes, stage_operations(model, batch, 0), ceiling)
    session_of(llm).runner.graphs.enabled = False  # a graph pads its rows
    for batch, length in prefill:
        run(llm, Work(length, 0, batch))
        rows = session_of(llm).runner.last_tables.rows.capacity
        operations = stage_operations(model, rows, length - min(rows, length) / 2)
        report(llm, f"prefill of {batch} x {length:,}, its last {rows:,} rows", {}, operations, ceiling)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-m", "--model", required=True, help="a GGUF, or a folder for its config.json")
    parser.add_argument("--decode", type=shapes, default="1x128,8x128,32x128,128x128", help="B x context")
    parser.add_argument("--prefill", type=shapes, default="32x128", help="B x prompt")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--kv-cache", default="f16")
    options = parser.parse_args()
    formats = {"weights": options.weights, "kv_cache": options.kv_cache}
    random = not options.model.endswith(".gguf")  # a GGUF's types decide the formats
    with cudarun.load(
        options.model, device="cuda", random_weights=random, prefix_cache=False, speculate=False, **formats
    ) as llm:
        measure(llm, options.decode, options.prefill)


if __name__ == "__main__":
    main()
