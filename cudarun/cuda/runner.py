"""The engine's runner on a GPU: it queues steps, and collects their results."""

import contextlib
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from cudarun.cuda.budget import fit_to_memory
from cudarun.cuda.driver.device import Device
from cudarun.cuda.driver.launch import Kernels
from cudarun.cuda.graphs import Graphs
from cudarun.cuda.launchers.sampler import Requests, mark_drafts
from cudarun.cuda.model import Model
from cudarun.cuda.tables import Capacity, Planner, Tables, upload_tables
from cudarun.cuda.weight_writer import DeviceWriter
from cudarun.cuda.weights import TrackLayers
from cudarun.errors import CheckpointError, DeviceError
from cudarun.model.config import Weights
from cudarun.model.limits import MAX_GPU_HIDDEN
from cudarun.protocol import (
    PAGE_TOKENS,
    Ints,
    NoRoomError,
    Observer,
    RunnerOptions,
    Step,
    StepResult,
    longest_context,
)
from cudarun.step_costs import Speeds, StepCosts

# The first three fit an H200's decode steps in docs/performance.md. The last is an estimate of how long the
# GPU stands idle while the host reads one step's results and queues the next.
SPEEDS = Speeds(
    bytes_per_second=4.5e12, operations_per_second=4e14, layer_seconds=14e-6, draft_seconds=1.2e-3
)


class CudaRunner:
    """Implements cudarun.protocol.Runner."""

    def __init__(
        self,
        weights: Weights,
        options: RunnerOptions,
        device: Device,
        max_rows: int | None = None,
        progress: TrackLayers = iter,
    ) -> None:
        config = weights.config
        if config.hidden_size > MAX_GPU_HIDDEN:
            raise CheckpointError(
                f"hidden size is {config.hidden_size:,}; the kernels take {MAX_GPU_HIDDEN:,}"
            )
        self.device = device
        self.observer: Observer | None = None
        self.last_tables: Tables | None = None  # profiles replay the last step

        device.activate()
        kernels = Kernels(device, options.kernel_dir)
        options, largest, budget = fit_to_memory(config, options, kernels, max_rows)
        self.max_batch, self.max_rows, self.max_outputs = options.max_batch, largest.rows, largest.outputs
        self.weight_bytes, self.page_bytes, self.state_pages = budget.weights, budget.page, budget.state_pages
        self.window = budget.window
        costs = StepCosts.estimate(config, budget.weights, budget.page / PAGE_TOKENS, SPEEDS)
        self.costs = self.window.apply_to(costs) if self.window else costs
        self.max_pages = budget.count_pages(device, options)
        self._longest_context = longest_context(
            self.max_pages - self.state_pages, self.window, options.max_context
        )
        try:
            model = budget.build(device, partial(Model, config, options, kernels, largest))
            model.load(weights, progress)
        except MemoryError as error:
            raise DeviceError(f"{device.name} ran out of memory while loading: {error}") from None
        self.model = model
        self.graphs = Graphs(largest, layer_bytes=budget.weights / len(config.layers))
        self._compiled_sizes: set[tuple[int, int]] = set()
        self._in_flight: deque[Callable[[], StepResult]] = deque()
        self._unsampled: tuple[Step, Requests] | None = None  # of a step that waits for its masks

    def grow(self, pages: int) -> int:
        self.device.activate()
        return self.model.pages.grow(pages, self.max_pages)

    def free_pages(self) -> None:
        self.device.activate()
        self.device.synchronize()
        self.model.pages.free()
        self.last_tables = None

    def weight_writer(self) -> DeviceWriter:
        return DeviceWriter(self.model.kernels, self.model.weights)

    def submit(self, step: Step) -> None:
        self.device.activate()
        model = self.model
        plans = {planner: planner.plan(step) for planner in model.planners}
        try:
            for start in step.starts:
                model.sampler.start(start)
            self._make_room(plans)
        except MemoryError as error:
            raise NoRoomError(
                f"{self.device.name} is out of memory ({error}); free some, or lower max_batch"
            ) from None
        model.pages.prepare(step)

        positions = step.row_positions[step.output_rows]
        requests = model.sampler.requests(
            step.output_slots, positions, step.output_targets, step.masked_outputs
        )
        if step.decode_rows:
            mark_drafts(requests, step)
        for_graph = None if self.observer else self.graphs.capacity(step, plans)
        capacity = for_graph or Capacity.of(step, plans)
        self.last_tables = upload_tables(self.device, model.table_buffer, step, requests, plans, capacity)
        if for_graph:
            self.graphs.run(model, self.last_tables, for_graph)
        else:
            if model.last_layer and not self.observer:
                self.last_tables = replace(self.last_tables, last_rows=model.last_layer.upload_rows(step))
            self._compile_ahead(self.last_tables)
            model.forward(self.last_tables, self.observer)
        if capacity.masked:
            self._unsampled = step, requests
        else:
            self._in_flight.append(self._download(step, requests, self.last_tables))

    def sample(self, masks: Ints) -> None:
        self.device.activate()
        sampler, tables = self.model.sampler, self.last_tables
        assert tables is not None
        assert self._unsampled is not None
        (step, requests), self._unsampled = self._unsampled, None
        sampler.upload_masks(masks)
        sampler(tables.requests, tables.outputs, masked=True, drafted=tables.drafted)
        self._in_flight.append(self._download(step, requests, tables))

    def _download(self, step: Step, requests: Requests, tables: Tables) -> Callable[[], StepResult]:
        """Queues all that the step was asked to report, and returns a function that waits for it."""
        sampler = self.model.sampler
        samples = sampler.download(requests, step.keep_logits)
        add_named = sampler.report_named(requests, tables.requests)
        experts = self.model.kept_experts.download(len(step.row_slots)) if step.keep_experts else None

        def collect() -> StepResult:
            result = samples()
            if add_named:
                add_named(result)
            if experts:
                result.experts = experts()
            return result

        return collect

    def _compile_ahead(self, tables: Tables) -> None:
        """The first step of each size would otherwise compile its kernels one after another."""
        last_rows = tables.last_rows.rows if tables.last_rows else tables.rows
        size = tables.rows.capacity.bit_length(), last_rows.capacity.bit_length()
        if size not in self._compiled_sizes:
            self._compiled_sizes.add(size)
            with self.model.kernels.recording():
                self.model.forward(tables)

    def _make_room(self, plans: Mapping[Planner, Any]) -> None:
        for planner, plan in plans.items():
            if not planner.has_room(plan):
                self.device.synchronize()
                self.graphs.captured.clear()  # they hold the addresses of the old buffers
                planner.make_room(plan, self._longest_context)

    def collect(self) -> StepResult:
        self.device.activate()
        return self._in_flight.popleft()()

    def reset(self) -> None:
        self.device.activate()
        self.device.synchronize()
        self._in_flight.clear()
        self._unsampled = None

    def close(self) -> None:
        """Buffers and graphs are freed with their last reference."""
        if hasattr(self, "model"):
            with contextlib.suppress(DeviceError):
                self.reset()
            del self.model, self.graphs, self._in_flight, self.last_tables
