"""Where a tensor that transformers names belongs in a loaded model, whatever files that came from."""

import difflib
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudarun.checkpoint import gpt_oss, hybrid_folder, hybrid_gguf, multimodal
from cudarun.checkpoint.families import FAMILIES
from cudarun.checkpoint.folder import NAMING, RECOMPUTED
from cudarun.checkpoint.hybrid import shape_without_unit_axis
from cudarun.checks import brief
from cudarun.errors import RequestError
from cudarun.model.blocks.delta_net import DeltaNetSpec
from cudarun.model.config import HEAD_NAMES, ModelConfig
from cudarun.model.tensors import TensorKey, TensorSpec

_EXPERT = re.compile(r"(?<=\.experts\.)(0|[1-9][0-9]{0,8})(?=\.)")
_LONGEST_SHOWN_NAME = 200


class Part(NamedTuple):
    """One of the model's tensors, within the named one."""

    key: TensorKey  # with the first expert, if the named tensor stacks them
    rows: slice


@dataclass(frozen=True)
class Placement:
    shape: tuple[int, ...]
    parts: list[Part]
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
        self._named: dict[str, list[tuple[int | None, TensorSpec]]] = defaultdict(list)
        for layer in (None, *range(len(config.layers))):
            for spec in config.tensors(layer):
                patterns = NAMING.patterns(spec, layer)
                if spec.name == "embedding" and config.tied_head:
                    patterns += HEAD_NAMES.transformers
                for pattern in patterns:
                    self._named[pattern].append((layer, spec))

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
        if pattern not in self._named or "{" in name:
            raise self._unknown(name, pattern, expert)
        tensors = self._named[pattern]
        layer, first = tensors[0]
        if expert is not None and expert >= first.experts:
            raise RequestError(f"{name}: this layer's experts are numbered 0 to {first.experts - 1}")
        stacked = first.experts > 0 and expert is None

        parts, rows = [], 0
        for _, spec in tensors:
            key = TensorKey(spec.name, layer, 0 if stacked else expert)
            parts.append(Part(key, slice(rows, rows + spec.shape[0])))
            rows += spec.shape[0]
        expected = (*([first.experts] if stacked else []), rows, *first.shape[1:])
        transposed = stacked and self._family.transposed_experts
        if transposed:
            expected = first.experts, first.shape[1], rows
        if shape_without_unit_axis(name, shape) != expected:
            raise RequestError(f"{name} has shape {list(shape)}, but the model's is {list(expected)}")
        reordering = (
            (1, gpt_oss.row_order(pattern, rows)) if transposed else self._reordering(first.name, layer)
        )
        return Placement(expected, parts, first.quantized, reordering, transposed)

    def floats(self, name: str, values: NDArray[Any]) -> NDArray[np.float32]:
        """A tensor that is not quantised, as runners take it. `name` is the model's own."""
        floats = np.array(values, np.float32, order="C")
        return hybrid_folder.restored(name, floats) if self._family.hybrid else floats

    def _reordering(self, name: str, layer: int | None) -> tuple[int, NDArray[np.intp]] | None:
        mixer = None if layer is None else self._config.layers[layer].mixer
        if isinstance(mixer, DeltaNetSpec) and mixer.tiled_heads:
            return hybrid_gguf.tiled_order(mixer, name)
        return None

    def _unknown(self, name: str, pattern: str, expert: int | None) -> RequestError:
        if len(name) > _LONGEST_SHOWN_NAME:
            return RequestError(f"this {self._config.family} model has no tensor {brief(name)}")
        close = difflib.get_close_matches(pattern, self._named, n=1)
        hint = f"; the nearest name is {close[0].format(expert=expert or 0)!r}" if close else ""
        return RequestError(f"this {self._config.family} model has no tensor {name!r}{hint}")
