"""A real GPU, through CuPy. Importing this module does not import CuPy."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from cudarun.cuda.driver.compiler import cubin_file, nvrtc_knows, nvrtc_version
from cudarun.cuda.driver.device import Architecture, Argument, Buffer, Kernel
from cudarun.cuda.driver.launch import round_up
from cudarun.cuda.driver.libraries import driver_version, import_cuda, install_hint, version_name
from cudarun.errors import DeviceError
from cudarun.host_memory import free_host_bytes

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_OLDEST_CAPABILITY = (8, 0)
_OLDEST_DRIVER = 12000
_DRIVER_THAT_CAPTURES_OVERLAP = 12030  # before it, a graph cannot hold a programmatic dependent launch
_STAGES = 3
_STAGE_BYTES = 32 << 20
_PIECE_BYTES = 2 << 20  # what one thread copies at a time

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _reported(method: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """CuPy's CUDA errors are RuntimeErrors; ours are DeviceErrors."""

    @functools.wraps(method)
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            return method(*args, **kwargs)
        except RuntimeError as error:
            raise DeviceError(f"the GPU reported {error}") from error

    return wrapper


@_reported
def count_gpus() -> int:
    """Raises a DeviceError, with its cure, unless the driver, CuPy and NVRTC are there and fit together."""
    if (driver := driver_version()) is None:
        raise DeviceError("no NVIDIA driver was found; cudarun needs an NVIDIA GPU and its driver")
    supported = f"the NVIDIA driver supports CUDA {version_name(driver)}"
    if driver < _OLDEST_DRIVER:
        raise DeviceError(f"{supported}, and cudarun needs {version_name(_OLDEST_DRIVER)}; update the driver")
    cupy = import_cuda("cupy")
    installed = int(nvrtc_version().partition(".")[0])
    if installed > driver // 1000:
        raise DeviceError(
            f"{supported}, but the installed packages are for CUDA {installed}; update the driver, "
            f"or uninstall cupy-cuda{installed}x and {install_hint()}"
        )
    count: int = cupy.cuda.runtime.getDeviceCount()
    return count


