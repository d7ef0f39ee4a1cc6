"""All that the engine knows of a runner."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cudarun.dlpack import Reader, Tensor
from cudarun.errors import DeviceError
from cudarun.model.formats import WEIGHT_FORMATS, WeightFormat
from cudarun.model.tensors import TensorKey
from cudarun.sampling import MAX_TOP_LOGPROBS as MAX_TOP_LOGPROBS
from cudarun.sampling import Sampling
from cudarun.step_costs import StepCosts

PAGE_TOKENS = 64
MAX_STEPS_IN_FLIGHT = 2
GREEDY_BELOW = 1e-5  # a lower temperature takes the best token
LAST_SAMPLE = -1  # as a row's token: the token that its slot sampled last
SAMPLE = -1  # as an output's target: draw a token
NO_EXPERT = -1  # as the choice of a dense layer
MASK_WORD_BITS = 32

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Experts = NDArray[np.int16]  # [rows, layers, top_k], the best first
# Takes a layer's index, the residual stream after it [rows, hidden], and for a sparse layer the experts
# and their gates [rows, top_k], best first.
Observer = Callable[[int, Floats, Ints | None, Floats | None], None]


def mask_words(sampled_vocab: int) -> int:
    """The length of a mask, in which bit t % 32 of word t // 32 allows token t. It has a bit to spare."""
    return sampled_vocab // MASK_WORD_BITS + 1


def max_decode_rows(max_batch: int) -> int:
    """In one step. Even a small batch leaves room for drafts."""
    return max(max_batch, 32)


