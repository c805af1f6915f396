"""Between failures: choose each batch's setting from what was measured, and climb back when there is room."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from oomguard._job import Site
from oomguard._memory.holders import bytes_on
from oomguard._memory.sizes import format_size
from oomguard._report import count
from oomguard._rungs import Situation
from oomguard._tuner import WHOLE, Limits, Setting, Shape, Trial, Usage

if TYPE_CHECKING:
    from oomguard._planner import Planner

_HEADROOM = 0.97
_FIRST_PROBE, _LAST_PROBE = 32, 128  # steps between tries of a looser plan
_ROOM_CHECKS = 4  # steps between readings, once the plan has settled


class Pace:
    def __init__(self, planner: Planner) -> None:
        self.planner, self.job = planner, planner.job
        self.highest = 0  # allocation since the last training step began
        self.probing = False  # this step tries a looser plan to see whether the pressure has gone
        self.offload_stays_at: int | None = None  # the capacity at which giving back failed
        self._next_probe, self._probe_gap = 0, _FIRST_PROBE
        self._gave_back = False

    def choose(self, site: Site, shape: Shape) -> Setting:
        """The setting for the first attempt at a batch."""
        if not self.planner.troubled:
            return WHOLE
        tuner = site.tuners.find(shape)
        probe_due = self.job.steps >= self._next_probe
        before = tuner.current.setting_for(shape) if tuner else WHOLE
        if before.scale == 1 and self._give_back(site, before, probe_due):
            return before
        if tuner is None or (tuner.settled == shape and not probe_due and self.job.steps % _ROOM_CHECKS):
            return before
        limits = self.limits(site, shape)
        failed_in = tuner.room_at_failure
        if failed_in is not None and (limits.room is None or limits.room - failed_in > max(abs(failed_in) / 8, 1)):
            tuner.forget_failures()
        if tuner.settled == shape and probe_due and before != WHOLE:
            self._schedule_probe()
            notch = tuner.one_notch_looser(shape, limits)
            self.probing = notch is not None
            return notch or before
        setting, same_shape = tuner.loosen(shape, limits), tuner.good is not None and tuner.good.shape == shape
        if setting != before and same_shape:
            self.planner.tell(
                "relax", site, setting, None, f"there may be room for more, so {self.describe(setting, shape)}"
            )
        return setting

    def after_probe(self, site: Site, shape: Shape, setting: Setting, per_row: int) -> Setting:
        """Size the slices from what the probe's few samples took, if nothing better is known."""
        tuner, limits = site.tuners.add(shape), self.limits(site, shape)
        if limits.room is None or tuner.good is not None or not per_row:
            return setting
        most = (limits.room - self.gradient_bytes()) // per_row
        sizes = (setting.sliced(shape, rows) for rows in range(min(most, shape.rows - 1), 0, -1))
        fitted = next((size for size in sizes if not tuner.is_known_to_fail(size, shape)), setting.sliced(shape, 1))
        if fitted != setting:
            tuner.current, tuner.predicted = Trial(fitted, shape), True
            self.planner.tell(
                "resize", site, fitted, None, f"by a measurement of its memory, {self.describe(fitted, shape)}"
            )
        return fitted

    def succeeded(self, site: Site, shape: Shape, setting: Setting, usage: Usage | None) -> None:
        tuner = site.tuners.by_size and site.tuners.find(shape)
        if setting == WHOLE:
            site.tuners.largest_whole = max(site.tuners.largest_whole, shape.rows * shape.size)
        if not tuner:
            return
        if self.probing:
            self.probing = False
            self.planner.tell(
                "relax", site, setting, None, f"the pressure has eased, so {self.describe(setting, shape)}"
            )
            for other in site.tuners.by_size.values():
                other.forget_failures()
        tuner.succeeded(Trial(setting, shape, usage))
        if tuner.current.setting == WHOLE and not tuner.failures:
            site.tuners.drop(shape)

    def gradient_bytes(self) -> int:
        return bytes_on(self.job.device, [p for p in self.job.models.parameters() if p.requires_grad])

    def baseline(self) -> int | None:
        """What is allocated, not counting gradients."""
        device = self.job.device
        allocated = device.allocated()
        return allocated and allocated - bytes_on(device, [p.grad for p in self.job.models.parameters()])

    def limits(self, site: Site, shape: Shape, live: bool = False) -> Limits:
        reading = self.job.device.reading()
        base = (self.planner.at_start if live else self.baseline()) or 0
        if reading is not None and site.trains is not False and not site.visits:
            base += sum(adapter.state_bytes(self.job.device)[1] for adapter in self.job.adapters())
        room = int(reading.capacity * _HEADROOM) - base if reading else None
        may_slice = "accumulate" in self.job.options.ladder and not self.job.mixing
        return Limits(
            room, self.planner.checkpoint.total, self.planner.resolution.usable(shape), may_slice, site.slices_inexactly
        )

    def _schedule_probe(self) -> None:
        self._probe_gap = min(2 * self._probe_gap, _LAST_PROBE)
        self.postpone_probe()

    def postpone_probe(self) -> None:
        self._next_probe = self.job.steps + self._probe_gap

    def _give_back(self, site: Site, setting: Setting, probe_due: bool) -> bool:
        """Return offloaded weights and state to the device as far as the last step's peak leaves room."""
        self._gave_back = False
        if site.trains is False or not self.planner.offload.holds_any():
            return False
        device = self.job.device
        reading, highest, self.highest = device.reading(), max(self.highest, device.peak() or 0), 0
        if reading is not None and self.offload_stays_at is not None:
            if reading.capacity < self.offload_stays_at * 1.05 and not probe_due:
                return False
            self.offload_stays_at = None
            self._schedule_probe()
        if reading is not None and not site.visits:
            return False  # nothing has been measured
        spare = reading.capacity * _HEADROOM - max(highest, reading.allocated) if reading else math.inf
        # Small amounts aren't worth a change of plan, and would make it restless.
        if reading is not None and spare <= reading.capacity / 50:
            return False
        returned = self.planner.offload.give_back(spare)
        if returned is None:
            self.offload_stays_at = reading.capacity if reading else None
            self.postpone_probe()
        if returned:
            self._gave_back = True
            self.planner.tell(
                "relax", site, setting, None, f"{format_size(returned)} returns from host memory to the device"
            )
        return bool(returned)

    def stop_giving_back(self, situation: Situation, regardless: bool = False) -> None:
        """What was last returned to the device was too much, so leave the rest until there is more room."""
        if self._gave_back or regardless:
            reading = situation.holders.reading
            self._gave_back, self.offload_stays_at = False, reading.capacity if reading else None

    def describe(self, setting: Setting, shape: Shape) -> str:
        passes = setting.passes(shape)
        parts = [f"the batch of {shape.rows} runs " + (f"in {passes} slices" if passes > 1 else "whole")]
        if setting.blocks:
            parts.append(f"{count(min(setting.blocks, self.planner.checkpoint.total), 'block')} recomputed")
        if setting.offloaded:
            parts.append(f"{setting.offloaded:.0%} of saved activations in host memory")
        if setting.scale < 1:
            parts.append(f"at {setting.scale:.0%} resolution")
        return ", ".join(parts)
