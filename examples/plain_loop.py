"""A small convolutional network learns handwritten digits. The decorator is the only change.

python examples/plain_loop.py --memory 24MiB
"""

import argparse
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from oomguard import oomguard
from oomguard.testing import limit_memory


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.GELU())


def main(args):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    digits = load_digits()
    pictures = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    loader = DataLoader(TensorDataset(pictures, torch.tensor(digits.target)), args.batch_size, shuffle=True)

    blocks = [block(1, 32), block(32, 32), block(32, 32), block(32, 32)]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32 * 8 * 8, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))

    @oomguard
    def train_step(images, labels):
        optimizer.zero_grad()
        logits = model(images)
        loss = F.cross_entropy(logits, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        return loss.item(), (logits.argmax(1) == labels).sum().item()

    for epoch in range(args.epochs):
        losses, correct = zip(*(train_step(x.to(device), y.to(device)) for x, y in loader), strict=True)
        print(f"epoch {epoch}  loss {sum(losses) / len(losses):.4f}  accuracy {sum(correct) / len(pictures):.1%}")
    print(train_step.guard.summary())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--memory", help="rehearse a card of this size")
    args = parser.parse_args()
    with limit_memory(args.memory) if args.memory else nullcontext():
        main(args)
