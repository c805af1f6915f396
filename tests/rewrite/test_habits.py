import contextlib
import functools
import types

import pytest
import torch

from oomguard._rewrite import Habits, scan

model = torch.nn.Linear(2, 1)
solver = torch.optim.SGD(model.parameters(), lr=0.1)
history, counts, batches, seen = [], {"steps": 0}, iter(()), 0


def clean(x):
    parts, named = [], {}
    for_each = [model(row) for row in x if row.any() for _ in range(2)]
    parts.append(for_each)
    named["device"] = next(model.parameters()).device
    fill(named)
    with torch.autocast("cpu"), contextlib.suppress(KeyError):
        loss = torch.log(model(x)).add(1).sum()
    loss.backward()
    history.append(loss)


def fill(mapping):
    mapping["key"] = 1


def descend(loss):
    loss.backward()


def test_a_clean_step():
    assert scan(clean) == Habits(trains=True, has_loop=False, loops_over_steps=False, effects=None)


def assigns():
    global seen
    seen += 1


def counts_up():
    counts["steps"] += 1


def through_an_alias():
    alias = history
    alias.append(1)


def in_a_nested_function():
    def note():
        history.append(1)

    note()


def with_a_branch(x):
    history.append(1 if x else 2)


@pytest.mark.parametrize(
    ("function", "effect"),
    [
        (assigns, "assigns `seen`"),
        (counts_up, "changes `counts`"),
        (through_an_alias, "calls `history.append`"),
        (in_a_nested_function, "calls `history.append`"),
        (with_a_branch, "calls `history.append`"),
        (lambda: model(next(batches)), "calls `next`"),
        (lambda: fill(counts), "changes `mapping`"),
        (lambda x: x.div_(255), "calls `x.div_`"),
        (functools.partial(torch.no_grad()(counts_up)), "changes `counts`"),
    ],
)
def test_effects(function, effect):
    assert scan(function) == Habits(trains=False, has_loop=False, loops_over_steps=False, effects=effect)


def test_loops():
    def epoch(loader):
        while loader:
            descend(model(loader.pop()))

    def layers(x):
        for layer in (model, model):
            x = [layer(row) for row in x]
        x.backward()
        for optimizer in (solver,):
            optimizer.step()

    assert scan(epoch) == Habits(True, True, True, "calls `loader.pop`")
    assert scan(layers) == Habits(True, True, False, None)


def test_an_optimizer_is_known_by_what_it_is():
    assert scan(lambda: solver.step()).trains
    assert not scan(lambda scheduler: scheduler.step()).trains


def test_methods_are_followed_but_not_forward():
    class Net(torch.nn.Module):
        def forward(self, x):
            self.calls += 1

        def count(self):
            self.total += 1

        def step(self, x):
            descend(self.forward(x))

        def counted_step(self, x):
            self.count()
            self.step(x)

    assert scan(Net().step) == Habits(True, False, False, None)
    assert scan(Net.counted_step, Net()) == Habits(True, False, False, "changes `self.total`")
    assert not scan(Net.counted_step).trains


def test_any_code_can_be_scanned():
    functions = [f for m in (functools, contextlib, torch.nn.functional) for f in vars(m).values() if callable(f)]
    results = [scan(function) for function in (*functions, None, model)]
    assert sum(isinstance(function, types.FunctionType) for function in functions) > 100
    assert any(habits.has_loop for habits in results)
    assert not any(habits.trains for habits in results)
