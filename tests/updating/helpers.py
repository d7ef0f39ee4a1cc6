"""Models to update, and tensors to update them with."""

import ctypes
from types import SimpleNamespace

import numpy as np
import torch

import cudarun
from tests.checkpoint.helpers import IDS, edit_tensors, read_tensors
from tests.harness import HarnessDevice
from tests.tiny import save_tiny

_CUDA = 2  # as DLPack numbers devices
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def save_old_and_new(tmp_path, family, **settings):
    """Two folders that differ in every weight. `model` has the new ones, which bf16 holds exactly."""
    old, new = tmp_path / "old", tmp_path / "new"
    model = save_tiny(old, family, **settings)
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight.copy_((weight * torch.empty_like(weight).uniform_(0.5, 1.5, generator=generator)).bfloat16())
    model.save_pretrained(new)
    return SimpleNamespace(old=old, new=new, model=model)


def copy_tensors(source, target, names):
    """Puts some of one folder's tensors in another, and returns them."""
    tensors = read_tensors(source)
    changes = {name: tensors[name] for name in names}
    edit_tensors(target, changes)
    return changes


def on_cpu(folder, **options):
    return cudarun.load(folder, device="cpu", **options)


def assert_same_logits(llm, fresh, ids=IDS):
    with fresh:
        np.testing.assert_array_equal(llm.logits(ids), fresh.logits(ids))


class OnDevice:
    """A copy of a PyTorch tensor in the test device's memory, which DLPack offers as a GPU's."""

    def __init__(self, device, tensor):
        self.device, self.streams = device, []
        self._host = tensor.detach().clone()
        self._buffer = device.allocate(tensor.nbytes)
        self.assign(tensor)

    def assign(self, tensor):
        self.device.upload(self._buffer, tensor.detach().reshape(-1).view(torch.uint8).numpy())
        if not isinstance(self.device, HarnessDevice):
            self.device.synchronize()

    def __dlpack_device__(self):
        return _CUDA, self.device.index

    def __dlpack__(self, *, stream):
        self.streams.append(stream)
        capsule = self._host.__dlpack__()
        ctypes.c_size_t.from_address(_capsule_address(capsule, b"dltensor")).value = self._buffer.address
        return capsule


def to_device(device, tensors, dtype=torch.bfloat16):
    return {name: OnDevice(device, tensor.to(dtype)) for name, tensor in tensors.items()}
