"""The launchers of the kernels that work on the residual stream: the embedding and the norms."""

from dataclasses import dataclass

from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import Constants, Kernels
from cudarun.cuda.launchers.layout import WARP_LANES, Inputs, PackedMatrix, Rows, slices, struct_of


@dataclass(frozen=True)
class Norm:
    """An RMSNorm, and where its rows go."""

    weights: Buffer  # float32 [padded(hidden)]
    output: Inputs


@dataclass(frozen=True)
class Mixture:
    """The outputs of each row's experts, which have yet to join the residual stream."""

    outputs: Buffer  # [rows, top_k, padded(hidden)]
    gates: Buffer | None  # float32 [rows, top_k]. `add_post_norm` also takes outputs that are mixed already.
    top_k: int
    scale: float
    bf16: bool = False  # otherwise the outputs are float32


@dataclass(frozen=True)
class PostNorm:
    """A block's result, which is normalised before it joins the residual stream. See add_post_norm.cu."""

    result: Buffer  # float32 [rows, padded(hidden)]
    weights: Buffer
    layer_scale: Buffer | None = None


@dataclass(frozen=True)
class Residual:
    """The residual stream. Its kernels give each row a thread block, and each slice a warp."""

    kernels: Kernels
    hidden: int
    epsilon: float
    buffer: Buffer  # float32 [rows, padded(hidden)]

    @property
    def threads(self) -> int:
        return WARP_LANES * slices(self.hidden)

    def constants(self, norm: Norm) -> Constants:
        """What norm.cuh needs."""
        return {
            "Inputs": struct_of(norm.output.format),
            "kHidden": self.hidden,
            "kSlices": slices(self.hidden),
        }

    def embed(
        self, table: PackedMatrix, tokens: Buffer, slots: Buffer, last: Buffer, rows: Rows, scale: float
    ) -> None:
        # Without overlap: later kernels read the step's tables before they wait.
        self.kernels.launch(
            "embed",
            {
                "Weights": struct_of(table.shape.format),
                "kHidden": self.hidden,
                "kSlices": slices(self.hidden),
            },
            (rows.capacity, 1),
            self.threads,
            *(self.buffer, table.buffer, tokens, slots, last, rows.count, float(scale)),
            overlap=False,
        )

    def keep(self, kept: Buffer, rows: Rows) -> None:
        """Moves the rows that `kept` lists, in rising order, to the start of the stream."""
        # Without overlap: decode attention reads the cache before it waits, and it has just been written.
        self.kernels.launch(
            "keep_rows",
            {"kThreads": WARP_LANES, "kRowWords": 2 * self.threads},
            (2 * slices(self.hidden), 1),
            WARP_LANES,
            *(self.buffer, kept, rows.count),
            overlap=False,
        )

    def normalize(
        self, norm: Norm, rows: Rows, *, adding: Mixture | None = None, source_rows: Buffer | None = None
    ) -> None:
        """Either adds a mixture to the stream first, or may gather the rows that `source_rows` lists."""
        outputs, gates, scale = (adding.outputs, adding.gates, adding.scale) if adding else (None, None, 0)
        self.kernels.launch(
            "add_norm",
            {**self.constants(norm), **_mixture_constants(adding)},
            (rows.capacity, 1),
            self.threads,
            *(norm.output.buffer, self.buffer, norm.weights, outputs, gates, source_rows, rows.count),
            *(float(scale), float(self.epsilon)),
        )

    def add_post_norm(self, post: PostNorm, norm: Norm, rows: Rows, beside: Mixture | None = None) -> None:
        """Adds a block's result to the stream, with that of the experts `beside` it, and applies `norm`."""
        self.kernels.launch(
            "add_post_norm",
            {**self.constants(norm), **_mixture_constants(beside)},
            (rows.capacity, 1),
            self.threads,
            *(norm.output.buffer, self.buffer, norm.weights, post.result, post.weights, post.layer_scale),
            *((beside.outputs, beside.gates) if beside else (None, None)),
            *(rows.count, float(self.epsilon)),
        )


def _mixture_constants(mixture: Mixture | None) -> Constants:
    """What mixture.cuh needs."""
    return {"kTopK": mixture.top_k if mixture else 0, "kBf16Outputs": bool(mixture and mixture.bf16)}
