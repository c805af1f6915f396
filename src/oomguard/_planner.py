"""Which rung comes next after an OOM, and when to climb back."""

from __future__ import annotations

import logging
import math
from dataclasses import replace

from oomguard._diagnosis import describe_leak, diagnose, explain
from oomguard._internals.distributed import can_use_bucket_views, is_ddp, use_bucket_views
from oomguard._job import Job, Site
from oomguard._memory.holders import LeakWatch, bytes_on
from oomguard._memory.sizes import format_size
from oomguard._patches import Undo
from oomguard._records import Event, Plan
from oomguard._report import count
from oomguard._rungs import USED_UP, Accumulate, Checkpoint, EightBit, Offload, Paged, Resolution, Rung, Situation
from oomguard._tuner import WHOLE, Limits, Setting, Shape, Trial, Tuner, Usage

_HEADROOM = 0.97
_FIRST_PROBE, _LAST_PROBE = 32, 128  # steps between tries of a looser plan
_AMBIGUOUS_TRIES = 3
_MOST_FAILURES = 64  # in one step
_ROOM_CHECKS = 4  # steps between readings, once the plan has settled
_TOO_LATE = "it can't help at this point in the step"


class Stuck(Exception):
    """No rung is left. The text is for `LadderExhausted`, or None where the original error should stand."""

    def __init__(self, text: str | None) -> None:
        self.text = text


