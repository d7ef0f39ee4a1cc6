"""The engine's runner on a GPU: memory, steps in flight, and a CUDA graph per size of step."""

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cudarun.cuda.cache import SPARE_BYTES, Pages
from cudarun.cuda.driver.device import Device
from cudarun.cuda.driver.launch import Kernels, ceil_div
from cudarun.cuda.launchers.attention import CHUNK_TOKENS, Attention, plan_attention, resident_decode_blocks
from cudarun.cuda.launchers.residual import MAX_HIDDEN, Stream
from cudarun.cuda.launchers.sampler import Sampler
from cudarun.cuda.layout import FORMATS, Heads, padded
from cudarun.cuda.model import Activations, Model
from cudarun.cuda.tables import Capacity, Tables, table_bytes, upload_tables
from cudarun.cuda.weights import Arena, DeviceWeights
from cudarun.errors import CheckpointError, DeviceError
from cudarun.model.config import rope_angles
from cudarun.model.tensors import Weights
from cudarun.protocol import PAGE_TOKENS, NoRoomError, Observer, RunnerOptions, Step, StepResult

# Python launches a layer this small more slowly than the GPU runs it, so its prefill uses graphs too.
# Larger layers mostly hide their launches, and keep tilings chosen for the exact number of rows.
_SMALL_LAYER_BYTES = 100 << 20
_MOST_GRAPHS = 128  # each takes GPU memory; beyond this, steps with prefill get no new ones


def _bucket(count: int) -> int:
    """The next of 0, 1, 2, 3, 4, 6, 8, 12, 16, 24..."""
    power = 1 << max(count - 1, 0).bit_length()
    return count if count <= 2 else power * 3 // 4 if count <= power * 3 // 4 else power


