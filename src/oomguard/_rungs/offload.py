"""Keep things in host memory: idle models, saved activations, optimizer state, then frozen weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from oomguard._job import Job, instances_of
from oomguard._memory.holders import bytes_on
from oomguard._memory.sizes import format_size
from oomguard._optim import Adapter
from oomguard._rungs.rung import USED_UP, Rung, Situation
from oomguard._rungs.streaming import Stream
from oomguard._step.structure import has_base, plain_name
from oomguard._tuner import Setting


@dataclass(frozen=True)
class _Part:
    what: str
    size: int
    move: Callable[[float], int]  # at least that many bytes; returns how many


class Offload(Rung):
    name = "offload"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.streams: Any = WeakIdKeyDictionary()  # model -> Stream
        self.parked_gradients: list[torch.Tensor] = []

    def obstacle(self, situation: Situation) -> str | None:
        if not self.job.device.has_host:
            return "the model is in host memory already"
        if self._can_offload_activations(situation) or self._parts(situation):
            return None
        if self._parts(situation, within_host=False):
            return f"only {format_size(self.job.device.host_available() or 0)} of host memory is available"
        return USED_UP if self.in_force(situation.setting) else "nothing that holds memory can be moved"

    def saves(self, situation: Situation) -> int:
        return sum(part.size for part in self._parts(situation))

    def apply(self, situation: Situation) -> str:
        holders, moved = situation.holders, []
        capacity = holders.reading.capacity if holders.reading else holders.floor
        # Too much is given back once a step has been measured; too little costs another failure.
        wanted: float = holders.deficit + max(capacity / 2, 2 * (situation.oom.requested or 0))
        if situation.live:
            wanted = holders.deficit + max(capacity / 20, 2 * (situation.oom.requested or 0))
        parts = self._parts(situation)
        idle = [part for part in parts if part.what.startswith("the idle")]
        for part in idle:
            if wanted > 0 and (size := part.move(wanted)):
                wanted -= size
                moved.append(f"{format_size(size)} of {part.what}")
        if wanted > 0 and not holders.deficit and self._can_offload_activations(situation):
            situation.setting = replace(situation.setting, offloaded=1.0)
            moved.append("saved activations")
            wanted = wanted if situation.failures > 1 else 0
        for part in parts[len(idle) :]:
            if wanted > 0 and (size := part.move(wanted)):
                wanted -= size
                moved.append(f"{format_size(size)} of {part.what}")
        return f"host memory holds {', '.join(moved) or 'no more'} (same result, slower by the copies)"

    def in_force(self, setting: Setting) -> bool:
        return setting.offloaded > 0 or self.holds_any()

    def holds_any(self) -> bool:
        streaming = any(stream.count for stream in self.streams.values())
        return streaming or any(adapter.storage.host_bytes for adapter in self.job.adapters())

    def is_streamed(self, module: nn.Module) -> bool:
        return any(id(module) in stream.streamed for stream in self.streams.values())

    def stream_of(self, model: nn.Module) -> Stream:
        if model not in self.streams or not self.streams[model].count:
            self.streams[model] = Stream(self.job, model)
        return self.streams[model]  # type: ignore[no-any-return]

    def give_back(self, spare: float) -> int:
        """Return to the device, dearest first, what fits in `spare` bytes."""
        streams = sorted(self.streams.items(), key=lambda item: self._is_idle(item[0]))
        busy = [stream.shrink for model, stream in streams if not self._is_idle(model)]
        idle = [stream.shrink for model, stream in streams if self._is_idle(model) and model in self.job.models.known]
        unused = [stream.shrink for _, stream in streams if spare == math.inf]
        returned = 0
        for shrink in [*busy, *map(self._state_returner, self.job.adapters()), *idle, *unused]:
            returned += shrink(spare - returned)
        return returned

    def undo(self) -> None:
        self.restore_gradients()
        self.give_back(math.inf)

    def park_training_memory(self) -> int:
        """For a validation pass: move the optimizers' state and the gradients out of its way."""
        device = self.job.device
        moved = sum(part.move(math.inf) for part in self._state_parts() if part.size < (device.host_available() or 0))
        for parameter in self.job.models.parameters():
            gradient = parameter.grad
            if gradient is not None and bytes_on(device, [gradient]) == gradient.untyped_storage().nbytes():
                gradient.data = device.to_host(gradient)
                self.parked_gradients.append(gradient)
                moved += gradient.nbytes
        return moved

    def restore_gradients(self) -> None:
        while self.parked_gradients:
            self.parked_gradients[-1].data = self.job.device.to_device(self.parked_gradients[-1])
            self.parked_gradients.pop()

    def move_state(self, wanted: float) -> int:
        return sum(part.move(wanted) for part in self._state_parts())

    def _can_offload_activations(self, situation: Situation) -> bool:
        useless = situation.live or situation.holders.deficit or not situation.trains
        return not useless and situation.setting.offloaded < 1

    def _parts(self, situation: Situation, within_host: bool = True) -> list[_Part]:
        """What could be moved, cheapest first."""
        idle, busy = [], []
        for model in [*self._bystanders(), *self.job.models.all()]:
            stream = self.stream_of(model)
            if model is situation.running or not stream.movable or self._may_be_written(model):
                continue
            if self._is_idle(model):
                idle.append(_Part(f"the idle {plain_name(model)}", stream.movable, stream.grow))
            elif not situation.in_graph:
                busy.append(_Part(f"{plain_name(model)}'s frozen weights", stream.movable, stream.grow))
        parts, room = [], (self.job.device.host_available() or math.inf) if within_host else math.inf
        for part in [*idle, *self._state_parts(), *busy]:
            if part.size <= room:
                parts.append(part)
                room -= part.size
        return parts

    def _state_parts(self) -> list[_Part]:
        device, parts = self.job.device, []
        for adapter in self.job.adapters(search=True):
            everything = replace(adapter.storage, host_bytes=1 << 60)
            size = sum(adapter.state_bytes(device)) - sum(adapter.state_bytes(device, everything))
            if size > 0 and not adapter.problem(everything, device):
                parts.append(_Part("optimizer state", size, self._state_mover(adapter, size)))
        return parts

    def _state_mover(self, adapter: Adapter, movable: int) -> Callable[[float], int]:
        def move(wanted: float) -> int:
            device, storage = self.job.device, adapter.storage
            before = sum(adapter.state_bytes(device))
            on_host = sum(adapter.state_bytes(device, replace(storage, host_bytes=0))) - before
            adapter.store(replace(storage, host_bytes=on_host + math.ceil(min(wanted, movable))), device)
            return before - sum(adapter.state_bytes(device))

        return move

    def _state_returner(self, adapter: Adapter) -> Callable[[float], int]:
        def give_back(spare: float) -> int:
            device, storage = self.job.device, adapter.storage
            if not storage.host_bytes:
                return 0
            before = sum(adapter.state_bytes(device))
            on_host = sum(adapter.state_bytes(device, replace(storage, host_bytes=0))) - before
            adapter.store(replace(storage, host_bytes=math.ceil(max(0, on_host - spare))), device)
            return sum(adapter.state_bytes(device)) - before

        return give_back

    def _is_idle(self, model: nn.Module) -> bool:
        known = self.job.models.known.get(model)
        return known is None or not (known.in_graph or any(p.requires_grad for p in known.parameters))

    def _may_be_written(self, model: nn.Module) -> bool:
        """A frozen twin of a trained model is likely its moving average, which is updated outside any forward."""
        if not self._is_idle(model) or any(model is named for named in self.job.options.model):
            return False
        shapes = [parameter.shape for parameter in model.parameters()]
        trained = [other for other in self.job.models.all() if not self._is_idle(other)]
        return any([parameter.shape for parameter in other.parameters()] == shapes for other in trained)

    def _bystanders(self) -> list[nn.Module]:
        """Frozen transformers and diffusers models on the device that the step hasn't called."""
        device, used = self.job.device, set(map(id, self.job.models.parameters()))
        found = [m for m in instances_of(nn.Module) if has_base(m, "PreTrainedModel") or has_base(m, "ModelMixin")]
        bystanders = []
        for model in sorted(found, key=lambda model: -sum(1 for _ in model.modules())):
            parameters = list(model.parameters())
            frozen = parameters and not any(p.requires_grad or id(p) in used for p in parameters)
            if frozen and (model in self.streams or device.is_allocated(parameters[0])):
                bystanders.append(model)
                used.update(map(id, parameters))
        return bystanders
