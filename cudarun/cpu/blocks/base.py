"""What the blocks share: their weights, the step that they work on, a norm and a softmax."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from cudarun.model.config import Weights
from cudarun.model.tensors import TensorKey
from cudarun.protocol import Experts, Floats, Ints, RunnerOptions


@dataclass(frozen=True)
class PageRun:
    """Adjacent rows of one sequence, all of which fall in the last of `pages` and of `stripes`."""

    rows: slice
    position: int  # of the first row
    pages: Sequence[Floats]  # each one flat, with a range for every block that has reserved one
    stripes: Sequence[Floats] = ()  # likewise for windowed layers, from the first that a row sees


@dataclass(frozen=True)
class Run:
    """All the rows of one sequence in a pass."""

    rows: slice
    state: Floats  # flat, with a range for every block that has reserved one; updated in place


@dataclass
class Pass:
    """The rows of one forward pass."""

    positions: Ints
    page_runs: Sequence[PageRun]
    runs: Sequence[Run] = ()  # only if the model has a recurrent state
    routing: tuple[Ints, Floats] | None = None  # the experts and gates that the current layer chose
    experts: Experts | None = None  # that all layers chose


class Block(Protocol):
    """Made from its spec and a Builder."""

    def __call__(self, residual: Floats, rows: Pass) -> Floats:
        """What the block adds to the residual stream [rows, hidden]."""


@dataclass
class Builder:
    """Gives the blocks of each layer in turn what they are made of."""

    weights: Weights
    options: RunnerOptions
    layer: int | None = None
    page_floats: int = field(default=0, init=False)
    stripe_floats: int = field(default=0, init=False)
    window: int = field(default=0, init=False)  # the longest of any block
    state_floats: int = field(default=0, init=False)
    tensors: dict[TensorKey, Floats] = field(default_factory=dict, init=False)

    def tensor(self, name: str, expert: int | None = None) -> Floats:
        """In float32, with the rounding of its format already applied.

        An update overwrites it, so a block keeps the array itself and nothing that is derived from it.
        """
        spec = next(spec for spec in self.weights.config.tensors(self.layer) if spec.name == name)
        key = TensorKey(name, self.layer, expert)
        if spec.quantized:
            values = self.options.format_of(name, self.layer).round(self.weights.matrix(*key))
        else:
            values = self.weights.floats(name, self.layer)
        self.tensors[key] = values if values.flags.writeable else values.copy()
        return self.tensors[key]

    def norm(self, name: str) -> "Norm":
        return Norm(self.tensor(name), self.weights.config.norm_epsilon)

    def reserve_in_pages(self, floats: int) -> slice:
        """A range of every page, for what a block keeps of each position."""
        self.page_floats += floats
        return slice(self.page_floats - floats, self.page_floats)

    def reserve_in_stripes(self, floats: int, window: int) -> slice:
        """As `reserve_in_pages`, for a block whose rows see only `window` positions."""
        self.stripe_floats += floats
        self.window = max(self.window, window)
        return slice(self.stripe_floats - floats, self.stripe_floats)

    def reserve_state(self, floats: int) -> slice:
        """A range of every sequence's state, which is zeros before position 0."""
        self.state_floats += floats
        return slice(self.state_floats - floats, self.state_floats)


@dataclass(frozen=True)
class Norm:
    """RMSNorm along the last axis."""

    weights: Floats
    epsilon: float

    def __call__(self, x: Floats) -> Floats:
        root: Floats = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.epsilon)
        root[np.isinf(root)] = np.nan  # an overflow must not give zeros
        return x / root * self.weights


def softmax(x: Floats) -> Floats:
    """Along the last axis."""
    mass: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    mass /= mass.sum(axis=-1, keepdims=True)
    return mass
