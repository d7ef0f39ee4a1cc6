"""Where a tensor that transformers names belongs in a loaded model, whatever files that came from."""

import difflib
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudarun.checkpoint import gpt_oss, hybrid_folder, multimodal
from cudarun.checkpoint.families import FAMILIES
from cudarun.checkpoint.folder import RECOMPUTED
from cudarun.checkpoint.hybrid import shape_without_unit_axis
from cudarun.checkpoint.parameters import TensorRows, parameters_by_name
from cudarun.checks import brief
from cudarun.errors import RequestError
from cudarun.model.config import ModelConfig

_EXPERT = re.compile(r"(?<=\.experts\.)(0|[1-9][0-9]{0,8})(?=\.)")
_LONGEST_SHOWN_NAME = 200


@dataclass(frozen=True)
class Placement:
    shape: tuple[int, ...]
    parts: list[TensorRows]  # with the keys of the first expert, if the named tensor stacks them
    quantized: bool
    # An axis along which the model has another order, and the index that each of its places takes.
    reordering: tuple[int, NDArray[np.intp]] | None
    transposed: bool = False  # its matrices are [columns, rows]; `reordering` applies once they are not

    @property
    def is_rearranged(self) -> bool:
        return self.transposed or self.reordering is not None

    def arrange(self, values: NDArray[Any]) -> NDArray[Any]:
        """In the model's order."""
        values = values.reshape(self.shape)
        values = values.swapaxes(1, 2) if self.transposed else values
        if self.reordering:
            axis, order = self.reordering
            values = values.take(order, axis)
        return np.ascontiguousarray(values)


class Places:
    """Knows every name that a checkpoint of this model may use, in any of the layouts of its experts."""

    def __init__(self, config: ModelConfig) -> None:
        self._config, self._family = config, FAMILIES[config.family]
        self._parameters = parameters_by_name(config)

    def passes_over(self, name: str) -> bool:
        """Whether loading, too, would leave this tensor out."""
        return name.endswith(RECOMPUTED) or (
            self._family.multimodal and name.startswith(multimodal.SKIPPED_PREFIXES)
        )

    def find(self, name: str, shape: tuple[int, ...]) -> Placement:
        """Raises a RequestError unless the model has a tensor of this name and shape."""
        pattern = name if name.startswith(("model.", "lm_head.")) else f"model.{name}"
        if self._family.multimodal:
            pattern = multimodal.text_name(pattern)
        expert = None
        if match := _EXPERT.search(pattern):
            expert, pattern = int(match[0]), f"{pattern[: match.start()]}{{expert}}{pattern[match.end() :]}"
        if pattern not in self._parameters or "{" in name:
            raise self._unknown(name, pattern, expert)
        parameter = self._parameters[pattern]._replace(expert=expert)
        first, stacked = parameter.tensors[0], parameter.stacked_experts
        if expert is not None and expert >= first.experts:
            raise RequestError(f"{name}: this layer's experts are numbered 0 to {first.experts - 1}")

        expected = (stacked, *parameter.shape) if stacked else parameter.shape
        reordering = parameter.head_order(self._config)
        transposed = stacked > 0 and self._family.transposed_experts
        if transposed:
            rows, columns = parameter.shape
            expected, reordering = (stacked, columns, rows), (1, gpt_oss.row_order(pattern, rows))
        if shape_without_unit_axis(name, shape) != expected:
            raise RequestError(f"{name} has shape {list(shape)}, but the model's is {list(expected)}")
        return Placement(expected, parameter.rows_by_tensor(), first.quantized, reordering, transposed)

    def floats(self, name: str, values: NDArray[Any]) -> NDArray[np.float32]:
        """A tensor that is not quantised, as runners take it. `name` is the model's own."""
        floats = np.array(values, np.float32, order="C")
        return hybrid_folder.restored(name, floats) if self._family.hybrid else floats

    def _unknown(self, name: str, pattern: str, expert: int | None) -> RequestError:
        if len(name) > _LONGEST_SHOWN_NAME:
            return RequestError(f"this {self._config.family} model has no tensor {brief(name)}")
        close = difflib.get_close_matches(pattern, self._parameters, n=1)
        hint = f"; the nearest name is {close[0].format(expert=expert or 0)!r}" if close else ""
        return RequestError(f"this {self._config.family} model has no tensor {name!r}{hint}")
