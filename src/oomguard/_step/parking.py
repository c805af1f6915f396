"""Keep saved activations in host memory until backward needs them."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd.graph import Node

from oomguard._internals.autograd import repack_saved, storage_id, walk
from oomguard._internals.dispatch import version
from oomguard._memory.device import Device

_SMALLEST = 256  # bytes; less is not worth a copy


class Parked:
    def __init__(self, tensor: torch.Tensor, device: Device, earlier: Parked | None) -> None:
        self.host, self.device = device.set_aside(tensor), device
        self.source = weakref.ref(tensor.untyped_storage())
        self.earlier = weakref.ref(earlier) if earlier else lambda: None
        self.arriving: Callable[[], list[torch.Tensor]] | None = None

    def fetch(self) -> torch.Tensor:
        arriving, self.arriving = self.arriving, None
        tensor = arriving()[0] if arriving else self.device.to_device(self.host)
        # Backward goes in the reverse order of saving, so this one is next.
        earlier, self.earlier = self.earlier(), lambda: None
        if earlier is not None and earlier.arriving is None:
            earlier.arriving = self.device.prefetch([earlier.host])
        return tensor


class Parking:
    """Saved-tensor hooks that move the first `budget` bytes to the host."""

    def __init__(self, device: Device, weights: Iterable[torch.Tensor], budget: float, overlap: bool = False) -> None:
        self.device, self.overlap = device, overlap
        available = device.host_available()
        self.budget = budget if available is None else min(budget, available)
        self.weights = {storage_id(weight) for weight in weights}
        self.parked: weakref.WeakValueDictionary[Any, Parked] = weakref.WeakValueDictionary()
        self.latest: Callable[[], Parked | None] = lambda: None
        self.moved = self.offered = 0

    def pack(self, tensor: torch.Tensor) -> Parked | torch.Tensor:
        storage = storage_id(tensor)
        plain = storage and storage not in self.weights and not tensor.is_nested and self.device.holds(tensor)
        # The test on its storage leaves out expanded tensors, and weights that FSDP has freed.
        if not plain or not _SMALLEST <= tensor.nbytes <= tensor.untyped_storage().nbytes():
            return _as_it_is(tensor)
        key = (storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, version(tensor))
        parked = self.parked.get(key)
        if parked is not None and parked.source() is not None:
            return parked
        self.offered += tensor.nbytes
        if self.moved >= self.budget:
            return _as_it_is(tensor)
        self.moved += tensor.nbytes
        parked = self.parked[key] = Parked(tensor, self.device, self.latest() if self.overlap else None)
        self.latest = weakref.ref(parked)
        return parked

    @staticmethod
    def unpack(packed: Parked | torch.Tensor) -> torch.Tensor:
        return packed.fetch() if isinstance(packed, Parked) else packed

    def evict(self, roots: Iterable[Node]) -> None:
        """Move what a graph that already exists has saved."""
        for node in walk(roots):
            repack_saved(node, self.pack_or_keep, self.unpack)

    def pack_or_keep(self, tensor: torch.Tensor) -> Parked | torch.Tensor:
        try:
            return self.pack(tensor)
        except RuntimeError:  # the host is full too; a hook that raised would leave the graph with nothing
            return tensor


def _as_it_is(tensor: torch.Tensor) -> torch.Tensor:
    """An output saved with its own graph would be a cycle that is never freed."""
    return tensor.detach() if tensor.requires_grad else tensor


def live_graphs() -> list[Node]:
    """The graph behind every tensor in the process. Slow."""
    tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
    return [node for tensor in tensors if (node := graph_of(tensor)) is not None]


def graph_of(tensor: torch.Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None  # a view whose base was changed in place since
