"""Writes new weights over a model's own, so that captured graphs stay valid."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from cudarun.cuda.driver.launch import Kernels
from cudarun.cuda.driver.libraries import keeping_current_gpu
from cudarun.cuda.launchers.packing import Packer, memory_of
from cudarun.cuda.weights import DeviceWeights
from cudarun.dlpack import GpuTensor, Reader, Tensor
from cudarun.errors import DeviceError
from cudarun.model.tensors import TensorKey
from cudarun.protocol import Floats


class DeviceWriter:
    """Implements WeightWriter. Outside `writing`, the thread stays on the GPU that it was using."""

    def __init__(self, kernels: Kernels, weights: DeviceWeights) -> None:
        self._device, self._weights, self._packer = kernels.device, weights, Packer(kernels)
        self.reader: Reader | None = Reader(self._device.index, self._device.stream_handle)

    def to_host(self, tensor: Tensor) -> NDArray[Any]:
        if not isinstance(tensor, GpuTensor):
            return tensor
        return self._device.download(memory_of(tensor))().view(tensor.dtype).reshape(tensor.shape)

    def write_matrix(self, key: TensorKey, tensor: Tensor, rows: slice) -> None:
        target, offset, stride, first_expert = self._weights.place_of(key)
        if isinstance(tensor, GpuTensor):
            self._packer.fill_from_device(target, tensor, rows, offset, stride, first_expert)
        else:
            matrices = tensor.reshape(-1, *tensor.shape[-2:])[:, rows]
            self._packer.fill(target, matrices, offset, stride, first_expert)

    def write_floats(self, key: TensorKey, values: Floats) -> None:
        self._weights.replace_floats(self._device, key, values)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """PyTorch, too, exports a tensor only from the current GPU."""
        with keeping_current_gpu():
            self._device.activate()
            try:
                yield
            except MemoryError as error:
                raise DeviceError(f"no memory is left to update the weights ({error}); free some") from None
            finally:
                self._device.synchronize()

    def close(self) -> None:
        del self._packer  # a traceback may keep this writer, and must not keep the staging buffer
