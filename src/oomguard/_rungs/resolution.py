"""Shrink images and video frames."""

from __future__ import annotations

from dataclasses import replace

from oomguard._images import CannotShrink
from oomguard._job import Job
from oomguard._rungs.rung import USED_UP, Rung, Situation
from oomguard._tuner import Setting, Shape


class Resolution(Rung):
    name = "resolution"
    only_saves_activations = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        smallest = job.options.min_resolution
        self.scales = tuple(sorted({smallest, *(scale for scale in (0.125, 0.25, 0.5, 0.75, 1.0) if scale > smallest)}))
        self.rejected: dict[tuple[int, float], str] = {}  # what the model said, by sample size and scale

    def usable(self, shape: Shape) -> tuple[float, ...]:
        return tuple(scale for scale in self.scales if (shape.size, scale) not in self.rejected)

    def obstacle(self, situation: Situation) -> str | None:
        if situation.must_be_exact:
            return "it would change the results of a step that doesn't train"
        if situation.shrink is None:
            return "the batch is not among the step's arguments"
        if situation.half_reduced:
            return "part of this step's gradient has already gone to the other ranks"
        scale = self._next_scale(situation)
        if scale is None:
            said = [text for (size, _), text in self.rejected.items() if size == situation.shape.size]
            return f"the model rejects the smaller size ({said[-1]})" if said else USED_UP
        try:
            situation.shrink(scale)
        except CannotShrink as reason:
            return str(reason).rstrip(".")
        return None

    def inexact(self, situation: Situation) -> bool:
        return True

    def apply(self, situation: Situation) -> str:
        scale = self._next_scale(situation)
        assert scale is not None
        situation.setting = replace(situation.setting, scale=scale)
        return f"batches of this size train at {scale:.0%} resolution. This is not exact: the model sees less detail"

    def in_force(self, setting: Setting) -> bool:
        return setting.scale < 1

    def _next_scale(self, situation: Situation) -> float | None:
        return max((scale for scale in self.usable(situation.shape) if scale < situation.setting.scale), default=None)
