"""Describes a loaded model: its shape, formats and memory."""

from typing import Any

from cudarun.cpu.model import parameter_count
from cudarun.display.tables import Cells, size
from cudarun.protocol import PAGE_TOKENS
from cudarun.session import Session


def describe(session: Session) -> tuple[str, Cells]:
    """A table's title, and its rows of a label and a value."""
    config, options = session.config, session.options
    runner: Any = session.runner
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
        ("Limits", f"context {session.context:,}, batch {options.max_batch:,}"),
    ]
    title = f"{session.name} ({config.family})"
    if session.engine.failure:
        return title, [*rows, ("Stopped", str(session.engine.failure))]
    page, pages = runner.page_bytes, session.engine.counters().allocated_pages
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
