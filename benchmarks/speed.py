"""Throughput under a memory limit: oomguard beside hand tuning and two peers.

    python benchmarks/speed.py [--plot docs/speed.png]

Each contender first finds its setting under the limit. Then all are timed in turn, round after round, each under the
same limit. On a CPU the limit is simulated, which adds a cost to every operator of every contender.
"""

import argparse
import gc
import logging
import statistics
import time

import torch
from accelerate.utils import find_executable_batch_size
from toma import simple
from workloads import DEVICE, WORKLOADS

from oomguard import oomguard
from oomguard.testing import limit_memory

SETTLING_STEPS = 6


def accumulate(job, batch, rows):
    """Hand-written gradient accumulation, in slices of `rows`."""
    job.optimizer.zero_grad()
    for part in zip(*(tensor.split(rows) for tensor in batch), strict=True):
        (job.loss(*part) * len(part[0]) / len(batch[0])).backward()


def fixed(job, rows, checkpointing):
    def step(*batch):
        job.set_checkpointing(checkpointing)
        try:
            accumulate(job, batch, rows)
        finally:
            job.set_checkpointing(False)
        job.optimizer.step()

    return step


def plain(job):
    def step(inputs, targets):
        job.optimizer.zero_grad()
        loss = job.loss(inputs, targets)
        loss.backward()
        job.optimizer.step()

    return step


def with_peer(job, search):
    """`search(run, rows)` calls `run` with smaller sizes until one fits.

    Both peers collect garbage at every call, so to their advantage they are called only until they have a size.
    """
    found = []

    def step(*batch):
        def run(rows):
            accumulate(job, batch, rows)
            found[:] = [rows]

        run(found[0]) if found else search(run, job.rows)
        job.optimizer.step()

    return step


def seconds(step, job, limit):
    with limit_memory(limit):
        job.occupy()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        step(*job.batch)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start


def fits(step, job, limit, steps=1):
    try:
        for _ in range(steps):
            seconds(step, job, limit)
    except RuntimeError:
        job.optimizer.zero_grad()
        return False
    return True


def fixed_settings(job, limit):
    """The two largest slice sizes that fit, and the largest with checkpointing. Smaller ones only add passes."""
    sizes = sorted({-(-job.rows // passes) for passes in range(1, job.rows + 1)}, reverse=True)
    settings = {}
    for checkpointing in (False, True):
        fitting = (rows for rows in sizes if fits(fixed(job, rows, checkpointing), job, limit))
        for _, rows in zip(range(1 if checkpointing else 2), fitting, strict=False):
            settings[f"{rows} rows" + ", checkpointing" * checkpointing] = fixed(job, rows, checkpointing)
    return settings


def measure(job, limit, rounds):
    """For each contender, its throughput over the best fixed setting's, as a median of the rounds' ratios."""
    settings = fixed_settings(job, limit)
    if not settings:
        return None
    guarded = oomguard(plain(job))
    others = {
        "oomguard": guarded,
        "accelerate": with_peer(job, lambda run, rows: find_executable_batch_size(run, rows)()),
        "toma": with_peer(job, simple.batch),
    }
    others = {
        name: step for name, step in others.items() if fits(step, job, limit, SETTLING_STEPS if step is guarded else 1)
    }
    steps = {**settings, **others}
    times = {name: [] for name in steps}
    gc.collect()
    gc.freeze()  # or a full collection over the libraries' own objects lands on whichever contender is running
    for turn in range(rounds):
        for name in list(steps)[:: -1 if turn % 2 else 1]:
            times[name].append(seconds(steps[name], job, limit))
    gc.unfreeze()
    best = min(settings, key=lambda name: statistics.median(times[name]))
    ratios = {name: statistics.median(b / t for b, t in zip(times[best], times[name], strict=True)) for name in others}
    failures = sum(event.kind in ("rung", "retry", "back") for event in guarded.guard.events)
    plan = guarded.guard.plan
    guarded.guard.close()
    return {
        "best": best,
        "ratios": ratios,
        "plan": plan,
        "failures": failures,
        "dies": not fits(plain(job), job, limit),
    }


def plot(results, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(9, 3.2), layout="constrained")
    for offset, name in enumerate(("oomguard", "accelerate", "toma")):
        heights = [result["ratios"].get(name, 0) for result in results.values()]
        axes.bar([index + (offset - 1) * 0.27 for index in range(len(results))], heights, 0.27, label=name)
    axes.axhline(1, color="black", linewidth=1, label="best fixed setting")
    axes.set_xticks(range(len(results)), [f"{name}\n{share:.0%}" for name, share in results], fontsize=8)
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU, simulated limit"
    axes.set(ylabel="throughput", ylim=(0, 1.3), title=f"Under a share of the unguarded peak ({where})")
    axes.legend(ncols=4, loc="upper center", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--plot", help="where to write the plot")
    arguments = parser.parse_args()
    logging.getLogger("oomguard").setLevel(logging.ERROR)
    print("| Workload | Limit | Unguarded | Best fixed | Guard's plan | Failures | oomguard | accelerate | toma |")
    print("|" + " --- |" * 9)
    results = {}
    for name in [arguments.only] if arguments.only else WORKLOADS:
        job = WORKLOADS[name]()
        with limit_memory("1024GiB") as memory:
            plain(job)(*job.batch), plain(job)(*job.batch)
        for share in (0.7, 0.4, 0.2):
            result = measure(job, int(memory.peak * share), arguments.rounds)
            if result is None:
                print(f"| {name} | {share:.0%} | dies | none fits | | | | | |")
                continue
            results[name, share], plan = result, result["plan"]
            ratios = [
                f"{result['ratios'][n]:.2f}x" if n in result["ratios"] else "dies"
                for n in ("oomguard", "accelerate", "toma")
            ]
            chosen = ", ".join([f"{plan.micro_batch} rows", *(rung for rung in plan.rungs if rung != "accumulate")])
            cells = [
                name,
                f"{share:.0%}",
                "dies" if result["dies"] else "fits",
                result["best"],
                chosen,
                result["failures"],
            ]
            print("| " + " | ".join(map(str, cells + ratios)) + " |", flush=True)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
