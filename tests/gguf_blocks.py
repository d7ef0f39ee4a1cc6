"""Random blocks of GGUF's quantised types. The gguf package can decode them all, but encode only some."""

import gguf
import numpy as np

from cudarun.model.tensors import Q8_0

# Where a block's f16 factors lie, in bytes, and their sizes: a minimum has to offset half the range.
_FACTORS = {"Q4_1": {0: 1, 2: -7.5}, "Q4_K": {0: 1, 2: 7.5}, "Q5_K": {0: 1, 2: 15.5}, "Q6_K": {208: 1}}


def random_blocks(rng, kind, shape, spread=1.0):
    """uint8 [..., bytes of a row], in which every code and every small scale can occur."""
    columns, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // columns, nbytes), np.uint8)
    rows = blocks.reshape(*shape[:-1], -1)

    def scale_by(sizes):
        if kind == "MXFP4":
            blocks[..., 0] = 128 + np.rint(np.log2(np.abs(sizes)))
        else:
            for offset, factor in _FACTORS.get(kind, {0: 1}).items():
                blocks[..., offset : offset + 2] = (factor * sizes).astype("<f2")[..., None].view(np.uint8)

    sizes = rng.uniform(0.5, 2, blocks.shape[:-1]) * rng.choice([-1, 1], blocks.shape[:-1])
    scale_by(sizes)
    scale_by(sizes * spread / decode(kind, rows).std())
    return rows


def decode(kind, rows):
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])


def as_stored(kind, rows):
    """As a checkpoint gives them."""
    _, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return rows.view(Q8_0 if kind == "Q8_0" else f"V{nbytes}")