class Gpu:
    """Implements Device on one CUDA stream."""

    @_reported
    def __init__(self, index: int = 0) -> None:
        count = count_gpus()
        self.cupy, self._driver = import_cuda("cupy"), import_cuda("cuda.bindings.driver")
        self._runtime = self.cupy.cuda.runtime
        if not 0 <= index < count:
            raise DeviceError(f"there is no GPU {index}; this process sees {count}")
        properties = self._runtime.getDeviceProperties(index)
        self.index = index
        self.name: str = properties["name"].decode()
        self.architecture = Architecture(
            capability=(properties["major"], properties["minor"]),
            multiprocessors=properties["multiProcessorCount"],
            shared_limit=properties["sharedMemPerBlockOptin"],
        )
        self._check_architecture(count)
        self._shares_host_memory = bool(properties.get("integrated"))
        self._can_overlap = (
            self.architecture.overlaps_launches and (driver_version() or 0) >= _DRIVER_THAT_CAPTURES_OVERLAP
        )
        self.activate()
        self.stream = self.cupy.cuda.Stream(non_blocking=True)
        self.stream_handle: int = self.stream.ptr
        self._pinned = self.cupy.cuda.PinnedMemoryPool()
        # Uploads pass through pinned stages, each with the event of its last copy.
        self._stages = [(self._pinned_bytes(_STAGE_BYTES), self._event()) for _ in range(_STAGES)]
        self._staged = 0
        self._copiers = ThreadPoolExecutor(8)

    def _check_architecture(self, count: int) -> None:
        if self.architecture.capability < _OLDEST_CAPABILITY:
            problem = f"{self.name} is too old; the kernels need compute capability 8.0 (Ampere)"
            for index in range(count):
                other = self._runtime.getDeviceProperties(index)
                if (other["major"], other["minor"]) >= _OLDEST_CAPABILITY:
                    raise DeviceError(
                        f"{problem}, so use device='cuda:{index}', the {other['name'].decode()}"
                    )
            raise DeviceError(problem)
        if not nvrtc_knows(self.architecture.capability):
            package = "nvidia-cuda-nvrtc" + ("-cu12" if nvrtc_version().startswith("12.") else "")
            raise DeviceError(
                f"NVRTC {nvrtc_version()} cannot compile for {self.name} ({self.architecture.target}); "
                f"run pip install --upgrade {package}"
            )

    def _pinned_bytes(self, nbytes: int) -> NDArray[np.uint8]:
        if nbytes <= _STAGE_BYTES:
            return np.frombuffer(self._pinned.malloc(max(nbytes, 1)), np.uint8, nbytes)
        cuda = self.cupy.cuda  # the pool never shrinks, so it gets no large blocks
        return np.frombuffer(cuda.PinnedMemoryPointer(cuda.PinnedMemory(nbytes), 0), np.uint8, nbytes)

    def _event(self) -> Any:
        return self.cupy.cuda.Event(disable_timing=True)

    def _queue_copy(self, destination: int, source: int, nbytes: int) -> None:
        self._runtime.memcpyAsync(destination, source, nbytes, self._runtime.memcpyDefault, self.stream.ptr)

    @_reported
    def activate(self) -> None:
        self._runtime.setDevice(self.index)

    @_reported
    def memory(self) -> tuple[int, int]:
        free, total = self._runtime.memGetInfo()
        if self._shares_host_memory:  # CUDA counts the page cache as used, though the system gives it up
            free = min(total, max(free, free_host_bytes()))
        return free, total

    @_reported
    def allocate(self, nbytes: int) -> Buffer:
        try:
            memory = self.cupy.cuda.Memory(max(nbytes, 1))  # not pooled, so that it is really freed
        except self._runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise MemoryError(f"{nbytes / 1e9:.2f} GB could not be allocated") from None
        self._runtime.memsetAsync(memory.ptr, 0, nbytes, self.stream.ptr)
        return Buffer(memory.ptr, nbytes, memory)

    @_reported
    def upload(self, destination: Buffer, *arrays: NDArray[Any]) -> None:
        assert sum(array.nbytes for array in arrays) <= destination.nbytes
        address, size = destination.address, 0
        pieces: list[NDArray[np.uint8]] = []
        for array in arrays:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            for first in range(0, len(data), _PIECE_BYTES):
                if size + _PIECE_BYTES > _STAGE_BYTES:
                    self._stage(address, pieces, size)
                    address, size, pieces = address + size, 0, []
                pieces.append(data[first : first + _PIECE_BYTES])
                size += len(pieces[-1])
        self._stage(address, pieces, size)

    def _stage(self, address: int, pieces: list[NDArray[np.uint8]], size: int) -> None:
        if self._staged + size > _STAGE_BYTES:
            self._stages[1][1].synchronize()
            self._stages, self._staged = self._stages[1:] + self._stages[:1], 0
        stage, event = self._stages[0]
        first = end = self._staged
        self._staged += round_up(size, 256)
        targets = []
        for piece in pieces:
            targets.append(stage[end : end + len(piece)])
            end += len(piece)
        list((self._copiers.map if size > _PIECE_BYTES else map)(np.copyto, targets, pieces))
        self._queue_copy(address, stage.ctypes.data + first, size)
        event.record(self.stream)

    @_reported
    def download(self, source: Buffer) -> Callable[[], NDArray[np.uint8]]:
        host, event = self._pinned_bytes(source.nbytes), self._event()
        self._queue_copy(host.ctypes.data, source.address, source.nbytes)
        event.record(self.stream)

        @_reported
        def wait() -> NDArray[np.uint8]:
            event.synchronize()
            return host.copy()

        return wait

    @_reported
    def copy(self, destination: Buffer, source: Buffer) -> None:
        self._queue_copy(destination.address, source.address, source.nbytes)

    @_reported
    def compile(self, source: str, entry: str, shared_bytes: int) -> Kernel:
        driver = self._driver
        with cubin_file(source, entry, self.architecture.target) as path:
            try:
                kernel = self.cupy.RawModule(path=str(path)).get_function(entry)
            except RuntimeError as error:
                raise DeviceError(f"{path} cannot be loaded ({error}); if it is damaged, delete it") from None
        kernel.max_dynamic_shared_size_bytes = shared_bytes
        # RawKernel.__call__ takes no launch attributes, so launches go through the driver.
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes, config.attrs = shared_bytes, [attribute]
        config.hStream = driver.CUstream(self.stream.ptr)
        function, can_overlap = driver.CUfunction(kernel.kernel.ptr), self._can_overlap
        kinds = {int: ctypes.c_int, float: ctypes.c_float}

        def launch(grid: tuple[int, int], threads: int, arguments: Sequence[Argument], overlap: bool) -> None:
            config.gridDimX, config.gridDimY = grid
            config.blockDimX, config.numAttrs = threads, int(overlap and can_overlap)
            values = tuple([a.address if type(a) is Buffer else 0 if a is None else a for a in arguments])
            types = tuple([kinds.get(type(a), ctypes.c_void_p) for a in arguments])
            (status,) = driver.cuLaunchKernelEx(config, function, (values, types), 0)
            if status != driver.CUresult.CUDA_SUCCESS:  # naming `kernel` here also keeps it loaded
                raise DeviceError(f"the GPU reported {status.name} on launching {kernel.name}")

        return launch

    @_reported
    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        try:
            self.stream.begin_capture()
            launches()
        finally:
            graph = self.stream.end_capture()
        return _reported(functools.partial(graph.launch, self.stream))

    @_reported
    def synchronize(self) -> None:
        self.stream.synchronize()