@dataclass(frozen=True)
class Window:
    """Of the layers that see only the latest positions.

    Together they keep each PAGE_TOKENS positions in a stripe: a few pages, apart from the other layers' page.
    """

    tokens: int  # the most positions that a row sees in any of them, its own included
    stripe_pages: int
    in_every_layer: bool  # then there are only stripes, and `Step.page_table` stays empty

    def first_page(self, position: int) -> int:
        """The index of the first stripe that a row at this position sees."""
        return max(position - self.tokens + 1, 0) // PAGE_TOKENS

    @property
    def most_stripes(self) -> int:
        """That one row sees."""
        return -(-(self.tokens - 1) // PAGE_TOKENS) + 1

    @property
    def pages_to_grow(self) -> int:
        """For PAGE_TOKENS more positions, in all layers."""
        return self.stripe_pages + (not self.in_every_layer)

    def apply_to(self, costs: StepCosts) -> StepCosts:
        """`costs` are for a model that reads one page for each PAGE_TOKENS positions."""
        return replace(
            costs,
            per_position=0.0 if self.in_every_layer else costs.per_position,
            window=self.tokens,
            per_position_in_window=costs.per_position * self.stripe_pages,
        )


def longest_context(pages: int, window: Window | None, max_context: int) -> int:
    """The most tokens of one sequence that so many pages hold, up to `max_context`."""
    if window:
        stripes = pages // window.pages_to_grow
        if stripes < window.most_stripes:
            pages = stripes
        elif window.in_every_layer:
            return max_context
        else:
            pages -= window.most_stripes * window.stripe_pages
    return min(pages * PAGE_TOKENS, max_context)


class NoRoomError(DeviceError):
    """A step needed memory that is not free. Nothing of it ran, and the runner is still usable."""


@dataclass(frozen=True)
class RunnerOptions:
    """The load-time settings of a runner, already validated."""

    max_context: int
    max_batch: int  # slots are numbered from 0 to max_batch - 1
    sampled_vocab: int  # ids from here on are never sampled
    weights: str = "q8_0"
    kv_cache: str = "f16"
    gpu_memory_fraction: float = 0.9
    kernel_dir: str | None = None
    # By name and layer, the matrices that keep their GGUF type. `weights` is the format of the others.
    stored: Mapping[tuple[str, int | None], WeightFormat] = field(default_factory=dict)

    def format_of(self, name: str, layer: int | None) -> WeightFormat:
        """The format of one matrix. Runners ask for each, and assume nothing about the others."""
        return self.stored.get((name, layer), WEIGHT_FORMATS[self.weights])

    def window_of(self, tokens: int | None) -> int | None:
        """A layer's window, unless no sequence can be longer."""
        return tokens if tokens and tokens < self.max_context else None


@dataclass(frozen=True)
class SlotStart:
    """Gives a slot to a new or resumed sequence."""

    slot: int
    sampling: Sampling
    seed: int  # this sequence's own, below 2**64
    prompt: Ints  # with `generated`, what the penalties count
    generated: Ints


@dataclass
class Step:
    """One forward pass. Its fields take effect in their order.

    A slot's rows are adjacent, at consecutive positions. Every earlier position that a row attends
    to was written by an earlier step, or by its own slot's rows in this one. A step has at least one
    row, and may have no outputs. Several outputs may share a row.

    A slot samples once, or else at each of its rows, in adjacent outputs. All its rows but the first then
    hold drafts. It keeps a sample only if each draft up to that row equals the sample before it; the result
    of any other output means nothing. Penalties count the drafts up to a row as if they had been sampled.

    Recurrent layers also keep a state for each slot, in pages of its own. A slot's rows go on from the
    position that its state has reached, or begin at position 0, where the state counts as zeros. Copying
    a state's pages, one for one, copies the state. Copies happen in order, so one may read another's result.

    A slot's rows read only the stripes that their windows reach; any earlier one may have a new owner. A
    slot has at most `Window.most_stripes`, and as many more as `Runner.max_rows` positions take.
    """

    starts: list[SlotStart]
    page_copies: list[tuple[int, int]]  # (source page, destination page)
    page_table: list[tuple[int, int, int]]  # (slot, position // PAGE_TOKENS, page)
    row_slots: Ints
    row_positions: Ints
    row_tokens: Ints  # a token id, or LAST_SAMPLE
    output_rows: Ints
    output_slots: Ints  # whose settings apply (top_logprobs too), and who keeps the sample
    output_targets: Ints  # a token id to score, or SAMPLE
    keep_logits: bool = False
    masked_outputs: Sequence[int] = ()  # those that draw under a mask, which `Runner.sample` brings
    states: Sequence[tuple[int, Sequence[int]]] = ()  # (slot, its state's pages); set with `page_table`
    stripes: Sequence[tuple[int, int, Sequence[int]]] = ()  # as `page_table`, with a stripe's pages; likewise
    # A row that is alone in its slot is a decode row, and so are the first this many: short runs, such as
    # drafts, deep in their sequences. It covers all drafts. The two kinds together are at most
    # `max_decode_rows`.
    decode_rows: int = 0
    keep_experts: bool = False


@dataclass
class StepResult:
    """One entry per output of the step."""

    tokens: Ints  # the sample or the target; always a valid id
    logprobs: NDArray[np.float32]  # from the raw logits; NaN if any of them is not finite
    # By output index, where the slot's settings ask for the best tokens or name some; the likeliest first.
    top_logprobs: dict[int, dict[int, float]] = field(default_factory=dict)
    logits: NDArray[np.float32] | None = None  # [outputs, vocabulary], if the step kept them
    experts: Experts | None = None  # likewise, for every row


class WeightWriter(Protocol):
    """Overwrites a runner's weights, with the result of loading the new ones."""

    reader: Reader | None  # of tensors on the runner's GPU, if it has one

    def to_host(self, tensor: Tensor) -> NDArray[Any]: ...

    def write_matrix(self, key: TensorKey, tensor: Tensor, rows: slice) -> None:
        """Quantises `rows` of a matrix, or of each in a stack of experts, of which `key` names the first."""

    def write_floats(self, key: TensorKey, values: Floats) -> None:
        """The writer may keep `values`."""

    def writing(self) -> AbstractContextManager[None]:
        """Tensors are viewed and written only inside this. By its end, they have been read."""

    def close(self) -> None:
        """Frees the memory that writing took."""


class Runner(Protocol):
    """Runs steps in the order of submission. One thread at a time may call it, not always the same."""

    max_batch: int  # that of its options, or as many recurrent states as its memory could hold
    max_rows: int  # per step; at least max_batch
    max_outputs: int  # per step; at least max_batch
    page_bytes: int
    max_pages: int  # the most that `grow` may be asked for
    state_pages: int  # that one sequence's recurrent state takes; 0 if the model has none
    window: Window | None  # if the model has windowed layers; it then has no recurrent ones
    costs: StepCosts

    def grow(self, pages: int) -> int:
        """Tries to make pages 0 to `pages` - 1 usable, and returns how many are.

        That may be more, since memory comes in slabs, or fewer if memory ran out.
        """

    def free_pages(self) -> None:
        """Gives back the memory of all pages, while no step is uncollected. `grow` starts again from none."""

    def weight_writer(self) -> WeightWriter:
        """For use while no step is uncollected. What the pages hold is then out of date."""

    def submit(self, step: Step) -> None:
        """Starts a step without waiting for it. At most MAX_STEPS_IN_FLIGHT are uncollected.

        A step with masked outputs stops at its logits, and `sample` must come before the next `submit`.
        Earlier steps may be collected in between, since the masks depend on their tokens.
        """

    def sample(self, masks: Ints) -> None:
        """Starts the rest of the last step, with a row of `masks` for each of its masked outputs.

        Each mask allows at least one token that can be drawn. Masks do not change logprobs.
        """

    def collect(self) -> StepResult:
        """Waits for the oldest uncollected step."""

    def reset(self) -> None:
        """Waits for and forgets every uncollected step, even one whose submit was interrupted."""

    def close(self) -> None:
        """Frees the runner's memory."""
