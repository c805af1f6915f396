"""`Guard.state_dict()`, and starting from one. docs/reference.md gives the format."""

from __future__ import annotations

import logging
from dataclasses import asdict, replace
from typing import Any

from oomguard._job import Site
from oomguard._planner import Planner
from oomguard._report import log
from oomguard._step.structure import plain_name
from oomguard._tuner import WHOLE, Setting, Shape, Trial

VERSION = 1


def save(planner: Planner) -> dict[str, Any]:
    job = planner.job
    if job.hint is not None and not job.sites:
        return job.hint.state  # loaded, and not yet used
    adapters, reading = job.adapters(), job.device.reading()
    return {
        "version": VERSION,
        "step": job.steps,
        "capacity": reading.capacity if reading else None,
        "trainable": _trainable(planner),
        "rungs": [rung.name for rung in (planner.eight_bit, planner.paged) if rung.in_force(WHOLE)],
        "state_on_host": sum(adapter.storage.host_bytes for adapter in adapters),
        "weights_on_host": {
            plain_name(m): stream.on_host for m, stream in planner.offload.streams.items() if stream.count
        },
        "sites": {
            site.name: {
                "shapes": [
                    {"current": _dump(tuner.current), "failures": list(map(_dump, tuner.failures))}
                    for tuner in site.tuners.by_size.values()
                ],
            }
            for site in job.sites.values()
            if site.tuners.by_size
        },
    }


def load(planner: Planner, state: dict[str, Any]) -> None:
    if not isinstance(state, dict) or not isinstance(state.get("version"), int):
        raise ValueError("load_state_dict() takes what guard.state_dict() returned, and this has no version.")
    try:
        if state["version"] > VERSION:
            raise ValueError(f"format {state['version']} is from a newer oomguard")
        hint = Hint(planner, state)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        log(logging.WARNING, f"the saved plan can't be used ({error!r}), so the plan will be found again")
        return
    planner.job.hint, planner.job.steps = hint, hint.step
    planner.troubled |= bool(hint.sites or hint.rungs or hint.state_on_host or hint.weights_on_host)
    hint.apply_to_models()


class Hint:
    """A saved plan, applied piece by piece as the steps and models that it names turn up."""

    def __init__(self, planner: Planner, state: dict[str, Any]) -> None:
        self.planner, self.state = planner, state
        self.step, self.trainable, self.state_on_host = (int(state[k]) for k in ("step", "trainable", "state_on_host"))
        self.capacity = state["capacity"] and int(state["capacity"])
        self.rungs = [name for name in state["rungs"] if name in ("8bit", "paged")]
        self.weights_on_host = {name: int(size) for name, size in state["weights_on_host"].items()}
        self.sites = {
            name: [(_parse(shape["current"]), [*map(_parse, shape["failures"])]) for shape in site["shapes"]]
            for name, site in state["sites"].items()
        }

    def apply_to_site(self, site: Site) -> None:
        # One step under another name is most likely the same step.
        only = next(iter(self.sites)) if len(self.sites) == 1 and len(self.planner.job.sites) == 1 else None
        shapes = self.sites.pop(site.name if site.visits else only or site.name, [])
        ladder = self.planner.job.options.ladder
        for current, failures in shapes:
            # Inexact choices are left to be made again, by an error and with a warning, unless all is as it was.
            same = self._same_card()
            setting = Setting(
                current.setting.rows if "accumulate" in ladder else None,
                current.setting.blocks if "checkpoint" in ladder else 0,
                current.setting.offloaded if "offload" in ladder else 0.0,
            )
            tuner = site.tuners.add(current.shape)
            tuner.current, tuner.failures = replace(current, setting=setting), failures if same else []
        if shapes:
            self.planner.pace.postpone_probe()

    def apply_to_models(self) -> None:
        planner, job = self.planner, self.planner.job
        may_offload = "offload" in job.options.ladder and job.device.has_host
        for model in job.models.all() if may_offload else ():
            stream = planner.offload.stream_of(model)
            wanted = self.weights_on_host.pop(plain_name(model), 0) - stream.on_host
            stream.grow(wanted if wanted < (job.device.host_available() or 0) else 0)
        if not (self.rungs or self.state_on_host) or _trainable(planner) != self.trainable:
            return
        job.adapters(search=True)
        for rung in (planner.eight_bit, planner.paged):
            if rung.name in self.rungs and rung.name in job.options.ladder and self._same_card():
                rung.convert()
        if "8bit" in self.rungs and planner.eight_bit.in_force(WHOLE):
            text = "8bit, as in the saved plan: Adam's moments are kept in 8 bits. This is not exact"
            planner.tell("rung", Site("resumed"), WHOLE, None, text, warn="8bit")
        if may_offload and self.state_on_host:
            planner.offload.move_state(self.state_on_host)
        self.rungs, self.state_on_host = [], 0

    def _same_card(self) -> bool:
        reading = self.planner.job.device.reading()
        if reading is None or self.capacity is None:
            return reading is None and self.capacity is None
        return abs(reading.capacity - self.capacity) < self.capacity / 20


def _trainable(planner: Planner) -> int:
    return sum(parameter.numel() for parameter in planner.job.models.parameters() if parameter.requires_grad)


def _dump(trial: Trial) -> dict[str, Any]:
    return {"batch": trial.shape.rows, "sample_size": trial.shape.size, **asdict(trial.setting)}


def _parse(saved: dict[str, Any]) -> Trial:
    rows = saved["rows"] and max(1, int(saved["rows"]))
    setting = Setting(rows or None, int(saved["blocks"]), float(saved["offloaded"]), float(saved["scale"]))
    return Trial(setting, Shape(max(1, int(saved["batch"])), max(1, int(saved["sample_size"]))))
