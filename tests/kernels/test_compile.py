"""NVRTC builds the kernels of the 30B shape for every supported GPU, and other mixers. It needs no GPU."""

import ctypes
import functools
import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from cudarun.cuda.driver.compiler import COMPILE_OPTIONS
from cudarun.cuda.driver.device import Architecture
from cudarun.cuda.driver.launch import SHIPPED, assemble, read_sources
from cudarun.cuda.launchers.layout import struct_of
from cudarun.model.formats import WEIGHT_FORMATS
from tests.devices import H200, SHAPE_30B, RecordingDevice, record_steps

VERSIONS = (12, 13)
ARCHITECTURES = [
    Architecture((8, 0), multiprocessors=108, shared_limit=163 * 1024),
    Architecture((8, 9), multiprocessors=128, shared_limit=99 * 1024),
    H200,
    Architecture((10, 0), multiprocessors=148, shared_limit=227 * 1024),
    Architecture((12, 0), multiprocessors=170, shared_limit=99 * 1024),
]
BUILDS = [(version, architecture) for version in VERSIONS for architecture in ARCHITECTURES]
RECURRENT = {path.stem for path in SHIPPED.glob("recurrent/*.cu")}
# Without these, each architecture still has one version, and Hopper both.
SECOND_BUILDS = [
    (13, ARCHITECTURES[0]),
    (13, ARCHITECTURES[1]),
    (12, ARCHITECTURES[3]),
    (12, ARCHITECTURES[4]),
]
ENTRIES = sorted({path.stem for path in SHIPPED.glob("*/*.cu")} - RECURRENT)


@functools.cache
def load_nvrtc(version):
    found = [path for root in sys.path for path in Path(root).glob(f"nvidia/*/lib/libnvrtc.so.{version}")]
    if not found:
        pytest.skip(f"the wheel of NVRTC {version} is not installed")
    ctypes.CDLL(str(next(found[0].parent.glob(f"libnvrtc-builtins.so.{version}.*"))))
    return ctypes.CDLL(str(found[0]))


def compile_log(version, target, source):
    """Compiles to machine code, and fails with the compiler's log."""
    nvrtc, program, size = load_nvrtc(version), ctypes.c_void_p(), ctypes.c_size_t()
    flags = [*COMPILE_OPTIONS, f"-arch={target}", "--ptxas-options=-v"]
    flags.append("--no-cache")  # where there is a driver, a hit in its cache would leave the log empty
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None) == 0
    options = (ctypes.c_char_p * len(flags))(*map(str.encode, flags))
    status = nvrtc.nvrtcCompileProgram(program, len(flags), options)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, text)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    log = text.value.decode()
    assert status == 0, log
    assert not re.search("serialized|is injected", log), f"the compiler holds up a wgmma:\n{log}"
    return log


def static_shared_bytes(version, target, source):
    return shared_bytes_in(compile_log(version, target, source))


def shared_bytes_in(log):
    usage = re.search(r"Used \d+ registers(?:.* (\d+) bytes smem)?", log)
    assert usage, log
    return int(usage[1] or 0)


@functools.cache
def launched_variants(architecture):
    """By kernel and then by format: the source and dynamic shared bytes of what the launchers ask for."""
    variants = defaultdict(lambda: defaultdict(list))
    recorder = RecordingDevice(architecture)
    for weights, kv_cache in [("int8", "f16"), ("q8_0", "f16"), ("bf16", "int8")]:
        options = {"weights": weights, "kv_cache": kv_cache, "max_batch": 256, "max_context": 4096}
        record_steps(recorder, SHAPE_30B, [1, 4, 32, 256, 4096], random_weights=True, **options)
    large = RecordingDevice(architecture)
    record_steps(large, SHAPE_30B, [8192, 16384], random_weights=True, weights="int8", max_rows=16384)
    recorder.compiled |= {launch: None for launch in large.compiled if launch[1] == "router_tf32"}
    gemma = RecordingDevice(architecture)
    options = {"random_weights": True, "weights": "int8", "max_context": 2048}
    record_steps(gemma, SHAPE_30B.with_name("gemma-4-26b-a4b"), [4], **options)
    recorder.compiled |= {launch: None for launch in gemma.compiled if launch[1] == "add_post_norm"}
    sources = read_sources(None)
    tools = [("read_ceiling", {"kThreads": 256, "kThreadWords": 8}), ("softmax", {"kWarps": 8})]
    tools += [("copy_pages", {"kThreads": 256, "kThreadWords": 4}), ("place_states", {"kThreads": 256})]
    tools.append(("keep_rows", {"kThreads": 32, "kRowWords": 512}))
    for format in WEIGHT_FORMATS.values():
        for entry, own in {
            "unpack_inputs": format.inputs,
            "unpack": format,
        }.items():
            tools.append((entry, {"Format": struct_of(own), "kSlices": 8}))
        tools.append(
            ("pack_inputs", {"Inputs": struct_of(format.inputs), "kSlices": 8, "kFanOut": 1, "kWarps": 8})
        )
    for entry, constants in tools:  # no model launches these
        recorder.compile(assemble(sources, entry, constants), entry, 0)
    for source, entry, shared_bytes in sorted(recorder.compiled):
        formats = tuple(
            re.findall(
                r"^(?:using (?:Weights|Inputs|Format) = \w+;|#define INT8_CACHE .*)", source, re.MULTILINE
            )
        )
        variants[entry][formats].append((source, shared_bytes))
    return variants


