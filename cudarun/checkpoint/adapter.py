"""Merges a LoRA adapter into a checkpoint. Each matrix is merged when it is read, before it is quantised."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudarun.checkpoint.adapter_files import MERGE_WITH_PEFT, Adapter
from cudarun.checkpoint.families import FAMILIES
from cudarun.checkpoint.folder import NAMING
from cudarun.checkpoint.multimodal import SKIPPED_PREFIXES, text_name
from cudarun.checkpoint.weights import Checkpoint
from cudarun.errors import CheckpointError
from cudarun.model.blocks.delta_net import DeltaNetSpec
from cudarun.model.config import HEAD_NAMES, ModelConfig
from cudarun.model.formats import WeightFormat
from cudarun.model.tensors import Matrix, TensorKey, TensorSpec, to_float32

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


class _Parameter(NamedTuple):
    """A parameter of transformers' model. Its tensors lie one below the other."""

    tensors: list[TensorSpec]
    layer: int | None
    experts: range | list[int] | list[None]  # a range if it stacks them

    @property
    def shape(self) -> tuple[int, int]:
        """Of one expert."""
        return sum(_rows(tensor) for tensor in self.tensors), self.tensors[0].shape[-1]

    def pieces(self) -> Iterator[tuple[TensorKey, int, slice]]:
        """Each tensor and expert in it, with its place in the stack and its rows."""
        start = 0
        for tensor in self.tensors:
            for place, expert in enumerate(self.experts):
                yield TensorKey(tensor.name, self.layer, expert), place, slice(start, start + _rows(tensor))
            start += _rows(tensor)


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
        if parameter is None or isinstance(parameter.experts, range) or values.shape != parameter.shape:
            raise self._misfit(module, f"a weight of the shape {list(values.shape)}")
        for key, _, rows in parameter.pieces():
            self._changes[key] = replace(self._changes[key], replacement=values[rows])

    def _add(self, module: str, up: Array, down: Array) -> None:
        """The files do not say which of a module's parameters the factors belong to, but their shapes do."""
        for name, parameter in self._parameters(module).items():
            (rows, columns), count = parameter.shape, len(parameter.experts)
            rank, scale = self._adapter.rank_and_scale(module, name)
            if (up.shape, down.shape) == ((rows, rank * count), (count * rank, columns)):
                break
        else:
            raise self._misfit(module, f"factors of the shapes {list(up.shape)} and {list(down.shape)}")
        for key, place, span in parameter.pieces():
            if self._changes[key].up is not None:
                raise self._refusal(f"{module} changes a matrix that other factors change too")
            # The experts take turns in the columns of `up`, and follow each other in the rows of `down`.
            own_up, own_down = up[span, place::count], down[place * rank : (place + 1) * rank]
            self._changes[key] = replace(self._changes[key], up=own_up, down=own_down, scale=scale)

    def _parameters(self, module: str) -> dict[str, _Parameter]:
        found = self._modules.get(text_name(module), {})
        names = {tensor.name for parameter in found.values() for tensor in parameter.tensors}
        if self._config.tied_head and ("embedding" in names or f"{module}.weight" in HEAD_NAMES.transformers):
            raise self._refusal(
                f"it changes {module}, and this model's head and embedding are one matrix; untie them"
            )
        if not found:
            raise self._refusal(
                f"{module} is not a matrix of this {self._config.family} model; check that the adapter was "
                f"trained on this one, or {MERGE_WITH_PEFT}"
            )
        parameter = next(iter(found.values()))
        if isinstance(parameter.experts, range) and self._adapter.peft_version < _EXPERTS_SINCE:
            raise self._refusal(f"{module} stacks experts as PEFT did before 0.19; {MERGE_WITH_PEFT}")
        if isinstance(parameter.experts, range) and FAMILIES[self._config.family].transposed_experts:
            raise self._refusal(f"{module} has the transposed experts of gpt-oss; {MERGE_WITH_PEFT}")
        mixer = None if parameter.layer is None else self._config.layers[parameter.layer].mixer
        if isinstance(mixer, DeltaNetSpec) and mixer.tiled_heads and ".linear_attn." in module:
            raise self._refusal(
                f"a GGUF has the heads of {module} in another order; load the safetensors model"
            )
        return found

    def _misfit(self, module: str, what: str) -> CheckpointError:
        shapes = " or ".join(str(list(parameter.shape)) for parameter in self._parameters(module).values())
        return self._refusal(
            f"{module} has {what}, which does not fit the adapter's rank or this model's {shapes}; "
            "check that the adapter was trained on this model"
        )

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._adapter.file}: {reason}")


def _parameters_by_module(config: ModelConfig) -> dict[str, dict[str, _Parameter]]:
    """The model's matrices, under every name that a version of transformers gives them."""
    modules: dict[str, dict[str, _Parameter]] = defaultdict(dict)

    def add(
        name: str, tensor: TensorSpec, layer: int | None, experts: range | list[int] | list[None]
    ) -> None:
        module, _, parameter = name.rpartition(".")
        modules[module].setdefault(parameter, _Parameter([], layer, experts)).tensors.append(tensor)

    for layer in (None, *range(len(config.layers))):
        for tensor in config.tensors(layer):
            for pattern in (
                NAMING.patterns(tensor, layer) if tensor.quantized or tensor.name in _ROUTERS else ()
            ):
                if "{expert}" in pattern:
                    for expert in range(tensor.experts):
                        add(pattern.format(expert=expert), tensor, layer, [expert])
                else:
                    add(pattern, tensor, layer, range(tensor.experts) or [None])
    return modules


def _rows(tensor: TensorSpec) -> int:
    return tensor.shape[0] if len(tensor.shape) == 2 else 1