class Planner:
    def __init__(self, job: Job) -> None:
        self.job, self.report = job, job.report
        self.checkpoint, self.offload, self.resolution = Checkpoint(job), Offload(job), Resolution(job)
        self.eight_bit, self.paged = EightBit(job), Paged(job)
        self.checkpoint.streamed = self.offload.is_streamed
        every = (Accumulate(job), self.checkpoint, self.eight_bit, self.paged, self.offload, self.resolution)
        self.rungs: dict[str, Rung] = {rung.name: rung for rung in every}
        self.troubled = False  # until then, none of this costs anything
        self.leaks = LeakWatch()
        self.at_start: int | None = None
        self.highest = 0  # allocation since the last training step began
        self._lift_cap: Undo | None = None
        self._capped_once = False
        self._next_probe, self._probe_gap, self._probing = 0, _FIRST_PROBE, False
        self._offload_stays_until: int | None = None  # the capacity at which giving back failed
        self._gave_back = False

    def plan(self, site: Site, setting: Setting, largest: int | None = None) -> Plan:
        if not self.troubled:
            return Plan()
        order = dict.fromkeys([*self.job.options.ladder, *self.rungs])
        rungs = tuple(name for name in order if self.rungs[name].in_force(setting))
        if site.trains is False:
            rungs = tuple(name for name in rungs if name not in ("8bit", "paged"))
        inexact = {"8bit", "resolution", *["accumulate"] * site.slices_inexactly}.intersection(rungs)
        return Plan(setting.rows and (largest or setting.rows), rungs, not inexact)

    def tell(self, kind: str, site: Site, setting: Setting, phase: str | None, message: str, warn: str = "") -> None:
        event = Event(kind, self.job.steps, phase, self.plan(site, setting), message)
        if warn:
            self.report.warn(warn, event)
        else:
            self.report.emit(event, logging.DEBUG if kind == "skip" else logging.INFO)

    # Before and after a step

    def start_step(self, site: Site) -> None:
        device = self.job.device
        if self.job.hint is not None and self.job.hint.sites:
            self.job.hint.apply_to_site(site)
        self.at_start = device.allocated()
        if site.trains is not False:
            self.leaks.note(self.at_start)
        if not self._capped_once and device.has_host:
            self._capped_once, self._lift_cap = True, device.stop_spilling()
        for stream in self.offload.streams.values() if self.troubled else ():
            stream.settle()

    def choose(self, site: Site, shape: Shape) -> Setting:
        """The setting for the first attempt at a batch."""
        if not self.troubled:
            return WHOLE
        tuner = site.tuners.find(shape)
        probe_due = self.job.steps >= self._next_probe
        before = tuner.current.setting_for(shape) if tuner else WHOLE
        if before.scale == 1 and self._give_back(site, before, probe_due):
            return before
        if tuner is None or (tuner.settled == shape and not probe_due and self.job.steps % _ROOM_CHECKS):
            return before
        limits = self._limits(site, shape)
        failed_in = tuner.room_at_failure
        if failed_in is not None and (limits.room is None or limits.room - failed_in > max(abs(failed_in) / 8, 1)):
            tuner.forget_failures()
        if tuner.settled == shape and probe_due and before != WHOLE:
            self._schedule_probe()
            notch = tuner.one_notch_looser(shape, limits)
            self._probing = notch is not None
            return notch or before
        setting, same_shape = tuner.loosen(shape, limits), tuner.good is not None and tuner.good.shape == shape
        if setting != before and same_shape:
            self.tell("relax", site, setting, None, f"there may be room for more, so {self._describe(setting, shape)}")
        return setting

    def after_probe(self, site: Site, shape: Shape, setting: Setting, per_row: int) -> Setting:
        """Size the slices from what the probe's few samples took, if nothing better is known."""
        tuner, limits = site.tuners.add(shape), self._limits(site, shape)
        if limits.room is None or tuner.good is not None or not per_row:
            return setting
        most = (limits.room - self.gradient_bytes()) // per_row
        sizes = (setting.sliced(shape, rows) for rows in range(min(most, shape.rows - 1), 0, -1))
        fitted = next((size for size in sizes if not tuner.is_known_to_fail(size, shape)), setting.sliced(shape, 1))
        if fitted != setting:
            tuner.current, tuner.predicted = Trial(fitted, shape), True
            self.tell("resize", site, fitted, None, f"by a measurement of its memory, {self._describe(fitted, shape)}")
        return fitted

    def succeeded(self, site: Site, shape: Shape, setting: Setting, usage: Usage | None) -> None:
        tuner = site.tuners.by_size and site.tuners.find(shape)
        if setting == WHOLE:
            site.tuners.largest_whole = max(site.tuners.largest_whole, shape.rows * shape.size)
        if not tuner:
            return
        if self._probing:
            self._probing = False
            self.tell("relax", site, setting, None, f"the pressure has eased, so {self._describe(setting, shape)}")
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

    def close(self) -> None:
        for rung in reversed(self.rungs.values()):
            rung.undo()
        if self._lift_cap is not None:
            self._lift_cap()
        self._lift_cap, self._capped_once = None, False

    # After an OOM

    def recover(self, situation: Situation) -> None:
        """Change something so that trying again makes sense, or raise `Stuck`."""
        self._note_failure(situation)
        site, shape, oom = situation.site, situation.shape, situation.oom
        doubtful = not oom.certain or (oom.on_host and self.job.device.where.type != "cpu")
        if doubtful and (situation.failures >= _AMBIGUOUS_TRIES or not self.job.device.healthy()):
            site.tuners.drop(shape)
            raise Stuck(None)
        if situation.failures > _MOST_FAILURES and not situation.live:
            raise Stuck(self._explain(situation, None))
        if not situation.failures and (oom.fragmented or situation.live) and not self._probing:
            return self._retry(situation)
        if self._gave_back:
            reading = situation.holders.reading
            self._gave_back, self._offload_stays_until = False, reading.capacity if reading else None
        if situation.live:
            return self._climb(situation, doubtful)
        tuner, limits = self._tuner_after_failure(situation)
        fallback = tuner.failed(Trial(situation.setting, shape), limits.room)
        probing, self._probing = self._probing, False
        if fallback is not None:
            situation.setting = fallback
            text = f"that was too much, so again {self._describe(fallback, shape)}"
            self.tell("skip" if probing else "back", site, fallback, situation.phase, f"{_headline(situation)}: {text}")
        else:
            self._climb(situation, doubtful, tuner, limits)
        tuner.current = Trial(situation.setting, shape)

    def rescued(self, situation: Situation) -> None:
        """An operator had to be finished in place: choose a plan under which later steps won't need that."""
        situation.memory = diagnose(self.job, self.at_start, live=True)
        tuner, limits = self._tuner_after_failure(situation)
        fallback, self._probing = tuner.failed(Trial(situation.setting, situation.shape), limits.room), False
        rungs = [rung for rung in self._order(situation) if rung.only_saves_activations and not rung.inexact(situation)]
        rung = next((rung for rung in rungs if not rung.obstacle(situation)), None)
        if fallback is not None:
            situation.setting = fallback
        elif rung is not None and not situation.holders.deficit:
            change = f"{rung.name} from the next step on: {rung.apply(situation)}"
            self.tell("rung", situation.site, situation.setting, situation.phase, change)
        tuner.current = Trial(situation.setting, situation.shape)

    def reject_scale(self, situation: Situation, said: str) -> None:
        self.resolution.rejected[situation.shape.size, situation.setting.scale] = said
        situation.setting = replace(
            situation.setting,
            scale=min(scale for scale in self.resolution.usable(situation.shape) if scale > situation.setting.scale),
        )
        self.report.failures -= 1  # this one was not an OOM
        self.recover(situation)

    def apply_wishes(self, site: Site, after_update: bool) -> None:
        """Do what the ranks have agreed to do at this update."""
        ranks = self.job.ranks
        assert ranks is not None
        if after_update and ranks.is_due("views") and self._copying_replicas():
            for ddp in self._copying_replicas():
                use_bucket_views(ddp)
            self.troubled, self._offload_stays_until = True, None
            self.tell("rung", site, WHOLE, None, "all ranks drop DDP's second copy of the gradients (same result)")
        if not after_update and ranks.is_due("8bit") and not self.eight_bit.in_force(WHOLE):
            self.eight_bit.convert()
            self.troubled, self._offload_stays_until = True, None
            text = "8bit on all ranks: Adam's moments are kept in 8 bits. This is not exact: updates are rounded"
            self.tell("rung", site, WHOLE, None, text, warn="8bit")

    def _note_failure(self, situation: Situation) -> None:
        self.troubled = situation.site.failed = True
        self.report.failures += 1
        self.highest = max(self.highest, self.job.device.peak() or 0)
        self.job.device.free_cache()
        self.job.models.refresh()
        for adapter in self.job.adapters():
            adapter.careful = True
        situation.memory = diagnose(self.job, self.at_start, situation.live)
        self.postpone_probe()

    def _tuner_after_failure(self, situation: Situation) -> tuple[Tuner, Limits]:
        tuners, shape = situation.site.tuners, situation.shape
        if shape.rows * shape.size <= tuners.largest_whole:
            tuners.largest_whole = 0  # it used to fit, so something else has changed
        return tuners.add(shape), self._limits(situation.site, shape, situation.live)

    def _climb(
        self, situation: Situation, doubtful: bool, tuner: Tuner | None = None, limits: Limits | None = None
    ) -> None:
        leak = self._leak(situation)
        # One error may be a passing one, which is no reason to change the maths or to give up.
        reading, peak = situation.holders.reading, self.job.device.peak() or 0
        was_full = reading is not None and peak + (situation.oom.requested or 0) > reading.capacity
        confirmed = situation.repeats or situation.holders.deficit > 0 or (was_full and situation.failures > 0)
        passed_over: list[str] = []
        changed = False
        for trust_floor in (True, False):
            for rung in self._order(situation):
                reason = self._objection(rung, situation, trust_floor, leak, doubtful)
                if reason is not None:
                    passed_over += self._skip(rung, situation, reason)
                    continue
                if not confirmed and (rung.inexact(situation) or rung.name == "paged"):
                    return self._retry(situation)
                if self.job.ranks and rung.inexact(situation) and (waiting := self._agree(rung, situation)) is not None:
                    if waiting:
                        return None
                    continue
                self._apply(rung, situation, passed_over, tuner, limits)
                passed_over, changed = [], True
                situation.memory = diagnose(self.job, self.at_start, situation.live)
                if rung.only_saves_activations or not situation.holders.deficit:
                    return None
            if changed:
                return None
        if not confirmed:
            return self._retry(situation)
        if self._lift_cap is not None:
            self._lift_cap()
            self._lift_cap = None
            text = "exact rungs are not enough, so the driver may spill to system RAM again, which is slow"
            return self.tell("warning", situation.site, situation.setting, situation.phase, text, warn="spill")
        raise Stuck(None if doubtful else self._explain(situation, leak))

    def _order(self, situation: Situation) -> list[Rung]:
        names = list(self.job.options.ladder)
        if self.job.mixing and "accumulate" in names and "checkpoint" in names[names.index("accumulate") :]:
            names.remove("checkpoint")
            names.insert(names.index("accumulate"), "checkpoint")
        if situation.live and situation.phase != "optimizer" and "offload" in names:
            names.insert(0, names.pop(names.index("offload")))  # later steps will have a plan that needs no more
        return [self.rungs[name] for name in names]

    def _objection(
        self, rung: Rung, situation: Situation, trust_floor: bool, leak: str | None, doubtful: bool
    ) -> str | None:
        holders = situation.holders
        if rung.only_saves_activations and situation.live:
            return _TOO_LATE
        if rung.only_saves_activations and holders.deficit:
            # The floor counts gradients that unused parameters will never get, so it is doubted once all else fails.
            certain = holders.deficit > holders.gradients + holders.state_pending or rung.inexact(situation)
            if trust_floor or certain:
                return f"weights, gradients and optimizer state alone take {format_size(holders.floor)}"
        if (obstacle := rung.obstacle(situation)) is not None or not rung.inexact(situation):
            return obstacle
        if situation.must_be_exact:
            return "it would change the results of a step that doesn't train"
        if leak or doubtful:
            return "it would only put off a leak" if leak else "the error may not be about memory"
        if self._lift_cap is not None:
            return "the limit is oomguard's own cap against spilling"
        short = holders.deficit - rung.saves(situation)
        if short > 0 and "offload" in self.job.options.ladder and self.offload.obstacle(situation) is None:
            return (
                "it would not be enough, and offload is exact"
                if self.offload.saves(situation) > holders.deficit
                else None
            )
        return None

    def _agree(self, rung: Rung, situation: Situation) -> bool | None:
        """Before an inexact rung under DDP. None: take it now. Else, whether room was made to wait for the others."""
        ranks = self.job.ranks
        assert ranks is not None
        after = ranks.reductions + (2 if situation.live and situation.phase == "backward" else 1)
        if self._copying_replicas() and (rung is self.eight_bit or "views" not in ranks.wishes):
            ranks.wish("views", after)
        elif rung is not self.eight_bit:
            return None
        else:
            ranks.wish("8bit", after)
            if situation.before_backward and not situation.live:
                return None  # no update comes before the reduction at which the others will hear of it
        moved = self.offload.move_state(math.inf) if self.job.device.has_host else 0
        if moved:
            text = f"{format_size(moved)} of optimizer state waits in host memory until all ranks can change together"
            self.tell("rung", situation.site, situation.setting, situation.phase, f"{_headline(situation)}: {text}")
            self._offload_stays_until = situation.holders.reading.capacity if situation.holders.reading else None
        return bool(moved) if moved or rung is self.eight_bit else None

    def _copying_replicas(self) -> list[object]:
        members = [member for model in self.job.models.all() for member in model.modules()]
        return [member for member in members if is_ddp(member) and can_use_bucket_views(member)]

    def _apply(
        self, rung: Rung, situation: Situation, passed_over: list[str], tuner: Tuner | None, limits: Limits | None
    ) -> None:
        inexact, before = rung.inexact(situation), situation.setting
        if rung.name == "accumulate" and tuner and limits and limits.room is not None and not inexact:
            situation.fits = tuner.rows_that_fit(before, situation.shape, limits.room)
        change = rung.apply(situation)
        self.report.skipped.pop(rung.name, None)
        skipped = f". Skipped {'; '.join(passed_over)}" if passed_over else ""
        text = f"{_headline(situation)}. {rung.name}: {change}{skipped}"
        self.tell("rung", situation.site, situation.setting, situation.phase, text, warn=rung.name * inexact)

    def _skip(self, rung: Rung, situation: Situation, reason: str) -> list[str]:
        if (
            reason == USED_UP
            or (situation.live and rung.only_saves_activations)
            or rung.in_force(situation.setting)
            or self.report.skipped.get(rung.name) == reason
        ):
            return []
        self.report.skipped[rung.name] = reason
        self.tell("skip", situation.site, situation.setting, situation.phase, f"skipped {rung.name}: {reason}")
        return [f"{rung.name} ({reason})"]

    def _retry(self, situation: Situation) -> None:
        what = "finishing it in place" if situation.live else "trying once more with the cache freed"
        self.tell("retry", situation.site, situation.setting, situation.phase, f"{_headline(situation)}: {what}")

    def _leak(self, situation: Situation) -> str | None:
        reading = situation.holders.reading
        growth = self.leaks.growth(reading.capacity) if reading else 0
        if growth and "leak" not in self.report.warnings:
            self.tell("leak", situation.site, situation.setting, situation.phase, describe_leak(growth), warn="leak")
        return self.report.warnings["leak"] if growth else None

    def _explain(self, situation: Situation, leak: str | None) -> str:
        outcomes = {}
        for name, rung in self.rungs.items():
            if name not in self.job.options.ladder:
                outcomes[name] = "not on the ladder that was given"
            elif rung.in_force(situation.setting):
                limit = rung.obstacle(situation) if rung is self.offload else None
                outcomes[name] = "tried, and not enough" + ("" if limit in (None, USED_UP) else f": {limit}")
            else:
                outcomes[name] = f"skipped: {self.report.skipped.get(name, _TOO_LATE if situation.live else USED_UP)}"
        return explain(situation, self.job.steps, self.job.device.peak(), outcomes, leak)

    # Climbing back

    def _limits(self, site: Site, shape: Shape, live: bool = False) -> Limits:
        reading = self.job.device.reading()
        base = (self.at_start if live else self.baseline()) or 0
        if reading is not None and site.trains is not False and not site.visits:
            base += sum(adapter.state_bytes(self.job.device)[1] for adapter in self.job.adapters())
        room = int(reading.capacity * _HEADROOM) - base if reading else None
        may_slice = "accumulate" in self.job.options.ladder and not self.job.mixing
        return Limits(room, self.checkpoint.total, self.resolution.usable(shape), may_slice, site.slices_inexactly)

    def _schedule_probe(self) -> None:
        self._probe_gap = min(2 * self._probe_gap, _LAST_PROBE)
        self.postpone_probe()

    def postpone_probe(self) -> None:
        self._next_probe = self.job.steps + self._probe_gap

    def _give_back(self, site: Site, setting: Setting, probe_due: bool) -> bool:
        """Return offloaded weights and state to the device as far as the last step's peak leaves room."""
        self._gave_back = False
        if site.trains is False or not self.offload.holds_any():
            return False
        device = self.job.device
        reading, highest, self.highest = device.reading(), max(self.highest, device.peak() or 0), 0
        if reading is not None and self._offload_stays_until is not None:
            if reading.capacity < self._offload_stays_until * 1.05 and not probe_due:
                return False
            self._offload_stays_until = None
            self._schedule_probe()
        if reading is not None and not site.visits:
            return False  # nothing has been measured
        spare = reading.capacity * _HEADROOM - max(highest, reading.allocated) if reading else math.inf
        # Small amounts aren't worth a change of plan, and would make it restless.
        returned = self.offload.give_back(spare) if reading is None or spare > reading.capacity / 50 else 0
        if returned:
            self._gave_back = True
            self.tell("relax", site, setting, None, f"{format_size(returned)} returns from host memory to the device")
        return bool(returned)

    def _describe(self, setting: Setting, shape: Shape) -> str:
        passes = setting.passes(shape)
        parts = [f"the batch of {shape.rows} runs " + (f"in {passes} slices" if passes > 1 else "whole")]
        if setting.blocks:
            parts.append(f"{count(min(setting.blocks, self.checkpoint.total), 'block')} recomputed")
        if setting.offloaded:
            parts.append(f"{setting.offloaded:.0%} of saved activations in host memory")
        if setting.scale < 1:
            parts.append(f"at {setting.scale:.0%} resolution")
        return ", ".join(parts)


def _headline(situation: Situation) -> str:
    asked = f" (asking for {format_size(situation.oom.requested)})" if situation.oom.requested else ""
    return f"out of memory in {situation.phase}{asked}"
