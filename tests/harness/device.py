"""The Device protocol on the CPU. Work runs at once, so an error comes from the call at fault."""

import ctypes
import struct
import threading
import weakref

import numpy as np

from cudarun.cuda.driver.device import Architecture, Buffer
from cudarun.errors import DeviceError
from tests.harness.build import load_kernel, load_launch, shared_alignment
from tests.harness.memory import Heap

STATIC_SHARED_LIMIT = 48 * 1024
GRID_LIMITS = (2**31 - 1, 65535)

_launching = threading.Lock()  # the runtime's state is global


def _encode(argument):
    """An argument's kind, as builtins.h spells it, and its eight bytes."""
    if argument is None or isinstance(argument, Buffer):
        return "p", struct.pack("Q", argument.address if argument else 0)
    if isinstance(argument, int) and -(2**31) <= argument < 2**32:
        return "i", struct.pack("q", argument)
    if isinstance(argument, float):
        return "f", struct.pack("f4x", argument)
    raise DeviceError(f"a kernel argument is a Buffer, None, a 32-bit int or a float, not {argument!r}")


class HarnessDevice:
    """With `reverse`, blocks, warps and lanes run last to first. `time_limit` is CPU seconds a launch."""

    name = "CPU harness"
    index, stream_handle = 0, 0x5EED

    def __init__(
        self,
        *,
        capability=(9, 0),
        shared_limit=227 * 1024,
        total_memory=4 << 30,
        reverse=False,
        time_limit=60.0,
    ):
        self.architecture = Architecture(capability, multiprocessors=2, shared_limit=shared_limit)
        self.reverse = reverse
        self.time_limit = time_limit
        self._heap = Heap(total_memory)
        self._recording = None

    def activate(self):
        pass

    def memory(self):
        return self._heap.total - self._heap.used, self._heap.total

    def allocate(self, nbytes):
        self._refuse_in_capture("allocate")
        return self._heap.allocate(nbytes)

    def check_guards(self):
        """Raises if anything was written beside a buffer, live or freed, since the last check."""
        self._heap.check_guards()

    def upload(self, destination, *arrays):
        self._refuse_in_capture("upload")
        data = b"".join(array.tobytes() for array in arrays)
        ctypes.memmove(destination.region(0, len(data)).address, data, len(data))

    def download(self, source):
        self._refuse_in_capture("download")
        data = np.empty(source.nbytes, np.uint8)
        ctypes.memmove(data.ctypes.data, source.address, source.nbytes)
        return lambda: data

    def copy(self, destination, source):
        operands = destination.region(0, source.nbytes).address, source.address, source.nbytes
        self._enqueue(lambda: ctypes.memmove(*operands), [destination, source])

    def compile(self, source, entry, shared_bytes):
        info = load_kernel(source, entry, self.architecture.has_wgmma)
        alignment = shared_alignment(source)
        static_bytes = info.shared_end - info.shared_begin
        if static_bytes > STATIC_SHARED_LIMIT or static_bytes + shared_bytes > self.architecture.shared_limit:
            raise DeviceError(
                f"{entry} needs {static_bytes:,} static and {shared_bytes:,} dynamic bytes of shared memory; "
                f"the limits are {STATIC_SHARED_LIMIT:,} static and {self.architecture.shared_limit:,} in all"
            )
        parameters = info.parameters.decode()

        def kernel(grid, threads, arguments, overlap):
            encoded = [_encode(argument) for argument in arguments]
            kinds = "".join(kind for kind, _ in encoded)
            words = b"".join(word for _, word in encoded)
            if kinds != parameters:
                raise DeviceError(f"{entry} takes {parameters!r}, not {kinds!r} (pointer, int, float)")
            if threads % 32 or not 0 < threads <= info.max_threads:
                raise DeviceError(
                    f"{entry} takes whole warps, up to {info.max_threads} threads, not {threads}"
                )
            if not all(0 < size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
                raise DeviceError(f"{entry} takes a grid from (1, 1) to {GRID_LIMITS}, not {grid}")

            def run():
                with _launching:
                    settings = shared_bytes, alignment, overlap, self.reverse, self.time_limit
                    error = load_launch()(info, words, *grid, threads, *settings)
                if error:
                    raise DeviceError(f"{entry}: {error.decode()}")

            self._enqueue(run, arguments)

        return kernel

    def capture(self, launches):
        self._refuse_in_capture("capture")
        self._recording = recorded = []
        try:
            launches()
        finally:
            self._recording = None

        def replay():
            for work, owners in recorded:
                if any(owner() is None for owner in owners):
                    raise DeviceError("a graph was replayed after one of its buffers had been freed")
                work()

        return replay

    def synchronize(self):
        self._refuse_in_capture("synchronize")

    def _enqueue(self, work, arguments):
        if self._recording is None:
            work()
        else:  # like a CUDA graph, a recording does not keep its buffers alive
            owners = [
                weakref.ref(item.owner) for item in arguments if isinstance(item, Buffer) and item.owner
            ]
            self._recording.append((work, owners))

    def _refuse_in_capture(self, action):
        if self._recording is not None:
            raise DeviceError(f"cannot {action} while a graph is being captured")
