"""Run a call without keeping its activations, and run it again in backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from oomguard._internals.modules import Call
from oomguard._step.merge import is_cache
from oomguard._step.rollback import Buffers, host_random_state, set_host_random_state
from oomguard._step.tree import flatten


def recomputed(
    call: Call,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    buffers: Buffers | None,
    again: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Any:
    """Non-reentrant checkpointing whose second run sees what the first saw, and changes nothing.

    The second run gets its own containers, an empty key-value cache's place is taken by None (it would be
    appended to twice), and `buffers`, copied just before this call, are updated once.
    """
    leaves, _, rebuild = flatten((args, kwargs))
    if any(is_cache(leaf) and leaf.get_seq_length() for leaf in leaves):
        return call(*args, **kwargs)
    args = tuple(None if is_cache(arg) else arg for arg in args)
    first = [(args, {name: None if is_cache(arg) else arg for name, arg in kwargs.items()})]
    # Tensors go in as arguments of their own, so that checkpointing holds them and they can be offloaded.
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    others = {i: None if is_cache(leaf) else leaf for i, leaf in enumerate(leaves) if not torch.is_tensor(leaf)}
    count, drawn_from = len(leaves), host_random_state()

    def run(*given: torch.Tensor) -> Any:
        if first:
            these_args, these_kwargs = first.pop()
            return call(*these_args, **these_kwargs)
        source, now = iter(given), host_random_state()
        these_args, these_kwargs = rebuild([others[i] if i in others else next(source) for i in range(count)])
        set_host_random_state(drawn_from)
        try:
            with again(), buffers.replayed() if buffers else nullcontext():
                return call(*these_args, **these_kwargs)
        finally:
            set_host_random_state(now)

    return checkpoint(run, *tensors, use_reentrant=False)


def training_buffers(modules: Sequence[nn.Module], constant: dict[int, int]) -> Buffers | None:
    training = [module for module in modules if module.training]
    return Buffers(training, constant) if training else None