class CudaRunner:
    """Implements cudarun.protocol.Runner."""

    def __init__(
        self, weights: Weights, options: RunnerOptions, device: Device, max_rows: int = 4096
    ) -> None:
        config, format = weights.config, FORMATS[options.weights]
        if config.hidden_size > MAX_HIDDEN:
            raise CheckpointError(f"hidden size is {config.hidden_size:,}; the kernels take {MAX_HIDDEN:,}")
        int8_cache = options.kv_cache == "int8"
        heads = Heads(
            config.heads, config.kv_heads, config.head_size, int8_cache, config.qk_norm, config.qkv_bias
        )
        self.device = device
        self.max_rows = max(max_rows, options.max_batch)
        self.max_outputs = min(max(options.max_batch, 256), self.max_rows)
        self.page_bytes = config.layers * config.kv_heads * heads.tile_bytes
        self.observer: Observer | None = None
        self.use_graphs = True
        self.last_tables: Tables | None = None  # profiles replay the last step
        resident = device.multiprocessors * resident_decode_blocks(heads)
        self._most_decode_blocks = max(resident // config.kv_heads, 1)

        device.activate()
        weight_sizes, activation_sizes = Arena(), Arena()
        DeviceWeights(config, heads, format, weight_sizes)
        Activations(config, heads, format, self.max_rows, activation_sizes)
        self.weight_bytes = weight_sizes.used
        self._graphs_prefill = self.weight_bytes < config.layers * _SMALL_LAYER_BYTES
        parts = self.max_rows + 4 * options.max_batch
        floats = self.max_outputs * padded(config.vocab_size) + parts * heads.columns
        work_bytes = activation_sizes.used + 4 * (floats + options.max_context * heads.size)
        work_bytes += options.max_batch * (
            8 * config.vocab_size + options.max_context // 2
        )  # penalties, page table
        self.max_pages = self._count_pages(work_bytes, heads, options)
        longest = min(options.max_context, self.max_pages * PAGE_TOKENS)
        self._most_parts = self.max_rows + options.max_batch * ceil_div(longest, CHUNK_TOKENS)

        kernels = Kernels(device, options.kernel_dir)
        try:
            on_device = DeviceWeights(config, heads, format, Arena(device.allocate(self.weight_bytes)))
            x = Activations(
                config, heads, format, self.max_rows, Arena(device.allocate(activation_sizes.used))
            )
            pages = Pages(
                kernels, self.page_bytes, options.max_batch, ceil_div(options.max_context, PAGE_TOKENS)
            )
            table = rope_angles(
                config.rope_frequencies, np.arange(options.max_context), config.rope_magnitude
            )
            angles = device.allocate(table.nbytes)
            device.upload(angles, table)
            nothing = angles.part(0, 0)
            attention = Attention(
                *(kernels, heads, format, config.norm_epsilon, config.attention_scale, angles),
                *(pages.table, pages.pages_per_slot, x.queries, nothing, nothing),
            )
            stream = Stream(
                kernels, format, config.hidden_size, config.norm_epsilon, x.residual, x.normalized
            )
            sampler = Sampler(
                kernels, config.vocab_size, options.sampled_vocab, options.max_batch, self.max_outputs
            )
            self.model = Model(config, kernels, on_device, x, stream, attention, sampler)
            self._pages = pages
            self._make_room_for_parts(parts)
            on_device.load(kernels, weights)
        except MemoryError as error:
            raise DeviceError(f"{device.name} ran out of memory while loading: {error}") from None
        self._in_flight: deque[Callable[[], StepResult]] = deque()

    def _count_pages(self, work_bytes: int, heads: Heads, options: RunnerOptions) -> int:
        """Leaves room for attention's parts when a whole batch shares the longest context."""
        parts_bytes = options.max_batch * 4 * (heads.columns + 2 * heads.heads) * PAGE_TOKENS // CHUNK_TOKENS
        context_page = self.page_bytes + parts_bytes
        fraction, (free, total) = options.gpu_memory_fraction, self.device.memory()
        usable = min(free - SPARE_BYTES, int(fraction * total))
        needed = self.weight_bytes + work_bytes
        if needed + context_page > usable:
            raise DeviceError(
                f"the model needs {(needed + context_page) / 1e9:.1f} GB "
                f"({self.weight_bytes / 1e9:.1f} GB of weights); {self.device.name} has "
                f"{free / 1e9:.1f} GB free, of which {max(usable, 0) / 1e9:.1f} GB is usable with "
                f"gpu_memory_fraction={fraction}"
            )
        context_pages = min(ceil_div(options.max_context, PAGE_TOKENS), (usable - needed) // context_page)
        return (usable - needed - context_pages * parts_bytes) // self.page_bytes

    def _make_room_for_parts(self, parts: int) -> None:
        """Attention has a part for each chunk of each decode row, so long batches may need more."""
        self.device.synchronize()
        self._graphs: dict[tuple[Capacity, bool], Callable[[], None]] = {}
        self._parts = 0
        allocate, heads = self.device.allocate, self.model.attention.heads
        for count in (0, parts):  # the old buffers go first
            self._tables = allocate(table_bytes(self.max_rows, self.max_outputs, count))
            outputs, softmaxes = allocate(count * heads.columns * 4), allocate(count * heads.heads * 8)
            self.model.attention = replace(
                self.model.attention, part_outputs=outputs, part_softmaxes=softmaxes
            )
        self._parts = parts

    def grow(self, pages: int) -> int:
        self.device.activate()
        return self._pages.grow(pages, self.max_pages)

    def submit(self, step: Step) -> None:
        self.device.activate()
        model = self.model
        plan = plan_attention(model.attention.heads, step.row_slots, step.row_positions)
        try:
            for start in step.starts:
                model.sampler.start(start)
            if plan.parts > self._parts:
                self._make_room_for_parts(min(plan.parts * 9 // 8, self._most_parts))
        except MemoryError as error:
            raise NoRoomError(
                f"{self.device.name} is out of memory ({error}); free some, or lower max_batch"
            ) from None
        for source, destination in step.page_copies:
            self._pages.copy(source, destination)
        if step.page_table:
            self._pages.assign(step.page_table)

        positions = step.row_positions[step.output_rows]
        requests = model.sampler.requests(step.output_slots, positions, step.output_targets)
        blocks = min(len(plan.decode_items), self._most_decode_blocks)
        exact = Capacity(len(step.row_slots), len(step.output_rows), blocks, len(plan.prefill_items))
        rounded = self._graph_capacity(exact, plan.needs_merge)
        tables = upload_tables(self.device, self._tables, step, plan, requests, rounded or exact)
        self.last_tables = tables
        if rounded and (graph := self._graph(rounded, tables)):
            graph()
        else:
            model.forward(tables, self.observer)
        self._in_flight.append(model.sampler.download(requests, step.keep_logits))

    def _graph_capacity(self, exact: Capacity, needs_merge: bool) -> Capacity | None:
        """A step's sizes, rounded up so that few graphs serve all steps. None if it gets no graph."""
        decodes = not exact.prefill_items and exact.outputs == exact.rows
        if not self.use_graphs or self.observer or not (decodes or self._graphs_prefill):
            return None
        rows = min(_bucket(exact.rows), self.max_rows)
        outputs = min(_bucket(exact.outputs), self.max_outputs)
        most = self._most_decode_blocks
        blocks = next(size for size in (0, min(4 * outputs, most), most) if size >= exact.decode_blocks)
        items = next(size for size in (0, rows // 8, rows) if size >= exact.prefill_items)
        rounded = Capacity(rows, outputs, blocks, items)
        has_room = (rounded, needs_merge) in self._graphs or len(self._graphs) < _MOST_GRAPHS
        return rounded if decodes or has_room else None

    def _graph(self, capacity: Capacity, tables: Tables) -> Callable[[], None] | None:
        key, kernels = (capacity, tables.attention.needs_merge), self.model.kernels
        if key not in self._graphs:
            with kernels.recording() as launches:
                self.model.forward(tables)
            # Another thread that synchronises the whole GPU spoils a capture. The next step tries again.
            with contextlib.suppress(DeviceError):
                self._graphs[key] = kernels.graph(launches)
        return self._graphs.get(key)

    def collect(self) -> StepResult:
        self.device.activate()
        return self._in_flight.popleft()()

    def reset(self) -> None:
        self.device.activate()
        self.device.synchronize()
        self._in_flight.clear()

    def close(self) -> None:
        """Buffers and graphs are freed with their last reference."""
        if hasattr(self, "model"):
            with contextlib.suppress(DeviceError):
                self.reset()
            del self.model, self._pages, self._graphs, self._tables, self._in_flight, self.last_tables
