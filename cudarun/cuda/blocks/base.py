"""What a block has to offer, and the Builder from which it gets its memory."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from cudarun.cuda.cache import Pages
from cudarun.cuda.driver.device import Allocate, Buffer
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.feed_forward import Hidden
from cudarun.cuda.launchers.layout import Inputs, PackedMatrix, Stack, padded
from cudarun.cuda.launchers.residual import Norm, Residual
from cudarun.cuda.launchers.routing import Routing
from cudarun.cuda.tables import Planner, Tables
from cudarun.cuda.weights import DeviceWeights, ReadFloats
from cudarun.model.config import ModelConfig
from cudarun.protocol import PAGE_TOKENS, Floats, RunnerOptions

T = TypeVar("T")
P = TypeVar("P", bound=Planner)


@dataclass(frozen=True)
class Workload:
    """The size of a step, as far as its costs depend on it."""

    rows: int
    experts: float = 0  # in use in each layer
    cached_tokens: float = 0  # that decode rows read
    prefill_context: float = 0  # the positions that a prefill row sees, on average
    sequences: int = 0  # that decode


class Cost(NamedTuple):
    """The least that a stage must do."""

    stage: str
    bytes: float  # of weights, KV cache or state
    operations: float


def matmul_cost(matrix: PackedMatrix, workload: Workload, top_k: int = 1) -> Cost:
    shape = matrix.shape
    share = workload.experts / shape.experts if shape.experts else 1
    return Cost(matrix.name, shape.nbytes * share, 2 * workload.rows * top_k * shape.rows * shape.columns)


class Mixer(Protocol):
    """Made from its spec and a Builder."""

    norm: Norm  # the kernel before it applies this

    def __call__(self, tables: Tables) -> None:
        """Reads its norm's output, and adds its result to the residual stream."""

    def costs(self, workload: Workload) -> list[Cost]: ...


class Mlp(Protocol):
    """Made from its spec and a Builder."""

    @property
    def routing(self) -> Routing | None: ...

    def __call__(self, tables: Tables, next_norm: Norm) -> None:
        """Adds its result to the residual stream, and then applies the norm of whatever follows."""

    def costs(self, workload: Workload) -> list[Cost]: ...


class Builder:
    """Gives the blocks of each layer in turn their weights, their working buffers and their state.

    Whatever a block takes here is in the memory budget, which counts it by building the model without
    memory first. So a block's constructor must not touch the device; see `constant`.
    """

    def __init__(
        self,
        config: ModelConfig,
        options: RunnerOptions,
        kernels: Kernels,
        max_rows: int,
        allocate_weights: Allocate,
        allocate_work: Allocate,
    ) -> None:
        self.config, self.options, self.kernels, self.max_rows = config, options, kernels, max_rows
        self.allocate = allocate_work
        self.layer: int | None = None
        self.weights = DeviceWeights(config, options, allocate_weights)
        self.constants: list[tuple[Buffer, Callable[[], Floats]]] = []
        self.planners: list[Planner] = []
        self.pages = Pages(
            kernels, allocate_work, options.max_batch, ceil_div(options.max_context, PAGE_TOKENS)
        )
        self._shared: dict[Hashable, Any] = {}
        residual = self.rows("residual", config.hidden_size)
        self.residual = Residual(kernels, config.hidden_size, config.norm_epsilon, residual)

    def matrix(
        self, stage: str, name: str, *, alternating_with: str | None = None, with_shared: bool = False
    ) -> PackedMatrix:
        """`with_shared` makes the shared expert's tensors one more expert of the matrix."""
        return self.weights.matrix(self.layer, stage, name, alternating_with, with_shared)

    def stack(self, stage: str, *names: str) -> Stack:
        """For `matmul_stack`. All its matrices take the same inputs, so any may stand for them."""
        return self.weights.stack(self.layer, stage, names)

    def floats(self, count: int, values: Callable[[ReadFloats], Floats]) -> Buffer:
        return self.weights.floats(self.layer, count, values)

    def norm(self, name: str, reader: PackedMatrix) -> Norm:
        """A norm of the residual stream, which writes the format that `reader` multiplies."""
        weights = self.floats(padded(self.config.hidden_size), lambda read: read(name))
        return Norm(weights, self.inputs("normalized", reader))

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Layers run one after another, so all that ask with an equal key get the same thing."""
        if key not in self._shared:
            self._shared[key] = make()
        made: T = self._shared[key]
        return made

    def rows(self, name: str, columns: int, per_row: int = 1, value_bytes: int = 4) -> Buffer:
        """Rows of floats. Each width has its own buffer, so that its padding stays zero."""
        nbytes = self.max_rows * per_row * padded(columns) * value_bytes
        return self.shared((name, columns, nbytes), lambda: self.allocate(nbytes))

    def inputs(self, name: str, reader: PackedMatrix) -> Inputs:
        """As `rows`, for the rows that `reader` multiplies."""
        format, columns, rows = reader.shape.format.inputs, reader.shape.columns, self.max_rows
        return self.shared(
            (name, format, columns, rows), lambda: Inputs.allocate(self.allocate, format, rows, columns)
        )

    def hidden(self, gate_up: PackedMatrix, down: PackedMatrix, per_row: int = 1) -> Hidden:
        key = (
            down.shape.format.inputs,
            self.max_rows * per_row,
            down.shape.columns,
            gate_up.shape.format.inputs,
        )
        return self.shared(("hidden", key), lambda: Hidden.allocate(self.allocate, *key))

    def constant(self, key: Hashable, count: int, values: Callable[[], Floats]) -> Buffer:
        """A shared table of `count` floats, which is worked out when the model loads."""

        def make() -> Buffer:
            self.constants.append((self.allocate(4 * count), values))
            return self.constants[-1][0]

        return self.shared(key, make)

    def planner(self, key: Hashable, make: Callable[[], P]) -> P:
        planner = self.shared(key, make)
        if planner not in self.planners:
            self.planners.append(planner)
        return planner
