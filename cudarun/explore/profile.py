"""Where a decode step's time goes."""

import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cudarun.checks import check_integer
from cudarun.cuda.runner import CudaRunner
from cudarun.cuda.timing import ExpertCounter, read_ceiling, stage_bytes, time_stages
from cudarun.display.plots import new_axes
from cudarun.display.tables import Cells, html_table, text_table
from cudarun.errors import DeviceError
from cudarun.explore.scratch import Scratch, with_scratch
from cudarun.keywords import checking_keywords
from cudarun.session import Session

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Stage:
    """A kernel's launches in one step, over all layers."""

    launches: int
    seconds: float
    bytes: float  # of weights or KV cache that it must read, or of states read and written; otherwise 0


@dataclass(frozen=True, repr=False)
class Profile:
    """One decode step of B sequences, each after `context` random tokens."""

    B: int
    context: int
    device: str
    ceiling: float  # bytes a second for a kernel that only reads
    step: Stage  # the whole, as one graph
    stages: dict[str, Stage]  # each timed alone, in the order of the forward pass
    experts_touched: list[int]  # in each layer that has experts

    def __repr__(self) -> str:
        return text_table(self._title(), self._cells(), numeric=True) + "\n" + self._footnote()

    def _repr_html_(self) -> str:
        return html_table(self._title(), self._cells(), numeric=True) + f"<p>{self._footnote()}</p>"

    def _title(self) -> str:
        speed = f"{self.step.seconds * 1e3:,.2f} ms a step, {self.B / self.step.seconds:,.0f} tokens/s"
        return f"B={self.B}, context {self.context:,} on {self.device}: {speed}"

    def _footnote(self) -> str:
        note, touched = f"Read ceiling: {self.ceiling / 1e9:,.0f} GB/s.", self.experts_touched
        if touched:
            note += f" Experts touched: {statistics.mean(touched):.1f} a layer; {touched[-1]} in the stages."
        return note

    def _cells(self) -> Cells:
        total = sum(stage.seconds for stage in self.stages.values())
        rows = [["stage", "launches", "µs", "of time", "MB read", "GB/s", "of ceiling"]]
        for name, stage in [*self.stages.items(), ("whole step", self.step)]:
            share = "" if stage is self.step else f"{stage.seconds / total:.0%}"
            rate = stage.bytes / stage.seconds
            reads = [f"{stage.bytes / 1e6:,.1f}", f"{rate / 1e9:,.0f}", f"{rate / self.ceiling:.0%}"]
            times = [f"{stage.launches:,}", f"{stage.seconds * 1e6:,.1f}", share]
            rows.append([name, *times, *(reads if stage.bytes else [""] * len(reads))])
        return rows

    @checking_keywords()
    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Each stage's time as a bar. A thinner bar shows how long its bytes take at the read ceiling."""
        ax = ax or new_axes(8, 1.2 + 0.28 * len(self.stages))
        names, stages = list(self.stages), self.stages.values()
        times = [stage.seconds * 1e6 for stage in stages]
        bars = ax.barh(names, times, 0.8, color="#9ecae1", label="measured")
        least = [stage.bytes / self.ceiling * 1e6 for stage in stages]
        ax.barh(names, least, 0.3, color="#08519c", label="its bytes at the read ceiling")
        ax.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
        ax.set(xlabel="µs a step", ylim=(len(names) - 0.4, -0.6), xlim=(0, 1.12 * max(*times, *least)))
        ax.set_title(self._title(), fontsize=10)
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(frameon=False, loc="best")
        return ax


def run_profile(session: Session, B: int, context: int) -> Profile:
    B = check_integer("B", B, 1, session.options.max_batch)
    context = check_integer("context", context, 1, session.context - 1)
    runner = session.runner
    if not isinstance(runner, CudaRunner):
        raise DeviceError(
            "profile times CUDA kernels, and this model is on the CPU; load it with device='cuda'"
        )
    experts = ExpertCounter()

    def measure(scratch: Scratch) -> Profile:
        model, rng = runner.model, np.random.default_rng(0)
        scratch.prefill(rng.integers(model.config.vocab_size, size=(B, context), dtype=np.int32))
        tokens = rng.integers(model.config.vocab_size, size=B, dtype=np.int32)
        scratch.decode(tokens, context, experts)
        scratch.decode(tokens, context)  # unobserved, the step has the shapes of its graph
        assert runner.last_tables is not None
        whole, times = time_stages(model, runner.last_tables)

        cached = B * (context + 1)
        sizes = stage_bytes(model, experts.last, cached, B)
        stages = {
            name: Stage(time.launches, time.seconds, sizes.get(name, 0)) for name, time in times.items()
        }
        total = sum(stage_bytes(model, experts.mean, cached, B).values())
        step = Stage(sum(time.launches for time in times.values()), whole, total)
        ceiling = read_ceiling(model.kernels)
        return Profile(B, context, runner.device.name, ceiling, step, stages, experts.touched)

    return with_scratch(session.worker, B, context + 1, measure)
