"""Rotary position embeddings."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class Rope:
    # Radians per position for each pair of dimensions that turns, with any scaling applied.
    frequencies: tuple[float, ...]
    magnitude: float = 1.0  # multiplies cos and sin (YaRN)

    def angles(self, positions: ArrayLike) -> NDArray[np.float32]:
        """[positions, pairs, (cos, sin)]. The angle is rounded to float32, as in transformers."""
        angles = np.outer(np.asarray(positions, np.float32), np.asarray(self.frequencies, np.float32))
        waves: NDArray[np.float32] = np.stack([np.cos(angles), np.sin(angles)], -1)
        return waves * np.float32(self.magnitude)
