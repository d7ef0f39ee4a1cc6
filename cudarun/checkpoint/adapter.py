"""Merges a LoRA adapter into a checkpoint. Each matrix is merged when it is read, before it is quantised."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudarun.checkpoint.adapter_files import MERGE_WITH_PEFT, Adapter
from cudarun.checkpoint.families import FAMILIES
from cudarun.checkpoint.multimodal import SKIPPED_PREFIXES, text_name
from cudarun.checkpoint.parameters import Parameter, parameters_by_name
from cudarun.checkpoint.weights import Checkpoint
from cudarun.errors import CheckpointError
from cudarun.model.config import ModelConfig
from cudarun.model.formats import WeightFormat
from cudarun.model.tensors import Matrix, TensorKey, to_float32

# PEFT wraps a module once for each parameter that it adapts, and calls what it has wrapped base_layer.
_TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<wrapper>(?P<module>.{1,256}?)(?:\.base_layer)*)"
    r"\.(?P<role>lora_[AB]\.weight|lora_embedding_[AB]|weight)"
)
_ROUTERS = ("router", "shared_router")
_EXPERTS_SINCE = (0, 19)  # earlier versions of PEFT transpose the factors of stacked experts
_CHUNK_VALUES = 1 << 18

Array = NDArray[Any]


@dataclass(frozen=True)
class _Change:
    """The matrix, or else its replacement, gains scale * up @ down."""

    replacement: Array | None = None
    up: Array | None = None
    down: Array | None = None
    scale: float = 1.0

    def apply(self, original: Matrix) -> Matrix:
        base = original if self.replacement is None else self.replacement
        if self.up is None or self.down is None:
            return base
        # BLAS sums in an order that depends on the machine. In float64, that all but never shows in float32.
        up, down = self.up.astype(np.float64) * self.scale, self.down.astype(np.float64)
        values = np.array(to_float32(base)).reshape(len(up), -1)
        step = max(1, _CHUNK_VALUES // values.shape[1])
        for first in range(0, len(up), step):
            values[first : first + step] += up[first : first + step] @ down
        return values


@dataclass(frozen=True)
class _AdaptedCheckpoint(Checkpoint):
    changes: Mapping[TensorKey, _Change] = field(default_factory=dict, repr=False)

    @property
    def stored_formats(self) -> dict[tuple[str, int | None], WeightFormat]:
        """A matrix that changes cannot keep the blocks of its file."""
        changed = {(key.name, key.layer) for key in self.changes}
        return {key: format for key, format in super().stored_formats.items() if key not in changed}

    def matrix(
        self, name: str, layer: int | None = None, expert: int | None = None, as_stored: bool = False
    ) -> Matrix:
        original = super().matrix(name, layer, expert, as_stored)
        change = self.changes.get(TensorKey(name, layer, expert))
        return change.apply(original) if change else original


def with_adapter(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Every name and shape is checked here."""
    changes = _Matching(checkpoint.config, adapter).changes()
    own = {each.name: getattr(checkpoint, each.name) for each in fields(checkpoint)}
    return _AdaptedCheckpoint(**own, changes=changes)


