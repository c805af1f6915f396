"""What the guard hands to its users."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Plan:
    """How a step ran."""

    micro_batch: int | None = None  # its largest slice; None if it ran whole
    rungs: tuple[str, ...] = ()
    exact: bool = True


@dataclass(frozen=True)
class Event:
    """One thing that the guard did or noticed. docs/reference.md lists the kinds."""

    kind: str
    step: int
    phase: str | None
    plan: Plan
    message: str


class LadderExhausted(torch.OutOfMemoryError):
    """Nothing on the ladder makes the step fit. The message says what holds the memory and what would help."""

    __module__ = "oomguard"
    final = True  # so that an outer guard doesn't retry it
