"""The kinds of block that layers are made of. A spec gives a block's numbers and names its tensors.

cpu/blocks/ states each block's arithmetic in NumPy, and cuda/blocks/ launches it on a GPU.
"""

from typing import Protocol

from cudarun.model.tensors import TensorSpec


class BlockSpec(Protocol):
    """A frozen dataclass. Layers whose specs are equal share their working buffers."""

    def tensors(self, hidden: int) -> list[TensorSpec]:
        """All of the block's weights, in a model of this hidden size."""

    def describe(self) -> tuple[str, str]:
        """A label and a summary, for a model's display."""
