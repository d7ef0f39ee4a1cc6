"""The quantised types of GGUF files, kept with no further rounding.

kernels/formats/gguf_types.cuh says what each type's bits mean. All of them multiply Q8_0's inputs.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cudarun.model.formats.base import TILE_ROWS, WeightFormat
from cudarun.model.formats.q8_0 import Q8_INPUTS, Q8_WEIGHTS
from cudarun.model.tensors import to_float32


class _Type(NamedTuple):
    slice_bytes: int  # of one row, in the file and on the GPU
    has_minimums: bool = False
    widest_group: int = 48


_TYPES = {
    "Q4_0": _Type(slice_bytes=144),
    "Q5_0": _Type(slice_bytes=176),
    "Q8_0": _Type(slice_bytes=272),
    "Q4_K": _Type(slice_bytes=144, has_minimums=True),
    "Q5_K": _Type(slice_bytes=176, has_minimums=True),
    "Q6_K": _Type(slice_bytes=210, widest_group=32),
    "IQ4_NL": _Type(slice_bytes=144),
    "IQ4_XS": _Type(slice_bytes=136),
    "MXFP4": _Type(slice_bytes=136),
}
# With the sum of each block, which a minimum multiplies.
SUMMED_INPUTS = replace(Q8_INPUTS, struct="SummedInputs", slice_bytes=Q8_INPUTS.slice_bytes + 8 * 4)


def _stored_format(*names: str) -> WeightFormat:
    """For one type, or for two that alternate row by row."""
    even, odd = _TYPES[names[0]], _TYPES[names[-1]]
    return WeightFormat(
        name="+".join(names),
        header="format_stored.cuh",
        struct=f"StoredWeights<{names[0]}, {names[-1]}>",
        unit_bytes=TILE_ROWS // 2 * (even.slice_bytes + odd.slice_bytes),
        inputs=SUMMED_INPUTS if even.has_minimums or odd.has_minimums else Q8_INPUTS,
        round=to_float32,
        keeps=names,
        unpacks=True,
        widest_group=min(even.widest_group, odd.widest_group),
        has_dp4a=True,
    )


# By GGUF type. Q8_0 has a format of its own.
STORED_FORMATS = {name: _stored_format(name) for name in _TYPES if name not in Q8_WEIGHTS.keeps}


def interleave_formats(even: WeightFormat, odd: WeightFormat) -> WeightFormat:
    """The format of a matrix whose rows come from two others in turn."""
    if even == odd:
        return even
    assert len(even.keeps) == len(odd.keeps) == 1, f"rows of {even.name} and {odd.name} cannot alternate"
    return _stored_format(*even.keeps, *odd.keeps)


def share_inputs(formats: Sequence[WeightFormat]) -> list[WeightFormat]:
    """Makes formats read the same inputs. If one needs sums, the others step over them."""
    inputs = {format.inputs for format in formats}
    if len(inputs) == 1:
        return list(formats)
    assert inputs == {Q8_INPUTS, SUMMED_INPUTS}, f"{[format.name for format in formats]} cannot share inputs"
    return [
        replace(format, struct=f"BesideMinimums<{format.struct}>", inputs=SUMMED_INPUTS)
        if format.inputs == Q8_INPUTS
        else format
        for format in formats
    ]
