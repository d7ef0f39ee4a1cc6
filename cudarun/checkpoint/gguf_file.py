"""Maps GGUF files, split or not.

The gguf package supplies the types and their decoders. Its reader takes many seconds over a large
vocabulary and trusts the sizes that a header claims, so the header is parsed here.
"""

import math
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType
from numpy.typing import NDArray

from cudarun.checkpoint.files import map_file
from cudarun.checkpoint.stored import StoredTensor
from cudarun.errors import CheckpointError
from cudarun.model.tensors import Q8_0

# Each is many times what the largest real model needs.
MAX_HEADER_BYTES = 128 << 20
MAX_HEADER_VALUES = 1 << 22
MAX_ENTRIES = 1 << 16  # settings, or tensors

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
_SETTING_TENSORS = ("rope_freqs.weight",)  # their values are read with the settings
_LENGTH = struct.Struct("<Q")
_SCALARS = {
    ValueType.UINT8: "B",
    ValueType.INT8: "b",
    ValueType.UINT16: "H",
    ValueType.INT16: "h",
    ValueType.UINT32: "I",
    ValueType.INT32: "i",
    ValueType.UINT64: "Q",
    ValueType.INT64: "q",
    ValueType.FLOAT32: "f",
    ValueType.FLOAT64: "d",
    ValueType.BOOL: "?",
}
_NATIVE: dict[TensorType, Any] = {
    TensorType.F32: np.float32,
    TensorType.F16: np.float16,
    TensorType.BF16: ml_dtypes.bfloat16,
    TensorType.Q8_0: Q8_0,
}


def shard_names(name: str) -> list[str]:
    """The names of all the files of a model, given any one of them."""
    match = _SHARD.fullmatch(name)
    if match is None or int(match[2]) == 0:
        return [name]
    return [f"{match[1]}-{shard + 1:05}-of-{match[2]}.gguf" for shard in range(int(match[2]))]


def read_gguf(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """The metadata, as plain Python values, and the tensors of all the shards."""
    files = [path.with_name(name) for name in shard_names(path.name)]
    tensors: dict[str, StoredTensor] = {}
    metadata, *_ = [_Parser(file).read(tensors) for file in files]
    shards, count = metadata.get("split.count") or 1, metadata.get("split.tensors.count", len(tensors))
    if (shards, count) != (len(files), len(tensors)):
        raise CheckpointError(
            f"{files[0]} declares {count} tensors in {shards} shards, but {len(tensors)} were found in "
            f"{len(files)}; keep all the shards together, named as in NAME-00001-of-00002.gguf"
        )
    return metadata, tensors


def fill_header(path: Path, fill: Callable[[int, int], None]) -> None:
    """For a file that is fetched on demand: calls `fill(start, end)` on all that opening a model reads."""
    _Parser(path, fill).read({})


class _Parser:
    """Reads one file, checking each claimed size before it is used."""

    def __init__(self, path: Path, fill: Callable[[int, int], None] | None = None) -> None:
        self.path = path
        self.fill = fill
        self.data = map_file(path)
        self.header_limit = min(len(self.data), MAX_HEADER_BYTES)
        self.position = 4
        self.values_left = MAX_HEADER_VALUES

    def read(self, tensors: dict[str, StoredTensor]) -> dict[str, Any]:
        """Adds the file's tensors to `tensors`, and returns its metadata."""
        if self.data[:4] != gguf.GGUF_MAGIC.to_bytes(4, "little"):
            raise CheckpointError(f"{self.path} is not a GGUF file; for safetensors, name the model's folder")
        version, tensor_count, setting_count = self.unpack("IQQ")
        if version not in (2, 3):
            raise CheckpointError(
                f"{self.path} has GGUF version {version}; cudarun reads little-endian 2 and 3"
            )
        if max(tensor_count, setting_count) > MAX_ENTRIES:
            raise self.damaged(f"it claims {tensor_count:,} tensors and {setting_count:,} settings")
        metadata = {self.strings(1)[0]: self.value() for _ in range(setting_count)}
        entries = [self.tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise self.damaged(f"general.alignment is {alignment!r}")
        start = end = self.position + -self.position % alignment
        for offset, name, shape, kind in sorted(entries):
            if name in tensors or start + offset < end or offset % alignment:
                raise self.damaged(f"the tensor {name} is repeated, misaligned or overlaps another")
            tensors[name] = self.tensor(name, shape, kind, start + offset)
            end = start + offset + tensors[name].array.nbytes
            if self.fill and name in _SETTING_TENSORS:
                self.fill(start + offset, end)
        return metadata

    def damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is cut short or damaged: {cause}; download it again")

    def advance(self, size: int) -> int:
        start, self.position = self.position, self.position + size
        if self.position > self.header_limit:
            raise self.damaged(f"its header claims to go on past byte {self.header_limit:,}")
        if self.fill:
            self.fill(start, self.position)
        return start

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from("<" + layout, self.data, self.advance(struct.calcsize("<" + layout)))

    def strings(self, count: int) -> list[str]:
        strings = []
        for _ in range(count):
            (size,) = _LENGTH.unpack_from(self.data, self.advance(_LENGTH.size))
            start = self.advance(size)
            strings.append(self.data[start : start + size].decode(errors="replace"))
        return strings

    def value(self) -> Any:
        (kind,) = self.unpack("I")
        is_array = kind == ValueType.ARRAY
        kind, count = self.unpack("IQ") if is_array else (kind, 1)
        self.values_left -= count
        if self.values_left < 0:
            raise self.damaged(f"its header claims more than {MAX_HEADER_VALUES:,} values")
        if kind != ValueType.STRING and kind not in _SCALARS:
            raise self.damaged(f"a setting has the unknown type {kind}")
        values = self.strings(count) if kind == ValueType.STRING else self.unpack(f"{count}{_SCALARS[kind]}")
        return list(values) if is_array else values[0]

    def tensor_entry(self) -> tuple[int, str, tuple[int, ...], int]:
        (name,), (rank,) = self.strings(1), self.unpack("I")
        if not 1 <= rank <= 4:
            raise self.damaged(f"a tensor claims {rank:,} dimensions")
        *sizes, kind, offset = self.unpack(f"{rank}QIQ")
        return offset, name, tuple(reversed(sizes)), kind

    def tensor(self, name: str, shape: tuple[int, ...], code: int, start: int) -> StoredTensor:
        try:
            kind = TensorType(code)
            block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            if kind not in _NATIVE:
                gguf.dequantize(np.zeros(block_bytes, np.uint8), kind)
        except (ValueError, NotImplementedError) as error:
            raise CheckpointError(
                f"{self.path}: the gguf package cannot decode the type of {name} ({error}); "
                "use another quantisation of the model, such as Q8_0"
            ) from error
        blocks = (*shape[:-1], shape[-1] // block_values)
        if 0 in shape or shape[-1] % block_values:
            raise self.damaged(f"the {kind.name} tensor {name} has the impossible shape {list(shape)}")
        end = start + math.prod(blocks) * block_bytes
        if end > len(self.data):
            raise self.damaged(f"the tensor {name} ends at byte {end:,} of {len(self.data):,}")
        array = np.ndarray(blocks, _NATIVE.get(kind, f"V{block_bytes}"), self.data, start)

        def decode(expert: int | None, span: slice) -> NDArray[np.float32]:
            return gguf.dequantize(array[() if expert is None else expert][span].view(np.uint8), kind)

        if kind in _NATIVE:
            return StoredTensor(self.path, shape, array)
        return StoredTensor(self.path, shape, array, decode, kind.name)
