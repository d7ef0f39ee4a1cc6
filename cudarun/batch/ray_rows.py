"""Spreads the lines of a batch over Ray workers."""

import contextlib
import itertools
import json
import logging
import tempfile
import warnings
from collections.abc import Generator, Iterator
from typing import IO, Any

from cudarun.batch.lines import Line
from cudarun.batch.ray_cluster import connected
from cudarun.batch.ray_worker import Columns, RayWorker
from cudarun.batch.rows import RowSettings, make_rows
from cudarun.errors import CudarunError, DeviceError, RequestError

_CHUNK_LINES_PER_SLOT = 8  # a worker takes up to this many lines at a time, times max_batch
_CHUNK_BYTES = 32 << 20
_RETRIES = 8  # of a chunk whose worker died; Ray's own default is for ever


def rows_from_workers(
    lines: Iterator[Line], workers: int, address: str | None, keywords: dict[str, Any], settings: RowSettings
) -> Generator[str, None, None]:
    """As `make_rows`, with the keywords of `load`. Only this machine needs the input, which Ray passes on."""
    with connected(address, workers) as ray, tempfile.NamedTemporaryFile(prefix="cudarun-") as spool:
        device = _choose_device(
            keywords.get("device", "auto"), workers, ray.cluster_resources(), may_grow=address is not None
        )
        try:
            spans = _spool(spool, lines, workers, _CHUNK_LINES_PER_SLOT * keywords.get("max_batch", 256))
        except OSError as error:
            with contextlib.suppress(OSError):  # closing tries the write again
                spool.close()
            raise CudarunError(
                f"the input cannot be copied to {tempfile.gettempdir()} ({error.strerror}); "
                "free space there, or set TMPDIR"
            ) from None
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # `connected` checks the version
        here = {f"node:{ray.util.get_node_ip_address()}": 0.01}
        dataset = (
            ray.data.from_items(spans, override_num_blocks=len(spans))
            .map(
                _read_chunk,
                fn_args=[spool.name],
                num_cpus=0,
                resources=here,
                compute=ray.data.TaskPoolStrategy(size=1),
            )
            .map_batches(
                _ChunkWorker,
                fn_constructor_kwargs=keywords | {"device": device},
                fn_constructor_args=[settings],
                batch_size=1,
                compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1),
                max_task_retries=_RETRIES,
                **{"num_cpus" if device == "cpu" else "num_gpus": 1},
            )
        )
        try:
            for chunk in dataset.iter_batches(batch_size=None, prefetch_batches=0):
                for rows, failure in zip(chunk["rows"], chunk["failure"], strict=True):
                    if failure:
                        raise CudarunError(f"a worker failed: {failure}")
                    yield from rows.splitlines()
        except ray.exceptions.RayError as error:
            raise CudarunError(f"Ray failed; run the same command to resume ({error})") from None


class _ChunkWorker(RayWorker):
    def __init__(self, settings: RowSettings, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._settings = settings

    def __call__(self, batch: Columns) -> dict[str, Any]:
        """Lines and rows travel as text, which no column type can alter."""
        lines = (Line(*json.loads(line)) for chunk in batch["lines"] for line in chunk.splitlines())
        try:
            return {"rows": ["\n".join(make_rows(self._session, self._settings, lines))], "failure": [""]}
        except CudarunError as error:
            return {"rows": [""], "failure": [str(error)]}


def _choose_device(device: str, workers: int, resources: dict[str, float], *, may_grow: bool) -> str:
    """Ray waits until it has room for the workers. A cluster may add nodes, but a private Ray never will."""
    if device not in ("auto", "cuda", "cpu"):
        raise RequestError(
            "with --workers, --device is auto, cuda or cpu; CUDA_VISIBLE_DEVICES picks the GPUs"
        )
    if device == "auto" and not resources.get("GPU") and not may_grow:
        warnings.warn("running on the CPU, slowly (--device cpu hides this): Ray has no GPU", stacklevel=1)
        device = "cpu"
    kind = "CPU" if device == "cpu" else "GPU"
    if (found := int(resources.get(kind, 0))) < workers:
        shortage = f"each worker needs a {kind} and Ray has {found}"
        if not may_grow:
            raise DeviceError(f"{shortage}; lower --workers from {workers}")
        warnings.warn(
            f"{shortage}, so the job waits for the cluster to grow to {workers}; "
            f"if it cannot, lower --workers{' or pass --device cpu' if kind == 'GPU' else ''}",
            stacklevel=1,
        )
    return "cpu" if device == "cpu" else "cuda"


def _spool(spool: IO[bytes], lines: Iterator[Line], workers: int, most: int) -> list[dict[str, int]]:
    """Writes the lines, and returns the byte spans of chunks small enough that every worker gets one."""
    count = 0
    for line in lines:
        spool.write(f"{json.dumps(line)}\n".encode())
        count += 1
    spool.seek(0)
    ends, size = [0], min(most, -(-count // workers))
    while True:
        end = ends[-1]
        for data in itertools.islice(spool, size):
            end += len(data)
            if end - ends[-1] >= _CHUNK_BYTES:
                break
        if end == ends[-1]:
            return [{"start": start, "end": end} for start, end in itertools.pairwise(ends)]
        ends.append(end)


def _read_chunk(span: dict[str, int], path: str) -> dict[str, str]:
    with open(path, "rb") as file:
        file.seek(span["start"])
        return {"lines": file.read(span["end"] - span["start"]).decode()}
