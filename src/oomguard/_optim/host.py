"""State tensors that live in host memory."""

from __future__ import annotations

import weakref

import torch

from oomguard._memory.device import Device


class HostTensors:
    """Moves the memory beneath a tensor, so that every reference to it follows, a running step's included."""

    def __init__(self) -> None:
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __bool__(self) -> bool:
        return bool(self._storages)

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return bool(self._storages) and tensor.layout == torch.strided and tensor.untyped_storage() in self._storages

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """Note a tensor that is in host memory already."""
        self._storages.add(tensor.untyped_storage())
        return tensor

    def evict(self, tensor: torch.Tensor, device: Device) -> None:
        tensor.data = self.adopt(device.to_host(tensor))

    def fetch(self, tensor: torch.Tensor, device: Device) -> None:
        tensor.data = device.to_device(tensor)
