"""Builds the runtime and the kernels with g++, into a cache that processes can share."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

from cudarun.errors import DeviceError

HERE = Path(__file__).parent
COMMON_FLAGS = (
    "-std=c++17 -shared -fPIC -pipe -march=native -fvisibility=hidden -fno-plt -ffp-contract=off "
    "-fno-strict-aliasing -fwrapv -fsigned-char -fno-math-errno -fno-exceptions -fno-stack-protector "
    "-fcf-protection=none -fno-asynchronous-unwind-tables"
)
RUNTIME_FLAGS = "-O3 -fno-semantic-interposition -fno-trapping-math -DHARNESS_HAS_WGMMA=1 -lrt"
KERNEL_FLAGS = (
    "-O1 -fwhole-program -nostdlib -fsanitize=alignment,bounds -fno-sanitize-recover=all "
    "-Werror=return-type -Wno-narrowing -fmax-errors=5"
)
PTX_HEADER = re.compile(r"^// begin (ptx\w*)\.cuh$.*?^// end \1\.cuh$", re.MULTILINE | re.DOTALL)
TWINS = {"ptx": "runtime.h", "ptx_barriers": "ptx_barriers.h", "ptx_hopper": "ptx_hopper.h"}


class KernelInfo(ctypes.Structure):
    """The start of `harness::Kernel`."""

    _fields_ = (
        ("parameters", ctypes.c_char_p),
        ("max_threads", ctypes.c_int),
        ("shared_begin", ctypes.c_size_t),
        ("shared_end", ctypes.c_size_t),
    )


def _gxx(source, *flags):
    command = ["g++", *COMMON_FLAGS.split(), f"-I{HERE}", "-x", "c++", "-", "-x", "none", *flags]
    try:
        result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise DeviceError("without a GPU the kernel tests need g++; install it") from None
    if result.returncode:
        raise DeviceError(f"g++ failed:\n{result.stderr}")
    return result.stdout


@functools.cache
def _cache_folder():
    """A folder for this harness, compiler and processor; the predefined macros tell the last two."""
    sources = [path.read_text() for path in sorted(HERE.iterdir()) if path.suffix in (".h", ".cpp")]
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = (
        root / "cudarun-harness" / _digest(COMMON_FLAGS, *sources, *sorted(_gxx("", "-E", "-dM").split("\n")))
    )
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _digest(*texts):
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:32]


def _build(source, *flags):
    library = _cache_folder() / f"{_digest(source, *flags)}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch, library.name)
            _gxx(source, *flags, "-o", str(built))
            built.replace(library)
    return str(library)


def _runtime_path():
    return _build('#include "runtime.cpp"', *RUNTIME_FLAGS.split())


@functools.cache
def load_launch():
    """The `launch` function of runtime.cpp."""
    launch = ctypes.CDLL(_runtime_path()).launch
    launch.argtypes = [
        ctypes.POINTER(KernelInfo),
        ctypes.c_char_p,
        *[ctypes.c_int] * 5,
        *[ctypes.c_bool] * 2,
        ctypes.c_double,
    ]
    launch.restype = ctypes.c_char_p
    return launch


def _with_twins(source):
    """Replaces the outermost ptx headers, keeping line numbers. Their twins nest as they do."""
    return PTX_HEADER.sub(lambda found: f'#include "{TWINS[found[1]]}"' + "\n" * found[0].count("\n"), source)


def shared_alignment(source):
    """Of the kernel's dynamic shared memory."""
    return 1024 if "aligned_shared" in _with_twins(source) else 16


def load_kernel(source, entry, has_wgmma):
    """Builds `entry` with the twins in the place of the ptx headers."""
    source = _with_twins(source)
    bounds = re.search(rf"__launch_bounds__\(([^{{}};]*?)\)\s*(?:void\s+)?{entry}\s*\(", source)
    described = f"{entry}, {bounds[1]}" if bounds else entry
    text = f"""#include "builtins.h"
#line 1 "{entry}"
{source}
extern "C" [[gnu::visibility("default"), gnu::externally_visible]]
constexpr harness::Kernel harness_kernel = harness::describe<{entry}>({described});
"""
    target = f"-DHARNESS_HAS_WGMMA={int(has_wgmma)}"
    library = ctypes.CDLL(_build(text, *KERNEL_FLAGS.split(), target, _runtime_path()))
    return KernelInfo.in_dll(library, "harness_kernel")
