"""Recompute blocks in backward instead of keeping their activations."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from oomguard._internals.dispatch import in_backward
from oomguard._internals.modules import Call, divert_forward, own_buffers
from oomguard._job import Job
from oomguard._patches import Undo, undo_all
from oomguard._rungs.rung import USED_UP, Rung, Situation
from oomguard._step.recompute import recomputed, training_buffers
from oomguard._step.signals import CollectiveAhead
from oomguard._step.structure import Block, blocks_of, can_recompute, checkpointed_modules, is_composite
from oomguard._step.tree import tensors_of
from oomguard._tuner import ALL_BLOCKS, Setting


class Checkpoint(Rung):
    name = "checkpoint"
    only_saves_activations = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.count = 0  # how many blocks, from the first, are recomputed now
        self.total = 0
        self.running = False
        self.saved: Counter[int] = Counter()  # bytes that each block's recomputation took in this attempt
        self.streamed: Callable[[nn.Module], bool] = lambda _: False  # such blocks are recomputed anyway
        self._communicating: set[int] = set()
        self._undos: list[Undo] = []
        self._wrapped = -1
        self._found: tuple[Any, list[Block]] = (None, [])

    def blocks(self, afresh: bool = False) -> list[Block]:
        trained = [(model, known) for model, known in self.job.models.known.items() if known.in_graph]
        key = [(id(model), id(known.parameters)) for model, known in trained], len(self.job.models.roots)
        if afresh or key != self._found[0]:
            models = [model for model, _ in trained]
            kinds = Counter(map(type, models))  # a step may call the blocks of a list itself
            theirs = {member for model in models for member in checkpointed_modules(model)}
            found = [
                block
                for model in models
                for block in ([Block(model)] if kinds[type(model)] > 2 and is_composite(model) else blocks_of(model))
            ]
            self._found = key, [block for block in found if id(block.module) not in theirs and can_recompute(block)]
        self.total = len(self._found[1])
        return self._found[1]

    def obstacle(self, situation: Situation) -> str | None:
        if not situation.trains:
            return "the step has no backward pass"
        if not self.blocks(afresh=True):
            already = any(map(checkpointed_modules, self.job.models.all()))
            return "the model has checkpointing on already" if already else "the model has no repeated blocks"
        return USED_UP if situation.setting.blocks >= self.total else None

    def apply(self, situation: Situation) -> str:
        situation.setting = replace(situation.setting, blocks=ALL_BLOCKS)
        return f"{self.total} blocks are recomputed in backward (same gradient, up to a third more compute)"

    def in_force(self, setting: Setting) -> bool:
        return setting.blocks > 0

    def undo(self) -> None:
        self.unwrap()
        self._found = None, []

    def engage(self, count: int) -> None:
        """Before each outermost call. The wrappers stay until `unwrap`, for recomputations in backward."""
        self.count = count
        if not count:
            return
        blocks = self.blocks()
        if self._wrapped == id(blocks):
            return
        self.unwrap()
        self._wrapped = id(blocks)
        members: dict[int, list[tuple[int, Block]]] = {}
        for index, block in enumerate(blocks):
            members.setdefault(id(block.module), []).append((index, block))
        for listed in members.values():
            self._undos.append(divert_forward(listed[0][1].module, functools.partial(self._forward, listed)))

    def unwrap(self) -> None:
        self._wrapped = -1
        undo_all(self._undos)

    def _forward(self, blocks: list[tuple[int, Block]], module: Any, call: Call, args: Any, kwargs: Any) -> Any:
        index, block = blocks[0]
        if index >= self.count or not torch.is_grad_enabled() or self.streamed(module):
            return call(*args, **kwargs)
        if block.layers is None:
            return self._run(index, [module], call, args, kwargs)
        layers, value, done = list(module), args[0] if args else kwargs["input"], 0
        for index, block in blocks:
            assert block.layers is not None
            if index < self.count:
                segment = layers[block.layers.start : block.layers.stop]
                value = _chain(layers[done : block.layers.start], value)
                value = self._run(index, segment, functools.partial(_chain, segment), (value,), {})
                done = block.layers.stop
        return _chain(layers[done:], value)

    def _run(self, index: int, modules: list[nn.Module], call: Call, args: Any, kwargs: Any) -> Any:
        differentiable = [*tensors_of((args, kwargs)), *(p for module in modules for p in module.parameters())]
        if index in self._communicating or not any(tensor.requires_grad for tensor in differentiable):
            return call(*args, **kwargs)
        stateful = [member for module in modules for member in module.modules() if own_buffers(member)]
        buffers = training_buffers(stateful, self.job.models.constant_buffers)
        outer, self.running = self.running, True
        try:
            return recomputed(modules, call, args, kwargs, buffers, functools.partial(self._measuring, index))
        except CollectiveAhead:
            if outer or self.job.splitter.slicing:
                raise
            self._communicating.add(index)
        finally:
            self.running = outer
        if buffers is not None:
            buffers.restore()
        return call(*args, **kwargs)

    @contextmanager
    def _measuring(self, index: int) -> Iterator[None]:
        device = self.job.device
        before = device.allocated()
        try:
            yield
        finally:
            if before is not None and in_backward():
                self.saved[index] += max(0, (device.allocated() or 0) - before)


def _chain(layers: list[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value
