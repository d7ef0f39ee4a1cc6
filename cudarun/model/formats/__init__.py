"""The formats of weights, and of the KV cache.

A weight format is a file here, a header in kernels/formats/, and an entry in the table below.
"""

from cudarun.model.formats.base import InputFormat, WeightFormat
from cudarun.model.formats.bf16 import BF16_WEIGHTS
from cudarun.model.formats.int8 import INT8_WEIGHTS
from cudarun.model.formats.q8_0 import Q8_WEIGHTS

__all__ = ["CACHE_FORMATS", "WEIGHT_FORMATS", "InputFormat", "WeightFormat"]

WEIGHT_FORMATS = {format.name: format for format in (INT8_WEIGHTS, Q8_WEIGHTS, BF16_WEIGHTS)}
CACHE_FORMATS = ("f16", "int8")
