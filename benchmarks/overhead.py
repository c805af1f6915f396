"""What the guard costs when nothing runs out of memory.

python benchmarks/overhead.py                                    one process, and the import
torchrun --standalone --nproc-per-node 2 benchmarks/overhead.py  DDP
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from workloads import DEVICE

from oomguard import oomguard
from oomguard.testing import limit_memory

IMPORT = "import torch, time; t = time.perf_counter(); from oomguard import oomguard; print(time.perf_counter() - t)"


def contenders(tensors, width, rows):
    blocks = [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(tensors // 4)]
    model = nn.Sequential(*blocks).to(DEVICE)
    model = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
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

    def block(*batch):
        with guard:
            step(*batch)

    # The unguarded step comes right after the decorator, which leaves nothing installed.
    steps = {"decorator": oomguard(step), "unguarded": step, "attempts": attempts, "with": block}
    return steps, (torch.randn(rows, width, device=DEVICE), torch.randn(rows, width, device=DEVICE))


def seconds(step, batch):
    start = time.perf_counter()
    step(*batch)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def report(tensors, rounds):
    steps, batch = contenders(tensors, *((1024, 4096) if DEVICE == "cuda" else (128, 128)))
    times = {name: [] for name in steps}
    for _ in range(rounds + 3):
        for name, step in steps.items():
            times[name].append(seconds(step, batch))
    peaks = {}
    for name, step in steps.items():
        with limit_memory("1024GiB") as memory:
            step(*batch), step(*batch)
        peaks[name] = memory.peak
    base = times.pop("unguarded")[3:]
    for name, its in times.items():
        ratio = statistics.median(t / b for t, b in zip(its[3:], base, strict=True))
        added = statistics.median(t - b for t, b in zip(its[3:], base, strict=True))
        cells = [tensors, f"{statistics.median(base) * 1e3:.0f} ms", name, f"{ratio:.3f}x", f"{added * 1e3:.2f} ms"]
        if not dist.is_initialized() or dist.get_rank() == 0:
            print("| " + " | ".join(map(str, cells)) + f" | {peaks[name] / peaks['unguarded']:.3f}x |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=150)
    rounds = parser.parse_args().rounds
    if "RANK" in os.environ:
        if DEVICE == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group()
        report(300, rounds)
        return
    print("| Tensors | Unguarded step | Form | Time | Added | Peak memory |\n|" + " --- |" * 6)
    report(300, rounds)
    report(3000, rounds // 8)
    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5)]
    print(f"Importing the guard after torch: {statistics.median(imports) * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
