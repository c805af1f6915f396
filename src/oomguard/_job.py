"""What one guard knows about the training that it protects."""

from __future__ import annotations

import gc
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from oomguard._memory.device import Device, device_for
from oomguard._optim import Adapter
from oomguard._options import Options
from oomguard._report import Report
from oomguard._step.models import Models
from oomguard._step.split import Splitter
from oomguard._step.structure import mixes_rows
from oomguard._tuner import Tuners

if TYPE_CHECKING:
    from oomguard._saved_state import Hint
    from oomguard._step.ranks import Ranks
    from oomguard._step.verdict import Verdict


@dataclass
class Site:
    """One step in the user's code. Each has a plan of its own."""

    name: str
    trains: bool | None = None  # None until it is known
    in_place: str | None = None  # why it must never be run again
    coupled: str | None = None  # why it can't be repeated on slices
    opaque: str | None = None  # why its source wasn't cut, so that it may be sliced only if it doesn't train
    visits: int = 0
    failed: bool = False
    inspected: bool = False  # its graph has been walked once
    announced: bool = False  # that it is split at the model
    verdicts: dict[Any, Verdict] = field(default_factory=dict)  # by the loss's fingerprint
    operators: set[str] = field(default_factory=set)  # that its own code was seen to use, and that could mix rows
    sliced_since_probe: int = 0
    doubts: int = 0  # steps in a row whose own batch couldn't be shown to add up
    doubt: str | None = None  # and why, the last time
    slices_inexactly: bool = False
    changes_batch: bool = False  # in place
    tail_allocations: int = 0  # the most that a step has made outside its attempts
    short_tail: bool = True  # few enough operators outside its attempts to retry each of them
    frees_training_memory: bool = False
    tuners: Tuners = field(default_factory=Tuners)


class Job:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.models = Models(options.model)
        self.splitter = Splitter(self.models, options.batch_dim)
        self.report = Report(options.on_event)
        self.sites: dict[Any, Site] = {}
        self.steps = 0
        self.hint: Hint | None = None
        self.ranks: Ranks | None = None
        self.stateful: str | None = None  # a module whose forward was seen to change its buffers
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._searched_for = -1
        for optimizer in options.optimizer:
            self.note_optimizer(optimizer)

    @property
    def device(self) -> Device:
        return device_for(self.models.where)

    @property
    def mixing(self) -> str | None:
        """Why slicing would change the result, if it would."""
        return next(filter(None, map(mixes_rows, self.models.all())), None) or self.stateful or self.splitter.mixing

    def site(self, key: Any, name: str) -> Site:
        if key not in self.sites:
            twins = sum(site.name.split("#")[0] == name for site in self.sites.values())
            self.sites[key] = Site(f"{name}#{twins + 1}" if twins else name)
        return self.sites[key]

    def note_optimizer(self, optimizer: Optimizer) -> None:
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        if self._optimizers.get(optimizer) != count:
            self._optimizers[optimizer] = count
            self.models.note_parameters(_parameters(optimizer))

    def owns(self, optimizer: Optimizer) -> bool:
        if optimizer in self._optimizers:
            return True
        return not set(map(id, self.models.parameters())).isdisjoint(map(id, _parameters(optimizer)))

    def adapters(self, search: bool = False) -> list[Adapter]:
        """With `search`, also find optimizers that haven't stepped yet, which takes a pass over all objects."""
        trainable = {id(p) for p in self.models.parameters() if p.requires_grad} if search else set()
        missing = trainable.difference(id(p) for optimizer in self._optimizers for p in _parameters(optimizer))
        if missing and len(trainable) != self._searched_for and not self.options.optimizer:
            self._searched_for = len(trainable)
            for found in instances_of(Optimizer):
                wraps_another = "param_groups" not in vars(found)
                if not wraps_another and (covered := missing.intersection(map(id, _parameters(found)))):
                    missing -= covered
                    self.note_optimizer(found)
        return [Adapter.of(optimizer) for optimizer in self._optimizers]


def instances_of(base: type) -> list[Any]:
    kinds, pending = {base}, [base]
    while pending:
        subclasses: set[type] = set(type.__subclasses__(pending.pop())) - kinds
        kinds |= subclasses
        pending += subclasses
    return [thing for thing in gc.get_objects() if type(thing) in kinds]


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
