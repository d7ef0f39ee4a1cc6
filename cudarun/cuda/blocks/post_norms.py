"""The norms that follow both blocks of a layer in Gemma.

A matmul cannot normalise its result, so it stores it. The kernel that normalises the residual stream for
the next block then does the rest, and these norms cost no launch of their own in a dense layer.
"""

from collections.abc import Sequence

import numpy as np

from cudarun.cuda.blocks.base import Builder
from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.launchers.layout import Rows, padded
from cudarun.cuda.launchers.matmul import Epilogue
from cudarun.cuda.launchers.residual import Mixture, Norm, PostNorm
from cudarun.cuda.weights import pad_columns


def destination(builder: Builder, post_norm: bool) -> tuple[Buffer, Epilogue]:
    """Where a block's last matmul puts its result, and how."""
    if post_norm:
        return builder.rows("block result", builder.config.hidden_size), Epilogue.STORE
    return builder.residual.buffer, Epilogue.ACCUMULATE


class PostNorms:
    """Belongs to the MLP, which thereby also ends the mixer before it."""

    def __init__(self, builder: Builder, branch_norms: Sequence[str] = ()) -> None:
        self._residual, (result, _) = builder.residual, destination(builder, post_norm=True)
        scale = builder.floats(1, lambda read: read("layer_scale")) if builder.config.layer_scales else None
        self._of_mixer = PostNorm(result, _weights(builder, ["attention_post_norm"]))
        self._of_mlp = PostNorm(result, _weights(builder, ["mlp_post_norm", *branch_norms]), scale)

    def end_mixer(self, mlp_norm: Norm, rows: Rows) -> None:
        self._residual.add_post_norm(self._of_mixer, mlp_norm, rows)

    def end_mlp(self, next_norm: Norm, rows: Rows, beside: Mixture | None = None) -> None:
        self._residual.add_post_norm(self._of_mlp, next_norm, rows, beside)


def _weights(builder: Builder, names: Sequence[str]) -> Buffer:
    count = len(names) * padded(builder.config.hidden_size)
    return builder.floats(count, lambda read: pad_columns(np.stack([read(name) for name in names])))
