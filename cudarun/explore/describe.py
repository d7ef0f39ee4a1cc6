"""Describes a loaded model: its shape, formats and memory."""

from collections import Counter
from typing import Any

from cudarun.display.tables import Cells, size
from cudarun.protocol import PAGE_TOKENS, Runner, RunnerOptions
from cudarun.session import Session


def _weight_formats(options: RunnerOptions) -> str:
    kept = [name for name, _ in Counter(format.name for format in options.stored.values()).most_common()]
    return f"{', '.join(kept)} as stored, any others {options.weights}" if kept else options.weights


def _per_token(runner: Runner) -> str:
    window, token_bytes = runner.window, runner.page_bytes / PAGE_TOKENS
    if not window:
        return f"{size(token_bytes)} a token"
    latest = f"for each of the last {window.tokens:,}"
    if window.in_every_layer:
        return f"{size(token_bytes * window.stripe_pages)} {latest} tokens"
    return f"{size(token_bytes)} a token and {size(token_bytes * window.stripe_pages)} more {latest}"


def describe(session: Session) -> tuple[str, Cells]:
    """A table's title, and its rows of a label and a value."""
    config, options = session.config, session.options
    runner: Any = session.runner
    parameters, active_parameters = config.count_parameters(), config.count_active_parameters()
    active = f", {active_parameters / 1e6:,.1f} M for each token" if config.expert_blocks else ""
    shape = f"{len(config.layers)} layers, hidden size {config.hidden_size:,}"
    rows = [("Shape", f"{shape}, vocabulary {config.vocab_size:,}")]
    for block, count in Counter(block for layer in config.layers for block in layer).items():
        label, summary = block.describe()
        rows.append((label, f"{summary}, in {count} layers"))
    rows += [
        ("Parameters", f"{parameters / 1e6:,.1f} M{active}"),
        ("Limits", f"context {session.context:,}, batch {options.max_batch:,}"),
    ]
    title = f"{session.name} ({config.family})"
    if session.engine.failure:
        return title, [*rows, ("Stopped", str(session.engine.failure))]
    page, pages = runner.page_bytes, session.engine.counters().allocated_pages
    cache = f"{_per_token(runner)}, {size(pages * page)} of at most {size(runner.max_pages * page)}"
    state = f"{size(runner.state_pages * page)} a sequence, out of the KV cache's memory"
    return title, [
        *rows,
        (
            "Device",
            runner.device.name if hasattr(runner, "device") else "CPU, with everything held in float32",
        ),
        ("Weights", f"{_weight_formats(options)}, {size(runner.weight_bytes)}"),
        ("KV cache", f"{options.kv_cache}, {cache}"),
        *([("Recurrent state", state)] if runner.state_pages else []),
    ]
