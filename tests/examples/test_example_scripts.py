"""The examples that download nothing, with and without a limit that they don't fit."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the limits are too small for a real allocator")


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        output = capsys.readouterr().out
        return [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", output)], output

    yield run
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def test_the_plain_loop_learns_the_same_in_slices(run):
    expected, _ = run("plain_loop.py", "--epochs", "2")
    losses, output = run("plain_loop.py", "--epochs", "2", "--memory", "24MiB")
    assert "accumulate" in output
    assert losses == pytest.approx(expected, abs=2e-4) and losses[1] < losses[0]


def test_the_image_lora_is_saved_in_diffusers_format(run, tmp_path):
    from diffusers import StableDiffusionPipeline

    losses, output = run("text_to_image_lora.py", "--steps", "2", "--memory", "24MiB", "--output", str(tmp_path))
    assert "accumulate" in output and len(losses) == 2
    adapter = StableDiffusionPipeline.lora_state_dict(tmp_path, weight_name="pytorch_lora_weights.safetensors")[0]
    assert all(name.startswith("unet.") and weight.any() for name, weight in adapter.items()) and adapter
