"""Describes a loaded model, and keeps IPython from holding on to one that it has shown."""

import re
import sys
from typing import TYPE_CHECKING, Any

from cudarun.cpu.model import parameter_count
from cudarun.explore.render import Cells, size
from cudarun.protocol import PAGE_TOKENS

if TYPE_CHECKING:
    from cudarun.llm import LLM


def describe(llm: "LLM") -> tuple[str, Cells]:
    """A title, and a label and a finding for each line."""
    config, options = llm._config, llm._options
    runner: Any = llm._runner
    sparse, parameters = len(config.sparse_layers), parameter_count(config)
    unused = (
        sparse * (config.experts - config.experts_per_token) * 3 * config.expert_size * config.hidden_size
    )
    active = f", {(parameters - unused) / 1e6:,.1f} M for each token" if sparse else ""
    rows = [
        (
            "Shape",
            f"{config.layers} layers, hidden size {config.hidden_size:,}, vocabulary {config.vocab_size:,}",
        ),
        ("Attention", f"{config.heads} heads of {config.head_size}, {config.kv_heads} KV heads"),
    ]
    if sparse:
        chosen = f"{config.experts_per_token} of {config.experts}"
        rows.append(("Experts", f"{chosen}, width {config.expert_size:,}, in {sparse} layers"))
    if sparse < config.layers:
        rows.append(("Feed-forward", f"width {config.mlp_size:,}, in {config.layers - sparse} layers"))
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
