"""bfloat16 weights and inputs."""

from cudarun.model.formats.base import SLICE_COLUMNS, TILE_ROWS, InputFormat, WeightFormat
from cudarun.model.tensors import to_float32

BF16_INPUTS = InputFormat(
    header="inputs_bf16.cuh", struct="Bf16Inputs", slice_bytes=SLICE_COLUMNS * 2, block_columns=8
)
BF16_WEIGHTS = WeightFormat(
    name="bf16",
    header="format_bf16.cuh",
    struct="Bf16Weights",
    unit_bytes=TILE_ROWS * SLICE_COLUMNS * 2,
    inputs=BF16_INPUTS,
    round=to_float32,  # the CPU runner keeps what the file holds, so that it can serve as a reference
)
