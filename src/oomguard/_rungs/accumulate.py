"""Slice the batch."""

from __future__ import annotations

from oomguard._rungs.rung import USED_UP, Rung, Situation
from oomguard._tuner import Setting


class Accumulate(Rung):
    name = "accumulate"
    only_saves_activations = True

    def obstacle(self, situation: Situation) -> str | None:
        mixing = self.job.mixing
        if situation.shape.rows < 2:
            return "the batch has one sample" if situation.shape.rows else "no batch was found in the arguments"
        if mixing and self.job.options.exact_only:
            return f"{mixing}, so slices would not be exact"
        if mixing and not situation.site.slices_inexactly:
            return None
        if situation.unsliceable:
            return "the model's inputs and outputs are not per-sample (see batch_dim= and split=)"
        return USED_UP if situation.setting.rows == 1 else None

    def inexact(self, situation: Situation) -> bool:
        return self.job.mixing is not None

    def apply(self, situation: Situation) -> str:
        shape, setting, mixing = situation.shape, situation.setting, self.job.mixing
        rows = setting.rows or shape.rows
        if mixing and not situation.site.slices_inexactly:
            situation.site.slices_inexactly, rows = True, shape.rows
            situation.site.tuners.add(shape).forget_failures()
        # With readings, a slice that is too small costs one slow step, and its measurement gives the right size.
        divisor = 4 if situation.holders.reading is not None and not mixing else 2
        situation.setting = setting.sliced(
            shape, min(situation.fits, rows - 1) if situation.fits else -(-rows // divisor)
        )
        change = f"the batch of {shape.rows} runs in {situation.setting.passes(shape)} slices"
        if mixing:
            return f"{change}. This is not exact: {mixing}, and now sees one slice at a time"
        return f"{change} (same gradient, more passes)"

    def in_force(self, setting: Setting) -> bool:
        return setting.rows is not None
