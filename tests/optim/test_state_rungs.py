"""8-bit, paged and offloaded state, as a user meets them: through the guard, under a limit that plain AdamW passes."""

import copy
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch
from optim_tools import Coupled, Lion, hook_count
from torch import nn

from oomguard import LadderExhausted, oomguard
from oomguard.testing import inject_oom, limit_memory

WIDTH, DEPTH = 96, 16
WEIGHTS = 4 * DEPTH * WIDTH * (WIDTH + 1)
NO_ROOM_FOR_STATE = int(3.1 * WEIGHTS)
TOLERANCE = {"8bit": 0.1, "paged": 1e-4, "offload": 0}  # as a share of how far training moved the weights


class Job:
    def __init__(self, make=torch.optim.AdamW, scaled=False, **options):
        torch.manual_seed(0)
        self.model = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))
        self.start = self.weights()
        self.optimizer = make(self.model.parameters(), lr=1e-3, **options)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        self.scaler = torch.amp.GradScaler("cpu", enabled=scaled, growth_interval=2)

    def loss(self, rows):
        for layer in self.model:
            rows = rows + layer(rows).tanh()
        return rows.square().mean()

    def step(self, rows):
        self.optimizer.zero_grad()
        loss = self.loss(rows)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()

    def train(self, steps, step=None):
        for index in steps:
            (step or self.step)(torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(index)))
        return self

    def weights(self):
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()

    def drift(self, other):
        return ((self.weights() - other.weights()).norm() / (other.weights() - other.start).norm()).item()


@contextmanager
def card(size=NO_ROOM_FOR_STATE):
    with limit_memory(size) as memory:
        yield memory
    assert memory.device.mixed == []


def test_paging_is_skipped_where_there_is_no_card():
    job = Job()
    with pytest.raises(LadderExhausted, match="paging needs a CUDA device"), inject_oom(above=0):
        job.train(range(1), oomguard(job.step, ladder=["paged"]))


def test_the_job_dies_unguarded():
    job = Job()
    with pytest.raises(torch.OutOfMemoryError), card():
        job.train(range(1))


@pytest.mark.parametrize(
    ("options", "warm_steps"), [({}, 2), ({"foreach": True, "scaled": True}, 0), ({"fused": True, "scaled": True}, 2)]
)
@pytest.mark.parametrize("rung", TOLERANCE)
def test_each_rung_makes_the_job_fit(rung, options, warm_steps):
    expected, job = Job(**options).train(range(4)), Job(**options)
    step = oomguard(ladder=[rung])(job.step)
    job.train(range(warm_steps), step)
    with card():
        job.train(range(warm_steps, 4), step)
    assert step.guard.plan.rungs == (rung,)
    assert step.guard.plan.exact == (rung != "8bit")
    assert job.drift(expected) <= TOLERANCE[rung]
    assert job.scheduler.state_dict() == expected.scheduler.state_dict()
    assert job.scaler.state_dict() == expected.scaler.state_dict()
    step.guard.close()
    assert hook_count(job.optimizer) == 0
    assert job.train([5]).drift(expected.train([5])) <= TOLERANCE[rung]


@pytest.mark.parametrize("rung", TOLERANCE)
def test_what_is_saved_resumes_in_plain_adamw(rung):
    job, resumed = Job(), Job()
    step = oomguard(ladder=[rung])(job.step)
    with card():
        job.train(range(3), step)
        saved = job.optimizer.state_dict()
    resumed.model.load_state_dict(job.model.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(saved))
    resumed.scheduler.load_state_dict(job.scheduler.state_dict())
    assert resumed.train(range(3, 6)).drift(Job().train(range(6))) <= TOLERANCE[rung]
    step.guard.close()


@pytest.mark.parametrize("rung", TOLERANCE)
def test_under_accelerate(rung, tmp_path):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    def fit(guard, limit):
        job, accelerator = Job(), Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer, scheduler = accelerator.prepare(job.model, job.optimizer, job.scheduler)

        def step(rows):
            with accelerator.accumulate(model):
                accelerator.backward(job.loss(rows))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

        step = guard(step)
        with limit():
            job.train(range(4), step)
        accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        with limit():
            return job.train(range(4, 6), step)

    guard = oomguard(ladder=[rung])
    try:
        job, expected = fit(guard, card), fit(lambda step: step, nullcontext)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    assert guard.plan.rungs == (rung,)
    assert job.drift(expected) <= TOLERANCE[rung]
    assert job.scheduler.last_epoch == expected.scheduler.last_epoch
    guard.close()


def test_the_default_ladder_goes_straight_to_8bit():
    job = Job()
    step = oomguard(job.step)
    with card():
        job.train(range(3), step)
    assert step.guard.plan.rungs == ("8bit",)
    step.guard.close()


def test_without_bitsandbytes_the_state_is_offloaded(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    job = Job()
    step = oomguard(job.step)
    with card():
        job.train(range(3), step)
    assert step.guard.plan.rungs == ("offload",)
    assert "pip install bitsandbytes" in step.guard.summary()
    assert job.drift(Job().train(range(3))) == 0
    step.guard.close()


@pytest.mark.parametrize("make", [Lion, Coupled])
def test_other_optimizers_are_offloaded_and_never_swapped(make):
    job = Job(make)
    step = oomguard(job.step)
    with card(int(2.6 * WEIGHTS)):
        job.train(range(3), step)
    assert step.guard.plan.rungs == ("offload",)
    assert job.drift(Job(make).train(range(3))) == 0
    step.guard.close()


@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True, "scaled": True}], ids=str)
def test_a_passing_oom_in_the_update_changes_nothing(options, at):
    job = Job(**options)
    step = oomguard(ladder="exact")(job.step)
    with inject_oom(step=at, phase="optimizer") as injected:
        job.train(range(4), step)
    assert injected.fired == 1
    assert job.drift(Job(**options).train(range(4))) == 0
    step.guard.close()


def test_when_no_rung_is_allowed_the_weights_are_untouched():
    job = Job()
    step = oomguard(ladder=["accumulate"])(job.step)
    with pytest.raises(LadderExhausted), card():
        job.train(range(1), step)
    assert torch.equal(job.weights(), job.start)
    assert not job.optimizer.state
    step.guard.close()
