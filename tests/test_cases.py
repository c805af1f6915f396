"""Scaled-down twins of benchmarks/cases.py, trained for real under a limit."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

from oomguard import oomguard
from oomguard.testing import limit_memory

CASES = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "cases.py"))["CASES"]


def twin(name):
    torch.manual_seed(0)
    step, (batch,) = CASES[name][0](small=True)
    return step, batch, [parameter for model in step.models for parameter in model.parameters()]


def train(name, limit="1GiB", wrap=lambda step: step):
    """Returns how far the weights moved, the memory, and the step."""
    step, batch, parameters = twin(name)
    before, step = torch.nn.utils.parameters_to_vector(parameters).detach(), wrap(step)
    with limit_memory(limit) as memory:
        for _ in range(4 if name == "sdxl-full" else 2):
            step(batch)
    assert not memory.device.mixed
    return torch.nn.utils.parameters_to_vector(parameters).detach() - before, memory, step


@pytest.mark.parametrize(("name", "share"), [("sdxl-full", 0.6), ("dit-5b", 0.5), ("sd-lora", 0.8)])
def test_a_twin_ends_with_the_weights_of_the_unlimited_run(name, share):
    expected, memory, _ = train(name)
    moved, _, step = train(name, share * memory.peak, oomguard(ladder="exact"))
    assert step.guard.plan.rungs and step.guard.plan.exact
    assert (moved - expected).norm() < 1e-4 * expected.norm()


def test_video_lora_trains_with_frozen_weights_twice_the_limit_and_lets_a_bad_batch_through():
    limit = sum(parameter.nbytes for parameter in twin("video-lora")[2] if not parameter.requires_grad) // 2
    moved, _, step = train("video-lora", limit, oomguard(ladder="exact"))
    assert torch.equal(moved, train("video-lora")[0]) and step.guard.plan.rungs == ("offload",)
    events = step.guard.events
    with pytest.raises(TypeError, match="NoneType"):
        step(None)
    assert step.guard.events == events


def test_speech_gpt_goes_to_the_optimizer_state_without_bitsandbytes(monkeypatch):
    expected, memory, _ = train("speech-gpt")
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    moved, _, step = train("speech-gpt", 0.6 * memory.peak, oomguard(ladder="exact"))
    assert torch.equal(moved, expected) and "offload" in step.guard.plan.rungs
    assert "bitsandbytes is not installed" in step.guard.summary()
    assert "optimizer state" in next(event.message for event in step.guard.events if event.kind == "rung")
