"""What the guard costs when nothing runs out of memory.

python benchmarks/overhead.py                                    one process, and the import
torchrun --standalone --nproc-per-node 2 benchmarks/overhead.py  DDP and FSDP2
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from workloads import DEVICE

from oomguard import oomguard
from oomguard.testing import limit_memory

WARM_UP = 18
TIMED = "import torch, time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


def contenders(tensors, width, rows, parallel=None):
    norm = nn.BatchNorm1d if parallel == "DDP, BatchNorm" else nn.LayerNorm
    blocks = [nn.Sequential(nn.Linear(width, width), norm(width), nn.GELU()) for _ in range(tensors // 4)]
    model = nn.Sequential(*blocks).to(DEVICE)
    if parallel in ("DDP", "DDP, BatchNorm"):
        model = nn.parallel.DistributedDataParallel(model)
    elif parallel == "FSDP2":
        model = nn.Sequential(*(model[start : start + 15] for start in range(0, len(model), 15)))
        for module in (*model, model):
            fully_shard(module, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))
    optimizer, guard = torch.optim.AdamW(model.parameters(), lr=1e-6), oomguard()

    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    def attempts(*batch):
        optimizer.zero_grad()
        for attempt in guard.attempts(*batch):
            with attempt as (x, y):
                nn.functional.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        guard._protecting()  # or it would go on protecting the updates of the unguarded step

    def block(*batch):
        with guard:
            step(*batch)

    steps = {"decorator": oomguard(step), "unguarded": step, "attempts": attempts, "with": block}
    return steps, (torch.randn(rows, width, device=DEVICE), torch.randn(rows, width, device=DEVICE))


def seconds(step, batch):
    start = time.perf_counter()
    step(*batch)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def report(tensors, rows, rounds, parallel=None):
    steps, batch = contenders(tensors, *((1024, 32 * rows) if DEVICE == "cuda" else (128, rows)), parallel)
    times = {name: [] for name in steps}
    gc.collect()
    gc.freeze()  # or a full collection over torch's own objects lands on whichever form is running
    for turn in range(rounds + WARM_UP):
        for name in (
            ("unguarded", "decorator", "attempts", "with")
            if turn % 2
            else ("attempts", "decorator", "unguarded", "with")
        ):
            times[name].append(seconds(steps[name], batch))
    peaks = {}
    for name, step in steps.items():
        with limit_memory("1024GiB") as memory:
            step(*batch), step(*batch)
        peaks[name] = memory.peak
    base = times.pop("unguarded")[WARM_UP:]
    for name, its in times.items():
        ratio = statistics.median(t / b for t, b in zip(its[WARM_UP:], base, strict=True))
        added = statistics.median(t - b for t, b in zip(its[WARM_UP:], base, strict=True))
        cells = [
            f"{tensors} {parallel or ''}".strip(),
            f"{statistics.median(base) * 1e3:.0f} ms",
            name,
            f"{ratio:.3f}x",
            f"{added * 1e3:.2f} ms",
        ]
        if not dist.is_initialized() or dist.get_rank() == 0:
            print("| " + " | ".join(map(str, cells)) + f" | {peaks[name] / peaks['unguarded']:.3f}x |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=300)
    rounds = parser.parse_args().rounds
    if "RANK" in os.environ:
        if DEVICE == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group()
        report(300, 512, rounds // 3, "DDP")
        report(300, 512, rounds // 3, "DDP, BatchNorm")
        report(300, 512, rounds // 15, "FSDP2")
        return
    print("| Tensors | Unguarded step | Form | Time | Added | Peak memory |\n|" + " --- |" * 6)
    report(300, 128, rounds)
    report(300, 1024, rounds // 3)
    report(3000, 128, rounds // 8)
    with tempfile.TemporaryDirectory() as cache:  # of bytecode, which an installed package has
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        for statement in ("import oomguard", "from oomguard import oomguard"):
            command = [sys.executable, "-c", TIMED.format(statement)]
            times = [float(subprocess.check_output(command, env=environment)) for _ in range(5)]
            print(f"`{statement}` after torch: {statistics.median(times) * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
