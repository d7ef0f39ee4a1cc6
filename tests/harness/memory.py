"""Host memory that stands in for device memory, and notices stray accesses."""

import ctypes
import mmap
import weakref

from cudarun.cuda.driver.device import Buffer
from cudarun.errors import DeviceError

ALIGNMENT = 256
GUARD = b"\xfe\xff"  # NaN as any kind of float, yet not the all-ones poison that a kernel might copy
PAGE = mmap.PAGESIZE

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _round_up(size, unit):
    return -(-size // unit) * unit


class _Mapping:
    """A page that faults, guard bytes, the data, guard bytes up to the alignment, a page that faults."""

    def __init__(self, nbytes):
        padded = _round_up(nbytes, ALIGNMENT)
        end = PAGE + _round_up(ALIGNMENT + padded, PAGE)
        start = end - padded
        self.nbytes = nbytes
        self.pages = mmap.mmap(-1, end + PAGE, flags=mmap.MAP_PRIVATE)
        base = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        self.address = base + start
        self.guards = {"before": slice(PAGE, start), "after": slice(start + nbytes, end)}
        for guard in self.guards.values():
            self.pages[guard] = self._pattern(guard)
        if _mprotect(base, PAGE, 0) or _mprotect(base + end, PAGE, 0):
            raise MemoryError("the process has too many memory mappings")

    @staticmethod
    def _pattern(guard):
        size = guard.stop - guard.start
        return (GUARD * size)[size:]

    def damage(self):
        """Describes the guards that were written, and mends them so that each is reported once."""
        for side, guard in self.guards.items():
            if self.pages[guard] != self._pattern(guard):
                self.pages[guard] = self._pattern(guard)
                yield f"a write {side} a buffer of {self.nbytes:,} bytes"


class _Owner:
    """Its death frees an allocation."""


class Heap:
    def __init__(self, total):
        self.total = total
        self.used = 0
        self._live = set()
        self._damage = []

    def allocate(self, nbytes):
        if nbytes > self.total - self.used:
            raise MemoryError(f"{nbytes:,} bytes are needed, and {self.total - self.used:,} are free")
        mapping, owner = _Mapping(nbytes), _Owner()
        self._live.add(mapping)
        self.used += nbytes
        weakref.finalize(owner, self._free, mapping)
        return Buffer(mapping.address, nbytes, owner)

    def _free(self, mapping):
        self._live.remove(mapping)
        self.used -= mapping.nbytes
        self._damage.extend(mapping.damage())  # a finalizer cannot raise

    def check_guards(self):
        for mapping in self._live.copy():
            self._damage.extend(mapping.damage())
        damage, self._damage = self._damage, []
        if damage:
            raise DeviceError(f"guard bytes were overwritten: {'; '.join(damage)}")