@pytest.mark.parametrize(
    ("version", "architecture"),
    [pytest.param(*build, marks=[pytest.mark.slow] * (build in SECOND_BUILDS)) for build in BUILDS],
    ids=lambda value: getattr(value, "target", value),
)
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_kernel_compiles_and_its_shared_memory_fits(entry, version, architecture):
    """In each format. The builds take the variants of a kernel in turn, since all of them would be slow."""
    by_format = launched_variants(architecture)[entry]
    assert bool(by_format) == (entry != "gemm_wgmma" or architecture.has_wgmma), "is it launched?"
    for variants in by_format.values():
        source, _ = variants[BUILDS.index((version, architecture)) * len(variants) // len(BUILDS)]
        most_dynamic = max(shared_bytes for _, shared_bytes in variants)
        static = static_shared_bytes(version, architecture.target, source)
        assert static + most_dynamic <= architecture.shared_limit


@pytest.mark.parametrize(
    ("version", "architecture", "shape", "weights"),
    [(13, H200, "qwen3.5-35b-a3b", "int8"), (12, ARCHITECTURES[1], "qwen3.5-27b", "q8_0")],
    ids=["35B on sm_90a", "27B on sm_89"],
)
def test_the_mixers_of_qwen3_5_compile_and_fit_in_registers(version, architecture, shape, weights):
    """Without wgmma, prefill attention spills with heads of 128 or 256, so it is left out."""
    recorder = RecordingDevice(architecture)
    entries = [*RECURRENT, "attention_decode", *["attention_prefill"] * architecture.has_wgmma]
    record_steps(
        recorder, SHAPE_30B.parent / shape, [4], random_weights=True, weights=weights, max_context=4096
    )
    launched = {entry: (source, shared_bytes) for source, entry, shared_bytes in sorted(recorder.compiled)}
    for entry in entries:
        source, dynamic = launched[entry]
        log = compile_log(version, architecture.target, source)
        assert shared_bytes_in(log) + dynamic <= architecture.shared_limit, entry
        assert " 0 bytes stack frame" in log, log


@pytest.mark.parametrize("shape", ["gpt-oss-20b", pytest.param("gemma-4-26b-a4b", marks=pytest.mark.slow)])
def test_the_attention_of_the_windowed_families_compiles_and_fits(shape):
    recorder = RecordingDevice(H200)
    record_steps(
        recorder, SHAPE_30B.parent / shape, [4], random_weights=True, weights="int8", max_context=2048
    )
    launched = [
        launch for launch in recorder.compiled if launch[1] in ("attention_decode", "attention_prefill")
    ]
    assert len(launched) == 4, "each for the layers with a window and for those without"
    for source, entry, dynamic in launched:
        log = compile_log(13, H200.target, source)
        assert shared_bytes_in(log) + dynamic <= H200.shared_limit, entry


@pytest.mark.parametrize("version", VERSIONS)
def test_static_shared_memory_is_measured_and_a_compile_error_is_noticed(version):
    source = "__global__ void k(int* x) { __shared__ int s[300]; s[*x] = 1; __syncthreads(); *x = s[9]; }"
    assert static_shared_bytes(version, "sm_90", source) == 1200
    with pytest.raises(AssertionError, match="undefined"):
        static_shared_bytes(version, "sm_90", source.replace("= 1", "= missing"))
