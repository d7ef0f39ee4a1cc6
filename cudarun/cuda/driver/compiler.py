"""Compiles kernels with NVRTC, and keeps the results on disk.

CuPy's own compiler cannot target sm_90a, which wgmma needs, so it is given finished cubins.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cudarun.cuda.driver.libraries import import_cuda, install_hint
from cudarun.errors import DeviceError

# Warning 177 is of an unused constant.
COMPILE_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=true", "-default-device", "--diag-suppress=177")


def nvrtc_version() -> str:
    try:
        _, major, minor = import_cuda("cuda.bindings.nvrtc").nvrtcVersion()
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"the NVRTC compiler cannot be loaded; {install_hint()}") from error
    return f"{major}.{minor}"


def nvrtc_knows(capability: tuple[int, int]) -> bool:
    major, minor = capability
    _, architectures = import_cuda("cuda.bindings.nvrtc").nvrtcGetSupportedArchs()
    return 10 * major + minor in architectures


def compile_cubin(source: str, entry: str, target: str) -> bytes:
    nvrtc = import_cuda("cuda.bindings.nvrtc")
    options = [option.encode() for option in (*COMPILE_OPTIONS, f"--gpu-architecture={target}")]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"constants", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            message = log.decode(errors="replace").strip("\0\n ")
            raise DeviceError(f"{entry}.cu does not compile for {target}:\n{message}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@contextlib.contextmanager
def cubin_file(source: str, entry: str, target: str) -> Iterator[Path]:
    """The compiled kernel: in the user's cache, or a temporary file if that cannot be written."""
    digest = hashlib.sha256(repr((source, target, COMPILE_OPTIONS, nvrtc_version())).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cudarun")
    path = folder / f"{entry}-{digest[:32]}.cubin"
    if os.path.isfile(path):
        yield path
        return
    cubin = compile_cubin(source, entry, target)
    with contextlib.ExitStack() as cleanup:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            draft = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=folder)), path.name)
            draft.write_bytes(cubin)
            draft.replace(path)  # so that no process sees half a file
        except OSError:
            path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), path.name)
            path.write_bytes(cubin)
        yield path