class _Matching:
    """Finds the place of each of an adapter's tensors."""

    def __init__(self, config: ModelConfig, adapter: Adapter) -> None:
        self._config, self._adapter = config, adapter
        self._modules = _parameters_by_module(config)
        self._changes: dict[TensorKey, _Change] = defaultdict(_Change)

    def changes(self) -> dict[TensorKey, _Change]:
        wrappers: dict[tuple[str, str], dict[str, Array]] = defaultdict(dict)
        for name, tensor in self._adapter.tensors.items():
            if not (match := _TENSOR_NAME.fullmatch(name)):
                raise self._refusal(f"the tensor {name} is no part of plain LoRA; {MERGE_WITH_PEFT}")
            if match["module"].startswith(SKIPPED_PREFIXES):
                continue
            if tensor.array.itemsize == 1 or not np.isfinite(tensor.array).all():
                raise self._refusal(f"{name} must hold finite floats of 16 or 32 bits")
            if match["role"] == "weight":
                self._replace(match["module"], tensor.array)
            else:
                wrappers[match["module"], match["wrapper"]][match["role"]] = tensor.array
        for (module, _), factors in wrappers.items():
            match factors:
                case {"lora_A.weight": down, "lora_B.weight": up} if len(factors) == 2:
                    self._add(module, up, down)
                case {"lora_embedding_A": up, "lora_embedding_B": down} if len(factors) == 2:
                    self._add(module, up.T, down.T)
                case _:
                    raise self._refusal(f"{module} has {' and '.join(factors)}, and needs one A and one B")
        if not self._changes:
            raise self._refusal("it has no tensor that changes this model")
        return dict(self._changes)

    def _replace(self, module: str, values: Array) -> None:
        """PEFT saves a whole matrix for modules_to_save, and beside the factors of an embedding or a head."""
        parameter = self._parameters(module).get("weight")
        if parameter is None or parameter.stacked_experts or values.shape != _matrix_shape(parameter):
            raise self._misfit(module, f"a weight of the shape {list(values.shape)}")
        for key, rows in parameter.rows_by_tensor():
            self._changes[key] = replace(self._changes[key], replacement=values[rows])

    def _add(self, module: str, up: Array, down: Array) -> None:
        """The files do not say which of a module's parameters the factors belong to, but their shapes do."""
        for name, parameter in self._parameters(module).items():
            (rows, columns), count = _matrix_shape(parameter), parameter.stacked_experts or 1
            rank, scale = self._adapter.rank_and_scale(module, name)
            if (up.shape, down.shape) == ((rows, rank * count), (count * rank, columns)):
                break
        else:
            raise self._misfit(module, f"factors of the shapes {list(up.shape)} and {list(down.shape)}")
        for place in range(count):
            # The experts take turns in the columns of `up`, and follow each other in the rows of `down`.
            own_up, own_down = up[:, place::count], down[place * rank : (place + 1) * rank]
            for key, span in parameter.rows_by_tensor(place):
                if self._changes[key].up is not None:
                    raise self._refusal(f"{module} changes a matrix that other factors change too")
                self._changes[key] = replace(self._changes[key], up=own_up[span], down=own_down, scale=scale)

    def _parameters(self, module: str) -> dict[str, Parameter]:
        """Raises unless an adapter can change this module."""
        found = self._modules.get(text_name(module))
        if not found:
            raise self._refusal(
                f"{module} is not a matrix of this {self._config.family} model; check that the adapter was "
                f"trained on this one, or {MERGE_WITH_PEFT}"
            )
        parameter = next(iter(found.values()))
        if self._config.tied_head and parameter.tensors[0].name == "embedding":
            raise self._refusal(
                f"it changes {module}, and this model's head and embedding are one matrix; untie them"
            )
        if parameter.stacked_experts and self._adapter.peft_version < _EXPERTS_SINCE:
            raise self._refusal(f"{module} stacks experts as PEFT did before 0.19; {MERGE_WITH_PEFT}")
        if parameter.stacked_experts and FAMILIES[self._config.family].transposed_experts:
            raise self._refusal(f"{module} has the transposed experts of gpt-oss; {MERGE_WITH_PEFT}")
        if parameter.head_order(self._config):
            raise self._refusal(
                f"a GGUF has the heads of {module} in another order; load the safetensors model"
            )
        return found

    def _misfit(self, module: str, what: str) -> CheckpointError:
        shapes = " or ".join(str(list(_matrix_shape(each))) for each in self._parameters(module).values())
        return self._refusal(
            f"{module} has {what}, which does not fit the adapter's rank or this model's {shapes}; "
            "check that the adapter was trained on this model"
        )

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._adapter.file}: {reason}")


def _parameters_by_module(config: ModelConfig) -> dict[str, dict[str, Parameter]]:
    """The model's matrices, by the name of their module and then by their own."""
    modules: dict[str, dict[str, Parameter]] = defaultdict(dict)
    for pattern, parameter in parameters_by_name(config).items():
        tensor = parameter.tensors[0]
        if tensor.quantized or tensor.name in _ROUTERS:
            for expert in range(tensor.experts) if "{expert}" in pattern else [None]:
                module, _, name = pattern.format(expert=expert).rpartition(".")
                modules[module][name] = parameter._replace(expert=expert)
    return modules


def _matrix_shape(parameter: Parameter) -> tuple[int, ...]:
    """The router of a shared expert is a vector in the model, and a matrix of one row to PEFT."""
    return parameter.shape if len(parameter.shape) == 2 else (1, *parameter.shape)
