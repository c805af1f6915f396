"""Find the cheapest setting that fits, for each shape of batch. Knows nothing of tensors."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, replace

ALL_BLOCKS = 1 << 20

# Rough costs, in forward-and-backward passes over one sample. They only have to rank settings.
_PASS_COST, _RECOMPUTE_COST, _OFFLOAD_COST, _INEXACT_COST = 0.5, 0.33, 1.0, 100.0


@dataclass(frozen=True)
class Shape:
    rows: int
    size: int  # elements in each


@dataclass(frozen=True)
class Setting:
    """What is done about activations."""

    rows: int | None = None  # in the largest slice
    blocks: int = 0  # recomputed
    offloaded: float = 0.0  # share of saved activations
    scale: float = 1.0

    def passes(self, shape: Shape) -> int:
        return -(-shape.rows // self.rows) if self.rows else 1

    def sliced(self, shape: Shape, most: int) -> Setting:
        """The fewest, evenly sized slices of at most `most` rows."""
        passes = -(-shape.rows // max(1, most))
        return replace(self, rows=-(-shape.rows // passes) if passes > 1 else None)


WHOLE = Setting()


@dataclass(frozen=True)
class Usage:
    """What an attempt took, in bytes."""

    peak: int  # above what was there before, gradients included
    gradients: int
    blocks: dict[int, float] = field(default_factory=dict)  # what recomputing each block saves on one slice
    offloadable: float = 0.0


@dataclass(frozen=True)
class Trial:
    setting: Setting
    shape: Shape
    usage: Usage | None = None

    @property
    def volume(self) -> int:
        return (self.setting.rows or self.shape.rows) * self.shape.size

    def needs_as_much_as(self, other: Trial) -> bool:
        ours, theirs = self.setting, other.setting
        looser = ours.blocks <= theirs.blocks and ours.offloaded <= theirs.offloaded and ours.scale >= theirs.scale
        return looser and self.volume >= other.volume

    def setting_for(self, shape: Shape) -> Setting:
        return self.setting if self.setting.rows is None else self.setting.sliced(shape, self.volume // shape.size)


@dataclass(frozen=True)
class Limits:
    """What the tuner may choose among."""

    room: int | None  # bytes, or None with no readings
    blocks: int
    scales: tuple[float, ...]  # ascending, up to 1
    may_slice: bool
    slicing_is_inexact: bool


class Tuner:
    """What is known about batches of about one size."""

    def __init__(self, current: Trial) -> None:
        self.current = current
        self.good: Trial | None = None
        self.earlier: Trial | None = None  # a measurement at another slice size, which gives the slope
        self.failures: list[Trial] = []
        self.trusts_readings = True
        self.predicted = False  # whether `current` came from readings
        self.settled: Shape | None = None
        self.room_at_failure: int | None = None

    def is_known_to_fail(self, setting: Setting, shape: Shape) -> bool:
        trial = Trial(setting, shape)
        return any(trial.needs_as_much_as(failure) for failure in self.failures)

    def failed(self, trial: Trial, room: int | None) -> Setting | None:
        """Note a failure, and return the setting that worked before if it may still work."""
        self.failures = [*(f for f in self.failures if not f.needs_as_much_as(trial)), trial][-32:]
        self.trusts_readings &= not self.predicted
        self.settled, self.predicted, self.room_at_failure = None, False, room
        if self.good is None or self.is_known_to_fail(self.good.setting_for(trial.shape), trial.shape):
            return None
        back = self.good.setting_for(trial.shape)
        return back if Trial(trial.setting, trial.shape).needs_as_much_as(Trial(back, trial.shape)) else None

    def succeeded(self, trial: Trial) -> None:
        self.failures = [failure for failure in self.failures if not trial.needs_as_much_as(failure)]
        self.predicted = False
        if trial.shape.rows < self.current.shape.rows:
            return  # an epoch's short last batch says little
        good = self.good
        if good is not None and good.usage and trial.usage and trial.usage.peak < 0.97 * good.usage.peak:
            self.settled = None
        if good is not None and replace(good.setting, rows=None) != replace(trial.setting, rows=None):
            self.earlier = None
        elif good is not None and good.volume != trial.volume:
            self.earlier = good
        if trial.setting.rows or not self.current.setting.rows:  # a batch that was small enough to run whole aside
            self.current = trial
        self.good = trial

    def forget_failures(self) -> None:
        self.failures, self.settled, self.trusts_readings, self.room_at_failure = [], None, True, None

    def loosen(self, shape: Shape, limits: Limits) -> Setting:
        """A cheaper setting than the last good one if there may be one, else the current one."""
        now = self.current.setting_for(shape)
        if self.settled == shape or self.good is None or shape.rows < self.current.shape.rows:
            return now
        if self.good.setting_for(shape) != now and self.good.volume != self.current.volume:
            return now
        if limits.room is not None and self.good.usage is not None and self.trusts_readings:
            better = self._cheapest_predicted(now, shape, limits)
            self.predicted = better != now
        else:
            better = self._halfway(now, shape, limits)
        if better == now:
            self.settled = shape
        else:
            self.current = Trial(better, shape)
        return better

    def one_notch_looser(self, shape: Shape, limits: Limits) -> Setting | None:
        """For finding out whether the pressure has gone. None where readings say that it hasn't."""
        now = self.current.setting_for(shape)
        notch = next((line[0] for line in _looser(now, shape, limits) if line), None)
        if notch is None or limits.room is None or self.good is None or self.good.usage is None:
            return notch
        return notch if self.predict(notch, shape) <= limits.room else None

    def predict(self, setting: Setting, shape: Shape) -> float:
        """Bytes needed. Errs on the high side, and comes closer with each measurement."""
        good, earlier = self.good, self.earlier
        assert good is not None and good.usage is not None
        usage = good.usage
        growth = Trial(setting, shape).volume * setting.scale**2 / (good.volume * good.setting.scale**2)
        kept = sum(saved for index, saved in usage.blocks.items() if setting.blocks <= index < good.setting.blocks)
        kept += usage.offloadable * (good.setting.offloaded - setting.offloaded)
        per_growth: float = max(usage.peak - usage.gradients, usage.peak / 10)
        if earlier is not None and earlier.usage is not None and growth > 1:
            slope = (usage.peak - earlier.usage.peak) / (1 - earlier.volume / good.volume)
            per_growth = slope if per_growth / 4 < slope < per_growth else per_growth
        return usage.peak + per_growth * (growth - 1) + kept * growth

    def offload_budget(self, setting: Setting, shape: Shape) -> float:
        """The bytes of saved activations that make up the setting's share of one slice's."""
        if setting.offloaded == 1 or self.good is None or self.good.usage is None:
            return math.inf
        return setting.offloaded * self.good.usage.offloadable * Trial(setting, shape).volume / self.good.volume

    def rows_that_fit(self, setting: Setting, shape: Shape, room: int) -> int | None:
        """After a failure that the last measurement explains, the largest slice that it says will fit."""
        if self.good is None or self.good.usage is None or self.predict(setting, shape) <= room:
            return None
        sizes = _slice_sizes(shape.rows)
        return max((rows for rows in sizes if self.predict(setting.sliced(shape, rows), shape) <= room), default=1)

    def _cheapest_predicted(self, now: Setting, shape: Shape, limits: Limits) -> Setting:
        assert limits.room is not None
        scales, shares, rows, blocks = ([now, *line] for line in _looser(now, shape, limits))
        if limits.may_slice and not limits.slicing_is_inexact and len(scales) + len(shares) > 2:
            rows = [now.sliced(shape, most) for most in _slice_sizes(shape.rows)]  # giving those up may take smaller
        candidates = [
            Setting(r.rows, b.blocks, o.offloaded, s.scale)
            for s, o, r, b in itertools.product(scales, shares, rows, blocks)
        ]
        for candidate in sorted(candidates, key=lambda setting: _cost(setting, shape, limits)):
            if candidate == now or (
                self.predict(candidate, shape) <= limits.room and not self.is_known_to_fail(candidate, shape)
            ):
                return candidate
        return now

    def _halfway(self, now: Setting, shape: Shape, limits: Limits) -> Setting:
        for line in _looser(now, shape, limits):
            untried = [setting for setting in line if not self.is_known_to_fail(setting, shape)]
            if limits.room is not None and self.good is not None and self.good.usage is not None:
                untried = [setting for setting in untried if self.predict(setting, shape) <= limits.room]
            if untried:
                return untried[-1] if len(untried) == len(line) else untried[len(untried) // 2]
        return now


def _slice_sizes(rows: int) -> list[int]:
    return sorted({-(-rows // passes) for passes in range(1, rows + 1)} | {1})


def _looser(now: Setting, shape: Shape, limits: Limits) -> list[list[Setting]]:
    """For each thing that can be given up, the most harmful first, the settings from `now` to doing without."""
    inexact = limits.slicing_is_inexact and now.rows
    return [
        [replace(now, scale=scale) for scale in limits.scales if scale > now.scale],
        [replace(now, offloaded=eighths / 8) for eighths in reversed(range(math.ceil(now.offloaded * 8)))],
        [now.sliced(shape, rows) for rows in _slice_sizes(shape.rows) if now.rows and rows > now.rows],
        [replace(now, blocks=blocks) for blocks in reversed(range(0 if inexact else min(now.blocks, limits.blocks)))],
    ]


def _cost(setting: Setting, shape: Shape, limits: Limits) -> float:
    passes = setting.passes(shape)
    inexact = (1 - setting.scale) * 10 + (limits.slicing_is_inexact and passes > 1)
    return (
        _PASS_COST * passes / max(1, shape.rows)
        + _RECOMPUTE_COST * min(1, setting.blocks / max(1, limits.blocks))
        + _OFFLOAD_COST * setting.offloaded
        + _INEXACT_COST * inexact
    )


class Tuners:
    """One tuner for each size of sample that has had trouble, so that other batches stay whole."""

    def __init__(self) -> None:
        self.by_size: dict[int, Tuner] = {}
        self.largest_whole = 0  # volume

    def find(self, shape: Shape) -> Tuner | None:
        key, whole = _key(shape), Trial(WHOLE, shape)
        if key in self.by_size or not self.by_size or whole.volume <= self.largest_whole:
            return self.by_size.get(key)
        # A size not seen before starts from the nearest that was: memory goes roughly by rows times size.
        nearest = self.by_size[min(self.by_size, key=lambda other: abs(other - key))]
        if not nearest.is_known_to_fail(WHOLE, shape):
            return None
        tuner, borrowed = self.add(shape), nearest.current
        if shape.size < borrowed.shape.size:  # what else that size needed, this one may not
            borrowed = replace(borrowed, setting=replace(borrowed.setting, scale=1.0))
        tuner.current = Trial(borrowed.setting_for(shape), shape)
        tuner.failures, tuner.room_at_failure = list(nearest.failures), nearest.room_at_failure
        return tuner

    def add(self, shape: Shape) -> Tuner:
        return self.by_size.setdefault(_key(shape), Tuner(Trial(WHOLE, shape)))

    def drop(self, shape: Shape) -> None:
        self.by_size.pop(_key(shape), None)


def _key(shape: Shape) -> int:
    return round(8 * math.log2(shape.size))
