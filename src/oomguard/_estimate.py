"""`oomguard.estimate`: run a step on fake tensors, under the simulator and through the real guard."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from oomguard._diagnosis import diagnose
from oomguard._guard import Guard, _after_attempts
from oomguard._internals.fake import fake_tensors
from oomguard._job import Site
from oomguard._memory.errors import Oom
from oomguard._memory.simulator import Simulator
from oomguard._memory.sizes import format_size, parse_size
from oomguard._options import parse_options
from oomguard._patches import patch, undo_all
from oomguard._records import LadderExhausted, Plan
from oomguard._report import count, logger
from oomguard._rungs import Situation
from oomguard._step import clock
from oomguard._step.rollback import RandomState
from oomguard._tuner import WHOLE, Setting, Shape

Build = Callable[[], tuple[Callable[..., Any], Any]]

_LONGEST_WINDOW = 128  # calls of the step between updates
_MOST_UPDATES = 6  # for a plan to settle


@dataclass(frozen=True)
class Estimate:
    """Simulated bytes of tensors. A real card also needs room for its driver and for fragmentation."""

    peak: int  # unguarded
    peaks: dict[str, int]  # with each rung that applies taken to its limit, on top of those before it
    least: int  # the lowest of those at full resolution
    memory: int | None = None
    plan: Plan | None = None  # on a card of `memory` bytes
    failures: int = 0  # out-of-memory errors on the way to it
    problem: str | None = None  # why there is no plan

    def __str__(self) -> str:
        rows = [("unguarded", self.peak), *((f"+ {name}", size) for name, size in self.peaks.items())]
        lines = [
            "Simulated peak memory:",
            *(f"  {name:<13}{format_size(size):>11}" for name, size in rows),
            f"The job needs at least {format_size(self.least)}.",
        ]
        if self.memory is None:
            return "\n".join(lines)
        if self.plan is None:
            outcome = f"nothing fits. {self.problem}"
        elif self.plan.rungs:
            slices = f", in slices of up to {self.plan.micro_batch}" if self.plan.micro_batch else ""
            exact = "exact" if self.plan.exact else "not exact"
            outcome = f"{', '.join(self.plan.rungs)}{slices} ({exact}), after {count(self.failures, 'failed attempt')}."
        else:
            outcome = "it fits with no rung."
        return "\n".join([*lines, f"In {format_size(self.memory)}: {outcome}"])


def estimate(build: Build, *, memory: int | float | str | None = None, **options: Any) -> Estimate:
    """How much memory a step needs, and its plan on a card of size `memory`. Takes no GPU and no weights.

    `build()` makes the model, its optimizer and a batch, and returns `(step, arguments)`: a tuple of arguments, or
    a dict of keyword arguments. The options are those of `oomguard`.
    """
    if not callable(build) or isinstance(build, torch.nn.Module):
        raise TypeError(f"estimate() takes a function that returns (step, arguments), not a {type(build).__name__}.")
    parse_options(options)
    limit = None if memory is None else parse_size(memory)
    with _rehearsal(build, options, _Unlimited(sys.maxsize)) as rehearsal:
        peak, peaks = rehearsal.peaks()
    least = min([peak, *(size for name, size in peaks.items() if name != "resolution")])
    result = Estimate(peak, peaks, least, limit)
    if limit is None:
        return result
    with _rehearsal(build, options, Simulator(sys.maxsize)) as rehearsal:
        rehearsal.card.limit = limit  # only now, as if a model that is too large had gone through `guard.place`
        try:
            result = replace(result, plan=rehearsal.settled_plan())
        except LadderExhausted as error:
            result = replace(result, problem=str(error))
        return replace(result, failures=rehearsal.job.report.failures)


class _Unlimited(Simulator):
    def reading(self) -> Any:
        return None  # or the guard would spend the endless room on prefetching


class _Rehearsal:
    def __init__(self, call: Callable[[], Any], guard: Guard, card: Simulator) -> None:
        self.call, self.guard, self.card = call, guard, card
        self.job, self.planner = guard._job, guard._planner

    def update(self) -> int:
        """Run the step up to its next update, and return the peak."""
        self.card.reset_peak()
        self.card.high_water = self.card.allocated()
        updates: list[None] = []
        with register_optimizer_step_post_hook(lambda *_: updates.append(None)):
            for _ in range(_LONGEST_WINDOW):
                self.call()
                trains = any(parameter.grad is not None for parameter in self.job.models.parameters())
                if updates or not (trains and self.job.adapters(search=True)):
                    return self.card.high_water
        raise ValueError("The step never calls optimizer.step(), so its state can't be counted. Include the update.")

    def peaks(self) -> tuple[int, dict[str, int]]:
        setting, seen = WHOLE, (Site("unseen"), Shape(0, 1))

        def choose(site: Site, shape: Shape) -> Setting:
            nonlocal seen
            seen = site, shape
            return setting

        self.planner.pace.choose = choose  # type: ignore[method-assign]
        unguarded, peaks = max(self.update(), self.update()), {}  # the second has the optimizer's state throughout
        self.planner.troubled = True
        for adapter in self.job.adapters():
            adapter.chunked = True  # as after any OOM in a foreach update, which takes no rung
        for name in sorted(self.job.options.ladder, key="resolution".__eq__):
            if name == "resolution":
                setting = replace(setting, scale=self.job.options.min_resolution)
                with suppress(RuntimeError, ValueError, AssertionError):  # how models reject a size
                    if seen[0].trains and (size := self.update()) and name in self.guard.plan.rungs:
                        peaks[name] = size
                continue
            rung, situation = self.planner.rungs[name], Situation(*seen, setting, "forward", Oom(""), False, 0)
            situation.trains, situation.memory = bool(situation.site.trains), diagnose(self.job, None, live=False)
            while rung.obstacle(situation) is None:
                rung.apply(situation)
            if rung.in_force(setting := situation.setting):
                peaks[name] = self.update()
        return unguarded, peaks

    def settled_plan(self) -> Plan:
        self.update()
        for _ in range(_MOST_UPDATES):
            before = self.guard.events[-1:]
            self.update()
            if self.guard.events[-1:] == before:
                break
        return self.guard.plan


def _guard_of(step: Any) -> Guard | None:
    """The guard that decorates the step, or that its code names."""
    found = [getattr(step, "guard", None), *getattr(getattr(step, "__self__", None), "__dict__", {}).values()]
    if inspect.isfunction(step) or inspect.ismethod(step):
        named = inspect.getclosurevars(step)
        found += [*named.nonlocals.values(), *named.globals.values()]
    return next((value for value in found if isinstance(value, Guard)), None)


@contextmanager
def _rehearsal(build: Build, options: dict[str, Any], card: Simulator) -> Iterator[_Rehearsal]:
    with ExitStack() as stack:
        stack.callback(RandomState(torch.device("cpu")).restore)
        stack.callback(patch(clock, "steps_begun", clock.steps_begun))
        stack.callback(patch(logger, "disabled", True))
        stack.callback(undo_all, _after_attempts)
        stack.enter_context(fake_tensors())
        stack.enter_context(card.running())
        built = build()
        if not (isinstance(built, tuple) and len(built) == 2 and callable(built[0])):
            raise TypeError("build() must return the step function and its arguments: `return step, (images, labels)`.")
        step, given = built
        own = _guard_of(step)
        inherited = {**vars(own._job.options), "on_event": None} if own else {}
        options = {**inherited, **options}
        if options.get("reduction") in (None, "auto"):
            options["reduction"] = "mean"  # telling one loss from another takes values
        guard = Guard(**options)
        if own:  # it may go on to guard a real run, so it only borrows this one's insides
            stack.callback(vars(own).update, dict(vars(own)))
            vars(own).update(vars(guard))
        else:
            step = guard(step)
        args, kwargs = ((), given) if type(given) is dict else (given if type(given) is tuple else (given,), {})
        yield _Rehearsal(lambda: step(*args, **kwargs), guard, card)
