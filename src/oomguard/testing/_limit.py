"""`limit_memory`: the simulator on a CPU, and a cap on the allocator on a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from oomguard._memory.simulator import Simulator
from oomguard._memory.sizes import parse_size


class Memory:
    """What `limit_memory` yields."""

    def __init__(self, device: Simulator) -> None:
        self.device = device

    @property
    def peak(self) -> int:
        """The most bytes that were allocated at once in the block."""
        return self.device.high_water


def limit_memory(size: int | float | str) -> AbstractContextManager[Memory]:
    """Behave like a card of this size, given in bytes or as text such as `"24GiB"`."""
    return _limited(parse_size(size))


@contextmanager
def _limited(limit: int) -> Iterator[Memory]:
    with Simulator(limit).running() as simulator:
        yield Memory(simulator)
