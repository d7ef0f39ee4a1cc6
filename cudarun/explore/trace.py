"""A prompt's way through the layers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cudarun.checks import check_integer
from cudarun.display.escaping import visible
from cudarun.display.plots import new_axes
from cudarun.display.tables import text_table
from cudarun.display.tokens import decode_for_display
from cudarun.errors import RequestError
from cudarun.explore.scratch import with_scratch
from cudarun.keywords import checking_keywords
from cudarun.protocol import NO_EXPERT, Floats, Ints
from cudarun.session import Session

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELLED_TOKENS = 64


@dataclass(eq=False, repr=False)
class Trace:
    """What each layer did with each token. A dense layer has experts of -1 and gates of 0."""

    token_ids: list[int]
    tokens: list[str]
    residual: Floats  # [layers, tokens, hidden], after each layer
    experts: Ints  # [layers, tokens, top k], the best first
    gates: Floats  # as experts
    counts: NDArray[np.int64]  # [layers, experts]: how many tokens chose each

    def __repr__(self) -> str:
        arrays = {name: getattr(self, name) for name in ("residual", "experts", "gates", "counts")}
        rows = [(name, f"{array.dtype} {list(array.shape)}") for name, array in arrays.items()]
        return text_table(f"Trace of {len(self.tokens):,} tokens", rows)

    @checking_keywords()
    def plot(self, layer: int | None = None, ax: "Axes | None" = None) -> "Axes":
        """A heat map of each expert's share of the tokens; for one `layer`, of each token's gates."""
        (layers, experts), tokens = self.counts.shape, len(self.tokens)
        if not self.counts.any():
            raise RequestError("this model has no experts, so there is no routing to plot")
        if layer is None:
            values, rows, unit = self.counts / tokens, "layer", "share of tokens"
            title = f"Expert use over {tokens:,} tokens"
        else:
            layer = check_integer("layer", layer, -layers, layers - 1) % layers
            if not self.counts[layer].any():
                raise RequestError(f"layer {layer} is dense; choose one that has experts")
            values, rows, unit = np.zeros((tokens, experts)), "token", "gate"
            title = f"Gates in layer {layer}"
            np.put_along_axis(values, self.experts[layer], self.gates[layer], axis=1)
        ax = ax or new_axes(8, 1.5 + 0.15 * min(len(values), _MOST_LABELLED_TOKENS))
        # A first token often gives one expert a gate near 1, which would wash out all the others.
        darkest = values.max() if layer is None else np.quantile(self.gates[layer], 0.99)
        image = ax.imshow(values, cmap="Blues", vmin=0, vmax=darkest, aspect="auto")
        ax.figure.colorbar(image, ax=ax, label=unit, extend="max" if darkest < values.max() else "neither")
        ax.set(title=title, xlabel="expert", ylabel=rows)
        ax.locator_params(integer=True)
        if layer is not None and tokens <= _MOST_LABELLED_TOKENS:
            labels = [visible(token).replace(" ", "␣") for token in self.tokens]
            ax.set_yticks(range(tokens), labels, fontsize=8, parse_math=False)
        return ax


def run_trace(session: Session, ids: list[int]) -> Trace:
    config = session.config
    layers, top_k = config.routing_shape
    most_experts = max((block.experts for block in config.expert_blocks), default=0)
    shape = layers, len(ids)
    try:
        residual = np.empty((*shape, config.hidden_size), np.float32)
    except MemoryError as error:
        raise RequestError(f"the trace does not fit in memory ({error}); use a shorter prompt") from None
    experts = np.full((*shape, top_k), NO_EXPERT, np.int32)
    gates = np.zeros(experts.shape, np.float32)
    counts = np.zeros((layers, most_experts), np.int64)
    seen = [0] * layers

    def observe(layer: int, stream: Floats, chosen: Ints | None, weights: Floats | None) -> None:
        rows = slice(seen[layer], seen[layer] + len(stream))
        seen[layer], residual[layer, rows] = rows.stop, stream
        if chosen is not None:
            ranks = slice(chosen.shape[1])
            experts[layer, rows, ranks], gates[layer, rows, ranks] = chosen, weights
            counts[layer] += np.bincount(chosen.ravel(), minlength=most_experts)

    with_scratch(
        session.worker, 1, len(ids), lambda scratch: scratch.prefill(np.array([ids], np.int32), observe)
    )
    tokens = [token.decode(errors="backslashreplace") for token in decode_for_display(session.tokenizer, ids)]
    return Trace(ids, tokens, residual, experts, gates, counts)
