"""Finds the kernel sources, specialises them with constants, and launches them."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from cudarun.cuda.driver.device import Argument, Buffer, Device, Kernel
from cudarun.errors import DeviceError

_PACKAGE = Path(__file__).parents[2]
SHIPPED = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"
_COMPILER_THREADS = min(os.cpu_count() or 1, 8)
_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')


@dataclass(frozen=True)
class Struct:
    """A C++ type that a kernel is specialised with, such as a weight format."""

    header: str
    name: str
    members: tuple[tuple[str, int], ...]  # constants as the host assumes them; the compiler checks


# In front of the source, kName becomes a constexpr int, NAME a macro, and a Struct a type alias.
Constants = Mapping[str, int | Struct]
_Key = tuple[object, ...]  # a kernel's name and its constants
Launch = tuple[str, Callable[[], None]]  # a stage's name, and a function that launches its kernel


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def read_sources(kernel_dir: str | None) -> dict[str, str]:
    """The shipped files by base name, with those of `kernel_dir` in their place."""
    return _read_folder(SHIPPED) | (_read_folder(Path(kernel_dir)) if kernel_dir else {})


def _read_folder(folder: Path) -> dict[str, str]:
    """Files lie in the folder or, as in a copy of kernels/, one level below. The former win."""
    paths = [path for pattern in ("[!.]*/*", "*") for path in sorted(folder.glob(pattern))]
    return {
        path.name: path.read_text(encoding="utf-8-sig", errors="replace")
        for path in paths
        if path.suffix in (".cu", ".cuh")
    }


def assemble(sources: Mapping[str, str], name: str, constants: Constants) -> str:
    """One self-contained text, so that the cache of compiled kernels notices an edited header."""
    lines = [
        f"#define {key} {int(value)}" if key.isupper() else f"constexpr int {key} = {int(value)};"
        for key, value in constants.items()
        if not isinstance(value, Struct)
    ]
    included = set()

    def include(file: str) -> None:
        included.add(file)
        lines.extend([f"// begin {file}", f'#line 1 "{file}"'])
        for number, line in enumerate(sources[file].splitlines(), 1):
            header = _INCLUDE.match(line)
            if header is None:
                lines.append("" if line.startswith("#pragma once") else line)
                continue
            if header[1] not in sources:
                raise DeviceError(f"{file}({number}): there is no kernel file {header[1]!r} to include")
            if header[1] not in included:
                include(header[1])
            lines.append(f'#line {number + 1} "{file}"')
        lines.append(f"// end {file}")

    for alias, struct in constants.items():
        if isinstance(struct, Struct):
            if struct.header not in included:
                include(struct.header)
            lines.append(f"using {alias} = {struct.name};")
            lines.extend(f"static_assert({alias}::{member} == {value});" for member, value in struct.members)
    include(f"{name}.cu")
    return "\n".join(lines) + "\n"


@dataclass
class _Recording:
    launches: list[Launch] = field(default_factory=list)
    missing: dict[_Key, tuple[str, str, int]] = field(default_factory=dict)  # the arguments of `compile`


class Kernels:
    """The kernels of one device. Each is compiled when it is first launched."""

    def __init__(self, device: Device, kernel_dir: str | None = None) -> None:
        self.device = device
        self.overlap = True  # programmatic dependent launch, where the GPU has it
        self._sources, shipped = read_sources(kernel_dir), read_sources(None)
        self.replaced = {name for name, text in shipped.items() if text != self._sources[name]}
        self._compiled: dict[_Key, Kernel] = {}
        self._recording: _Recording | None = None

    @cached_property
    def counter(self) -> Buffer:
        """An int32 with which a kernel's thread blocks can share out work. Each kernel leaves it at zero."""
        return self.device.allocate(4)

    def launch(
        self,
        name: str,
        constants: Constants,
        grid: tuple[int, int],
        threads: int,
        *arguments: Argument,
        shared_bytes: int = 0,
        overlap: bool = True,
        stage: str | None = None,
    ) -> None:
        """Runs the kernel `name` of the file `name`.cu."""
        key = (name, *constants.items())
        kernel, recording = self._compiled.get(key), self._recording
        settings = grid, threads, arguments, overlap and self.overlap
        if recording is None:
            if kernel is None:
                source = assemble(self._sources, name, constants)
                kernel = self._compiled[key] = self.device.compile(source, name, shared_bytes)
            kernel(*settings)
            return
        if kernel is None and key not in recording.missing:
            recording.missing[key] = assemble(self._sources, name, constants), name, shared_bytes
        launch = partial(kernel, *settings) if kernel else lambda: self._compiled[key](*settings)
        recording.launches.append((stage or name, launch))

    @contextmanager
    def recording(self) -> Iterator[list[Launch]]:
        """Collects the launches made inside, without running them. New kernels compile side by side."""
        recording = self._recording = _Recording()
        try:
            yield recording.launches
        finally:
            self._recording = None
        self._compile_all(recording.missing)

    def _compile_all(self, missing: Mapping[_Key, tuple[str, str, int]]) -> None:
        def compile_one(key: _Key) -> Kernel:
            return self.device.compile(*missing[key])

        with ThreadPoolExecutor(_COMPILER_THREADS, initializer=self.device.activate) as threads:
            try:
                kernels = threads.map(compile_one, missing)
            except RuntimeError:  # executors take no work once the main thread has ended
                kernels = map(compile_one, missing)
            self._compiled.update(zip(missing, kernels, strict=True))

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        def run() -> None:
            for _, launch in launches:
                launch()

        return self.device.capture(run)
