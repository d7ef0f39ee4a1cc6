"""A model's weights on the device."""

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import Kernels, round_up
from cudarun.cuda.launchers.packing import MatrixShape, PackedMatrix, Packer
from cudarun.cuda.layout import Format, Heads, padded
from cudarun.model.config import ModelConfig
from cudarun.model.tensors import Weights
from cudarun.progress import tqdm

Allocate = Callable[[int], Buffer]


class Arena:
    """Hands out the parts of one allocation. Without one, it only adds up their sizes."""

    def __init__(self, buffer: Buffer | None = None) -> None:
        self._buffer = buffer or Buffer(0, 1 << 62)
        self.used = 0

    def __call__(self, nbytes: int) -> Buffer:
        part = self._buffer.part(self.used, nbytes)
        self.used += round_up(nbytes, 256)
        return part


@dataclass(frozen=True)
class Layer:
    attention_norm: Buffer
    qkv: PackedMatrix
    rope_parameters: Buffer  # as in kernels/rope.cuh
    out: PackedMatrix
    mlp_norm: Buffer
    router: Buffer | None
    gate_up: PackedMatrix
    down: PackedMatrix


def pad_columns(values: NDArray[np.float32]) -> NDArray[np.float32]:
    columns = values.shape[-1]
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, padded(columns) - columns)])


class DeviceWeights:
    """Made with a place for everything; `load` fills them."""

    def __init__(self, config: ModelConfig, heads: Heads, format: Format, allocate: Allocate) -> None:
        hidden, row_bytes = config.hidden_size, 4 * padded(config.hidden_size)

        def matrix(name: str, rows: int, columns: int, experts: int = 0) -> PackedMatrix:
            shape = MatrixShape(format, rows, columns, experts)
            return PackedMatrix(name, shape, allocate(shape.nbytes))

        def layer(sparse: bool) -> Layer:
            experts, width = (config.experts, config.expert_size) if sparse else (0, config.mlp_size)
            return Layer(
                attention_norm=allocate(row_bytes),
                qkv=matrix("qkv", heads.qkv_columns, hidden),
                rope_parameters=allocate(4 * (2 * heads.size + heads.qkv_columns)),
                out=matrix("out", hidden, heads.columns),
                mlp_norm=allocate(row_bytes),
                router=allocate(experts * row_bytes) if sparse else None,
                gate_up=matrix("experts gate_up" if sparse else "gate_up", 2 * width, hidden, experts),
                down=matrix("experts down" if sparse else "down", hidden, width, experts),
            )

        self.head = matrix("head", config.vocab_size, hidden)
        self.embedding = self.head if config.tied_head else matrix("embedding", config.vocab_size, hidden)
        self.layers = [layer(index in config.sparse_layers) for index in range(config.layers)]
        self.final_norm = allocate(row_bytes)
        self._heads = heads

    def load(self, kernels: Kernels, source: Weights) -> None:
        packer = Packer(kernels)
        packer.fill(self.embedding, [source.matrix("embedding")])
        if self.head is not self.embedding:
            packer.fill(self.head, [source.matrix("head")])
        kernels.device.upload(self.final_norm, source.floats("final_norm"))
        with ThreadPoolExecutor(8) as readers:  # other quantised types are slow to decode
            for index in tqdm(range(len(self.layers)), "Loading", unit="layer", delay=1, disable=None):
                self._load_layer(kernels, packer, readers, source, index)

    def _load_layer(
        self, kernels: Kernels, packer: Packer, readers: Executor, source: Weights, index: int
    ) -> None:
        layer, heads, upload = self.layers[index], self._heads, kernels.device.upload
        upload(layer.attention_norm, source.floats("attention_norm", index))
        mlp_norm = source.floats("mlp_norm", index)
        upload(layer.mlp_norm, mlp_norm)
        if layer.router:
            upload(layer.router, pad_columns(source.floats("router", index) * mlp_norm))
        if heads.qk_norm:
            upload(layer.rope_parameters, source.floats("q_norm", index), source.floats("k_norm", index))
        if heads.qkv_bias:
            biases = [source.floats(f"{name}_bias", index) for name in "qkv"]
            upload(layer.rope_parameters.part(8 * heads.size), *biases)

        def fill(target: PackedMatrix, name: str, offset: int = 0, stride: int = 1) -> None:
            experts = range(target.shape.experts) or [None]
            packer.fill(target, readers.map(partial(source.matrix, name, index), experts), offset, stride)

        fill(layer.qkv, "q")
        fill(layer.qkv, "k", heads.columns)
        fill(layer.qkv, "v", heads.columns + heads.kv_heads * heads.size)
        fill(layer.out, "out")
        fill(layer.gate_up, "gate", 0, 2)
        fill(layer.gate_up, "up", 1, 2)
        fill(layer.down, "down")
