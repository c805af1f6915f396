"""State tensors that live in host memory."""

from __future__ import annotations

import weakref

import torch

from oomguard._memory.device import Device


class HostTensors:
    """Moves the memory beneath a tensor, so that every reference to it follows, a running step's included."""

    def __init__(self, mind_views: bool = False) -> None:
        self._mind_views = mind_views  # for optimizers that may keep views of their state
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __bool__(self) -> bool:
        return bool(self._storages)

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return bool(self._storages) and tensor.layout == torch.strided and tensor.untyped_storage() in self._storages

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """Note a tensor that is in host memory already."""
        self._storages.add(tensor.untyped_storage())
        return tensor

    def evict(self, tensor: torch.Tensor, device: Device) -> bool:
        return self._move(tensor, self.adopt(device.to_host(tensor)))

    def fetch(self, tensor: torch.Tensor, device: Device) -> bool:
        return self._move(tensor, device.to_device(tensor))

    def _move(self, tensor: torch.Tensor, copy: torch.Tensor) -> bool:
        """Returns whether it moved."""
        if not self._mind_views:
            tensor.data = copy
            return True
        before, layout = weakref.ref(tensor.untyped_storage()), (tensor.storage_offset(), tensor.shape, tensor.stride())
        empty = tensor.new_tensor([])
        tensor.data = copy
        if (storage := before()) is not None:  # a view keeps the old memory, and writes to it would be lost
            tensor.data = empty.set_(storage, *layout)
        return storage is None
