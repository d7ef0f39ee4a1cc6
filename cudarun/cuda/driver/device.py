"""What the launchers need of a GPU. `gpu.py` provides it with CuPy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Buffer:
    """A range of device memory. It lives as long as any buffer that shares its owner."""

    address: int
    nbytes: int
    owner: object = None

    def region(self, offset: int, nbytes: int | None = None) -> "Buffer":
        nbytes = self.nbytes - offset if nbytes is None else nbytes
        assert 0 <= offset <= offset + nbytes <= self.nbytes
        return Buffer(self.address + offset, nbytes, self.owner)


Allocate = Callable[[int], Buffer]


@dataclass(frozen=True)
class Architecture:
    """What the choice of a kernel depends on."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_limit: int  # bytes of shared memory that one thread block can have

    @property
    def has_wgmma(self) -> bool:
        """Hopper has it, and no GPU before or after."""
        return self.capability == (9, 0)

    @property
    def overlaps_launches(self) -> bool:
        return self.capability >= (9, 0)

    @property
    def target(self) -> str:
        """As the compiler names it."""
        return "sm_{}{}".format(*self.capability) + ("a" if self.has_wgmma else "")


# As kernel parameters: a pointer, a null pointer, an int and a float.
Argument = Buffer | None | int | float


class Kernel(Protocol):
    def __call__(
        self, grid: tuple[int, int], threads: int, arguments: Sequence[Argument], overlap: bool
    ) -> None:
        """Launches. With `overlap`, the kernel may start before the previous one has ended."""


class Device(Protocol):
    """One in-order queue of work on one GPU."""

    name: str
    architecture: Architecture
    index: int  # CUDA's number for the GPU
    stream_handle: int  # of the queue, for another library to order its work before

    def activate(self) -> None:
        """Makes this the calling thread's device."""

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""

    def allocate(self, nbytes: int) -> Buffer:
        """Zeroed memory, aligned to 256 bytes. Raises MemoryError if there is not enough."""

    def upload(self, destination: Buffer, *arrays: NDArray[Any]) -> None:
        """Queues a copy of the arrays' bytes, end to end. The caller may change them at once."""

    def download(self, source: Buffer) -> Callable[[], NDArray[np.uint8]]:
        """Queues a copy to the host, and returns a function that waits for the bytes."""

    def copy(self, destination: Buffer, source: Buffer) -> None:
        """Queues a copy of all of `source`."""

    def compile(self, source: str, entry: str, shared_bytes: int) -> Kernel:
        """Builds the `extern "C"` kernel `entry`, with that much dynamic shared memory."""

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Records the launches without running them, and returns a function that replays them."""

    def synchronize(self) -> None:
        """Waits for all queued work."""
