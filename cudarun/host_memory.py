"""How much host memory a model may take."""

import os
import sys
from contextlib import suppress
from pathlib import Path

CGROUP_FILES = (  # the limit, the statistics and the entry for what cannot be reclaimed, in v2 and v1
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def free_host_bytes(root: Path = Path("/")) -> int:
    """The least of what the machine has, what it has free, and what this container has left."""
    limits = [sys.maxsize]
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, KeyError, ValueError):
        limits.append(_entry(root / "proc/meminfo", "MemAvailable:") * 1024)
    cgroup = root / "sys/fs/cgroup"
    for limit, statistics, used in CGROUP_FILES:
        with suppress(OSError, KeyError, ValueError):  # a limit of "max" means none
            limits.append(int((cgroup / limit).read_text()) - _entry(cgroup / statistics, used))
    return max(min(limits), 0)


def _entry(path: Path, name: str) -> int:
    return int({key: value for key, value, *_ in map(str.split, path.read_text().splitlines())}[name])
