"""What the user is told: log lines, events and the summary."""

from __future__ import annotations

import contextlib
import itertools
import logging
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from oomguard._records import Event, Plan

_KEPT_EVENTS = 200


class _UnlessConfigured(logging.Handler):
    """Prints to stderr until the user sets up logging, and from then on leaves it to their handlers."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not (logger.propagate and logging.getLogger().handlers):
            print(self.format(record), file=sys.stderr, flush=True)


logger = logging.getLogger("oomguard")
logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def log(level: int, text: str) -> None:
    if logger.isEnabledFor(level):
        bars = sys.modules.get("tqdm")
        with bars.tqdm.external_write_mode(file=sys.stderr) if bars else contextlib.nullcontext():
            logger.log(level, "oomguard: %s", text)


@dataclass(frozen=True)
class Training:
    """The latest training step that needed help, in the terms of a script's own settings."""

    plan: Plan
    batch: int
    accumulates: bool  # ordinary gradient accumulation would give the same gradient
    scale: float
    needed_help: bool  # itself, and not only a validation pass beside it


class Report:
    def __init__(self, on_event: Callable[[Event], object] | None) -> None:
        self.on_event = on_event
        self.events: deque[Event] = deque(maxlen=_KEPT_EVENTS)
        self.plan = Plan()
        self.failures = 0
        self.skipped: dict[str, str] = {}  # why each rung was last passed over
        self.warnings: dict[str, str] = {}  # by topic
        self.training: Training | None = None
        self.flags: set[str] | None = None  # that the script takes, under `oomguard run`
        self.forward: Callable[..., None] | None = None  # to rank 0

    def emit(self, event: Event, level: int = logging.INFO) -> None:
        self.events.append(event)
        if self.forward is not None:
            self.forward(event=event.kind, step=event.step, phase=event.phase, message=event.message, level=level)
        else:
            log(level, f"step {event.step}: {event.message}")
        if self.on_event is not None:
            self.on_event(event)

    def warn(self, topic: str, event: Event) -> None:
        """A WARNING the first time for each topic. The summary repeats it."""
        first = topic not in self.warnings
        self.warnings.setdefault(topic, event.message)
        self.emit(event, logging.WARNING if first else logging.INFO)

    def hear(self, message: dict[str, Any]) -> None:
        log(message["level"], f"rank {message['rank']}, step {message['step']}: {message['message']}")
        if message["level"] >= logging.WARNING and message["rank"]:
            self.warnings.setdefault(f"rank {message['rank']}", f"rank {message['rank']}: {message['message']}")

    def summary(self, steps: int) -> str:
        if not (self.failures or self.warnings or self.training):
            return f"oomguard: {count(steps, 'step')}, no out-of-memory error, nothing changed."
        plan = self.training.plan if self.training else self.plan
        slices = f", in slices of up to {plan.micro_batch}" if plan.micro_batch else ""
        lines = [
            f"oomguard: {count(steps, 'step')}, {count(self.failures, 'out-of-memory error')}.",
            f"Plan: {', '.join(plan.rungs) or 'no rung in force'}{slices} ({'exact' if plan.exact else 'not exact'}).",
            *(f"Warning: {text}" for text in self.warnings.values()),
            *(f"Skipped {rung}: {reason}." for rung, reason in self.skipped.items() if rung not in plan.rungs),
        ]
        if self.training is not None and self.training.plan.rungs and self.training.needed_help:
            lines += _permanent(self.training, self.flags)
        return "\n".join(lines)


def count(number: int, thing: str) -> str:
    return f"{number} {thing}{'' if number == 1 else 's'}"


def _permanent(training: Training, flags: set[str] | None) -> list[str]:
    """The settings that would do the same without the guard."""

    def flag(*names: str) -> str | None:
        return names[0] if flags is None else next((name for name in names if name in flags), None)

    plan, paste, words, notes = training.plan, [], [], []
    if plan.micro_batch and training.accumulates:
        rows = max(n for n in range(1, plan.micro_batch + 1) if training.batch % n == 0)
        steps = training.batch // rows * _value_on_command_line("--gradient_accumulation_steps", 1)
        size = flag("--train_batch_size", "--per_device_train_batch_size", "--batch_size", "--batch-size")
        accumulate = flag("--gradient_accumulation_steps", "--gradient-accumulation-steps", "--grad_accum_steps")
        if size and accumulate:
            # A script may put several rows in the batch for each example, as prior preservation does.
            given = _value_on_command_line(size, training.batch)
            paste.append(f"{size} {max(1, rows * given // training.batch)} {accumulate} {steps}")
        else:
            words.append(f"a batch size of {rows} with {steps} steps of gradient accumulation")
    elif plan.micro_batch:
        notes.append("Keep the guard for the slicing: plain gradient accumulation may give this step another gradient.")
    for rung, option, text in (
        ("checkpoint", flag("--gradient_checkpointing", "--gradient-checkpointing"), "gradient checkpointing"),
        ("8bit", flag("--use_8bit_adam"), "bitsandbytes' AdamW8bit"),
        ("paged", None, "a paged optimizer from bitsandbytes"),
        ("offload", None, "offloading to host memory"),
        ("resolution", None, f"images at {training.scale:.0%} of their size"),
    ):
        if rung in plan.rungs:
            paste += [option] if option else []
            words += [] if option else [text]
    settings = [" ".join(paste)] * bool(paste) + words
    return [f"To make it permanent: {'; '.join(settings)}"] * bool(settings) + notes


def _value_on_command_line(name: str, default: int) -> int:
    words = [word for argument in sys.argv for word in argument.split("=", 1)]
    values = [value for key, value in itertools.pairwise(words) if key.replace("-", "_") == name.replace("-", "_")]
    return int(values[-1]) if values and values[-1].isdigit() else default
