"""Describes a loaded model, and keeps IPython from holding on to one that it has shown."""

import re
import sys
from collections import Counter
from typing import TYPE_CHECKING, Any

from cudarun.explore.render import Cells, size
from cudarun.model.config import ModelConfig
from cudarun.protocol import PAGE_TOKENS

if TYPE_CHECKING:
    from cudarun.llm import LLM


def describe(llm: "LLM") -> tuple[str, Cells]:
    """A title, and a label and a finding for each line."""
    config, options = llm._config, llm._options
    runner: Any = llm._runner
    parameters, active_parameters = config.count_parameters(), config.count_active_parameters()
    active = f", {active_parameters / 1e6:,.1f} M for each token" if config.expert_blocks else ""
    shape = (
        f"{len(config.layers)} layers, hidden size {config.hidden_size:,}, vocabulary {config.vocab_size:,}"
    )
    rows = [("Shape", shape), *_describe_blocks(config)]
    rows += [
        ("Parameters", f"{parameters / 1e6:,.1f} M{active}"),
        ("Limits", f"context {llm._reader.context:,}, batch {options.max_batch:,}"),
    ]
    title = f"{llm._name} ({config.family})"
    if llm._engine.failure:
        return title, [*rows, ("Stopped", str(llm._engine.failure))]
    page, pages = runner.page_bytes, llm._engine.counters().allocated_pages
    cache = (
        f"{size(page / PAGE_TOKENS)} a token, {size(pages * page)} of at most {size(runner.max_pages * page)}"
    )
    return title, [
        *rows,
        (
            "Device",
            runner.device.name if hasattr(runner, "device") else "CPU, with everything held in float32",
        ),
        ("Weights", f"{options.weights}, {size(runner.weight_bytes)}"),
        ("KV cache", f"{options.kv_cache}, {cache}"),
    ]


def _describe_blocks(config: ModelConfig) -> list[tuple[str, str]]:
    rows = []
    for block, count in Counter(block for layer in config.layers for block in layer).items():
        label, summary = block.describe()
        rows.append((label, f"{summary}, in {count} layers"))
    return rows


def release_shown(kind: type) -> None:
    """Puts descriptions in the place of the objects of this type in IPython's `Out`, `_` and `_N`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return
    outputs = shell.history_manager.output_hist
    shown = {id(value): repr(value) for value in outputs.values() if type(value) is kind}
    for holder in (outputs, vars(shell.displayhook), shell.user_ns, shell.user_ns_hidden):
        for key, value in list(holder.items()):
            if id(value) in shown and re.fullmatch(r"_{1,3}|_?\d+", str(key)):
                holder[key] = shown[id(value)]
    if (last := shell.last_execution_result) and id(last.result) in shown:
        last.result = shown[id(last.result)]
