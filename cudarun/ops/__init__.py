"""The model's kernels as plain functions, on CuPy's current GPU.

They take CuPy or NumPy arrays of floats, and return CuPy arrays if they were given any. A `format`,
"int8", "q8_0" or "bf16", is `load`'s `weights`: it sets the rounding of matrices and of their inputs.
"""

from cudarun.checks import check_choice as _check_choice
from cudarun.cuda.driver.launch import read_sources as _read_sources
from cudarun.keywords import checking_keywords as _checking_keywords
from cudarun.ops.attention import decode_attention, prefill_attention, rope
from cudarun.ops.layers import moe, rms_norm, route, softmax
from cudarun.ops.matrices import Quantized, dequantize, matmul, quantize, round_activations, swiglu

__all__ = [
    "Quantized",
    "decode_attention",
    "dequantize",
    "kernel_source",
    "matmul",
    "moe",
    "prefill_attention",
    "quantize",
    "rms_norm",
    "rope",
    "round_activations",
    "route",
    "softmax",
    "swiglu",
]


@_checking_keywords()
def kernel_source(name: str) -> str:
    """The text of a shipped kernel file, such as "route.cu", to read or to edit for `kernel_dir`."""
    sources = _read_sources(None)
    return sources[_check_choice("name", name, sorted(sources))]
