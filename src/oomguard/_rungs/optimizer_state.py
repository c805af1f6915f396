"""The `8bit` and `paged` rungs: other ways to keep Adam's moments, behind the user's optimizer object."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import nn

from oomguard._memory.sizes import format_size
from oomguard._optim import Adapter, Storage
from oomguard._rungs.rung import USED_UP, Rung, Situation
from oomguard._tuner import WHOLE, Setting

_NEGLIGIBLE = 0.05  # of the memory, as for a LoRA


class _StateRung(Rung):
    def wanted(self, storage: Storage) -> Storage:
        raise NotImplementedError

    def obstacle(self, situation: Situation) -> str | None:
        adapters = self.job.adapters(search=True)
        if situation.must_be_exact:
            return "the step doesn't train"
        if not adapters:
            return "no optimizer was found (pass optimizer=)"
        waiting = [adapter for adapter in adapters if self.wanted(adapter.storage) != adapter.storage]
        if not waiting:
            return USED_UP
        holders = situation.holders
        worthwhile = _NEGLIGIBLE * (holders.reading.capacity if holders.reading else holders.floor)
        if holders.state + holders.state_pending >= worthwhile:  # else not worth importing bitsandbytes to ask
            if not self._able():
                return waiting[0].problem(self.wanted(waiting[0].storage), self.job.device)
            if self.saves(situation) >= min(worthwhile, holders.deficit or worthwhile):
                return None
        return f"the optimizer's state takes only {format_size(holders.state + holders.state_pending)}"

    def saves(self, situation: Situation) -> int:
        device, embeddings = self.job.device, self._embeddings()
        return sum(
            sum(adapter.state_bytes(device))
            - sum(adapter.state_bytes(device, self.wanted(adapter.storage), embeddings))
            for adapter in self._able()
        )

    def follow(self) -> str | None:
        """Take the rung because another rank has, or say why this one can't."""
        adapters, device = self.job.adapters(search=True), self.job.device
        self.convert()
        return None if self.in_force(WHOLE) else adapters[0].problem(self.wanted(adapters[0].storage), device)

    def convert(self) -> None:
        for adapter in self._able():
            adapter.store(self.wanted(adapter.storage), self.job.device, self._embeddings())

    def in_force(self, setting: Setting) -> bool:
        return any(self.wanted(adapter.storage) == adapter.storage for adapter in self.job.adapters())

    def undo(self) -> None:
        for adapter in self.job.adapters():
            adapter.close(self.job.device)

    def _able(self) -> list[Adapter]:
        waiting = [adapter for adapter in self.job.adapters() if self.wanted(adapter.storage) != adapter.storage]
        return [adapter for adapter in waiting if not adapter.problem(self.wanted(adapter.storage), self.job.device)]

    def _embeddings(self) -> list[torch.Tensor]:
        members = (member for model in self.job.models.all() for member in model.modules())
        return [member.weight for member in members if isinstance(member, nn.Embedding)]


class EightBit(_StateRung):
    name = "8bit"

    def wanted(self, storage: Storage) -> Storage:
        return replace(storage, quantized=True)

    def inexact(self, situation: Situation) -> bool:
        return True

    def apply(self, situation: Situation) -> str:
        saved = format_size(self.saves(situation))
        self.convert()
        return f"Adam's moments are kept in 8 bits, which frees {saved}. This is not exact: updates are rounded"


class Paged(_StateRung):
    name = "paged"

    def wanted(self, storage: Storage) -> Storage:
        return replace(storage, paged=True)

    def obstacle(self, situation: Situation) -> str | None:
        if not self.job.device.has_host:
            return f"paging needs a CUDA device, and this is {self.job.device.where.type}"
        return super().obstacle(situation)

    def apply(self, situation: Situation) -> str:
        saved = format_size(self.saves(situation))
        self.convert()
        return f"{saved} of optimizer state is paged to host memory when space is short (slower updates)"
