"""Writes new weights into the arrays that the blocks hold."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudarun.dlpack import Reader, Tensor
from cudarun.model.tensors import TensorKey
from cudarun.protocol import Floats, RunnerOptions


@dataclass
class HostWriter:
    """Implements WeightWriter."""

    tensors: Mapping[TensorKey, Floats]
    options: RunnerOptions
    reader: Reader | None = None

    def to_host(self, tensor: Tensor) -> NDArray[Any]:
        assert isinstance(tensor, np.ndarray)
        return tensor

    def write_matrix(self, key: TensorKey, tensor: Tensor, rows: slice) -> None:
        format = self.options.format_of(key.name, key.layer)
        for index, matrix in enumerate(self.to_host(tensor).reshape(-1, *tensor.shape[-2:])):
            target = key if key.expert is None else key._replace(expert=key.expert + index)
            self.tensors[target][:] = format.round(np.ascontiguousarray(matrix[rows]))

    def write_floats(self, key: TensorKey, values: Floats) -> None:
        self.tensors[key][:] = values

    def writing(self) -> AbstractContextManager[None]:
        """Every write has ended when it returns."""
        return nullcontext()

    def close(self) -> None:
        """It holds no memory of its own."""
