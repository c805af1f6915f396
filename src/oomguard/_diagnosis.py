"""Work out what holds the memory, and explain it when nothing helps."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from torch.optim import Optimizer

from oomguard._internals.distributed import is_ddp
from oomguard._job import Job, instances_of
from oomguard._memory.holders import Holders, bytes_on
from oomguard._memory.sizes import format_size
from oomguard._rungs import Situation
from oomguard._rungs.offload import bystanders, unseen_models
from oomguard._step.parking import live_graphs
from oomguard._step.structure import plain_name

_CARDS = (8, 12, 16, 24, 32, 40, 48, 80, 96, 141, 192)  # GB


def diagnose(job: Job, at_start: int | None, live: bool) -> Holders:
    """`at_start` is what was allocated when the step began. With `live`, the step's own tensors are still there."""
    holders = _count(job, at_start, live)
    if holders.reading is None or holders.other < holders.reading.capacity / 10:
        return holders
    if not holders.trainable and holders.other > holders.reading.capacity / 2 and not job.options.model:
        _meet_trained_models(job)  # the error came before the first step reached them
        holders = _count(job, at_start, live)
    idle: Counter[str] = Counter(holders.frozen)
    for model in bystanders(job):
        idle[plain_name(model)] += bytes_on(job.device, [*model.parameters(), *model.buffers()])
    named = idle.total() - sum(holders.frozen.values())
    return replace(holders, frozen=dict(idle), other=max(0, holders.other - named))


def _meet_trained_models(job: Job) -> None:
    groups = [group for optimizer in instances_of(Optimizer) for group in vars(optimizer).get("param_groups", ())]
    trained = {id(parameter) for group in groups for parameter in group["params"] if parameter.requires_grad}
    for model in unseen_models(job, lambda model: not trained.isdisjoint(map(id, model.parameters()))):
        job.models.add(model)


def _count(job: Job, at_start: int | None, live: bool) -> Holders:
    device, parameters = job.device, job.models.parameters()
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    frozen: Counter[str] = Counter()
    buckets = 0
    for model in job.models.all():
        weights = [*(p for p in model.parameters() if not p.requires_grad), *model.buffers()]
        frozen[plain_name(model)] += bytes_on(device, weights)
        copying = [member for member in model.modules() if is_ddp(member) and not member.gradient_as_bucket_view]
        buckets += bytes_on(device, [p for ddp in copying for p in ddp.parameters() if p.requires_grad])
    reading = device.reading()
    states = [adapter.state_bytes(device) for adapter in job.adapters(search=reading is not None)]
    size, state = bytes_on(device, trainable), sum(resident for resident, _ in states)
    known = size + sum(frozen.values()) + state + buckets
    held = bytes_on(device, [parameter.grad for parameter in trainable])
    known += size if live else held
    other = max(0, min(at_start or 0, reading.allocated) - known) if reading else 0
    pending = sum(pending for _, pending in states)
    return Holders(size, dict(+frozen), size, state, pending, buckets, other, reading, held)


def describe_leak(growth: int) -> str:
    graphs = len(live_graphs())
    cause = (
        f"{graphs} tensors still hold autograd graphs: keep `loss.item()` or `.detach()` in totals and lists"
        if graphs > 3
        else "look for a list or cache that keeps outputs on the device, and store `.cpu()` copies"
    )
    return f"memory grows by {format_size(growth)} every step, which looks like a leak. Likely cause: {cause}"


def cards_for(holders: Holders, activations: int, capacity: int) -> int | None:
    """How many devices FSDP would need with no offloading, or None if no number would do."""
    room = capacity - activations - holders.other
    sharded = holders.floor - holders.other - holders.buckets
    return max(2, math.ceil(sharded / room)) if room > 0 else None


def explain(situation: Situation, step: int, peak: int | None, rungs: dict[str, str], leak: str | None) -> str:
    """The text of `LadderExhausted`."""
    holders, reading = situation.holders, situation.holders.reading
    requested = situation.oom.requested or 0
    in_use = holders.resident + (holders.gradients if situation.phase != "forward" else holders.gradients_held)
    activations = max(0, peak + requested - in_use) if peak is not None and not holders.deficit else 0
    needed = max(holders.floor, (peak or 0) + requested, in_use + activations)
    rows = [
        ("trainable weights", holders.trainable),
        *((f"frozen weights of {name}", size) for name, size in holders.frozen.items() if size * 200 > needed),
        ("gradients", holders.gradients),
        ("optimizer state", holders.state),
        ("optimizer state, yet to be allocated", holders.state_pending),
        ("DDP buckets", holders.buckets),
        ("activations, at least", activations),
        ("the batch and other tensors", holders.other),
        ("fragmentation", reading.fragmented if reading else 0),
        ("other processes", reading.other_processes if reading else 0),
    ]
    available = f", and {format_size(reading.capacity)} is available" if reading else ""
    lines = [
        f"Step {step} ran out of memory in {situation.phase}, and nothing on the ladder makes it fit.",
        f"This job needs at least {format_size(needed)}{available}.",
        "What holds the memory:",
        *(f"  {format_size(size):>10}  {name}" for name, size in rows if size),
        "The ladder:",
        *(f"  {name}: {outcome}" for name, outcome in rungs.items()),
        "What would help:",
        *(f"  - {advice}" for advice in _advice(situation, needed, activations, leak)),
    ]
    return "\n".join(lines)


def _advice(situation: Situation, needed: int, activations: int, leak: str | None) -> list[str]:
    holders, reading = situation.holders, situation.holders.reading
    advice = [f"Fix the leak: {leak}."] if leak else []
    if reading is not None and reading.other_processes > reading.capacity / 20:
        who = "process " + ", ".join(map(str, reading.process_ids)) if reading.process_ids else "the other processes"
        advice.append(f"Close {who}, which would free {format_size(reading.other_processes)}.")
    if reading is not None and reading.fragmented > reading.capacity / 20:
        advice.append("Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, against fragmentation.")
    card = next((size for size in _CARDS if size * 1e9 * 0.97 > needed), None)
    fits_by_size = reading is None or card is None or card * 1e9 < reading.capacity or needed < 4e9
    advice.append(f"A card with more than {format_size(needed)}." if fits_by_size else f"A card of {card} GB or more.")
    cards = cards_for(holders, activations, reading.capacity) if reading else None
    if cards is not None and holders.floor > needed / 2:
        advice.append(f"FSDP over {cards} or more cards of this size.")
    training = holders.gradients + holders.state + holders.state_pending
    if situation.trains and training > needed / 4:
        advice.append(f"A LoRA, which would save most of the {format_size(training)} of gradients and optimizer state.")
    if activations > needed / 4 or reading is None:
        advice.append("Shorter sequences or smaller images, or a memory-efficient attention or loss.")
    return advice
