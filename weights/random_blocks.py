"""Random blocks of GGUF's quantised types. The gguf package can decode them all, but encode only some."""

from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

# Where a block's f16 factors lie, in bytes, and their sizes: a minimum has to offset half the range.
# In other types there is one, at the start.
_FACTORS = {"Q4_1": {0: 1, 2: -7.5}, "Q4_K": {0: 1, 2: 7.5}, "Q5_K": {0: 1, 2: 15.5}, "Q6_K": {208: 1}}
_MEASURED_BLOCKS = 4096


def random_blocks(random: np.random.Generator, kind: str, shape: tuple[int, ...], std: float) -> NDArray[Any]:
    """uint8 [..., bytes of a row]. Every code and small scale can occur, and random signs make the mean 0."""
    type_code = gguf.GGMLQuantizationType[kind]
    columns, nbytes = gguf.GGML_QUANT_SIZES[type_code]
    blocks = random.integers(0, 256, (np.prod(shape) // columns, nbytes), np.uint8)

    def scale_by(sizes: NDArray[Any]) -> None:
        if kind == "MXFP4":  # its codes have signs of their own
            blocks[:, 0] = 128 + np.rint(np.log2(np.abs(sizes)))
        else:
            for offset, factor in _FACTORS.get(kind, {0: 1}).items():
                blocks[:, offset : offset + 2] = (factor * sizes).astype("<f2")[:, None].view(np.uint8)

    sizes = random.uniform(0.5, 2, len(blocks)) * random.choice([-1, 1], len(blocks))
    scale_by(sizes)
    scale_by(sizes * std / gguf.dequantize(blocks[:_MEASURED_BLOCKS], type_code).std())
    return blocks.reshape(*shape[:-1], -1)
