"""What calling a function does, read from bytecode so that it works without source."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from . import calls
from .bytecode import Action, Value, actions_of, loops_of

_DEPTH = 4
_NOT_THE_USERS = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen")
_FRESH_ITERATORS = ("iter()", "parameters()", "named_parameters()", "buffers()", "modules()", "children()")


@dataclass(frozen=True)
class Habits:
    trains: bool  # it reaches a backward pass or an optimizer's step
    has_loop: bool  # it has a `for` or `while` statement of its own
    loops_over_steps: bool  # and trains inside one
    effects: str | None  # the first thing before training that running it again would repeat


@dataclass(frozen=True)
class Reach:
    """What a helper does that bears on repeating a call to it."""

    trains: bool = False
    fetch: str | None = None
    store: str | None = None


@dataclass(frozen=True)
class _Deed:
    kind: str  # "backward", "update", "fetch", "store" or "log"
    what: str
    looped: bool


def scan(function: Any, owner: Any = None) -> Habits:
    """Look through `function` and the user's own functions that it calls. `owner` is what its `self` will be."""
    layers = _layers(function, owner)
    deeds = list(_follow(layers, True, ()))
    training = [deed for deed in deeds if deed.kind in ("backward", "update")]
    first = next((deed for deed in training if deed.kind == "backward"), training[0] if training else None)
    before = deeds[: deeds.index(first)] if first else deeds
    return Habits(
        trains=bool(training),
        has_loop=bool(layers and loops_of(layers[-1][0].__code__)),
        loops_over_steps=any(deed.looped for deed in training if first and deed.kind == first.kind),
        effects=before[0].what if before else None,
    )


def reach(function: Any, owner: Any = None) -> Reach:
    layers = [layer for layer in _layers(function, owner) if _is_the_users(layer[0])]
    found = {deed.kind: deed.what for deed in reversed(list(_follow(layers, True, ())))}
    return Reach("backward" in found, found.get("fetch"), found.get("store") or found.get("update"))


def resolve(function: FunctionType, owner: Any, path: tuple[str, ...]) -> Any:
    """The object that a dotted name means inside `function`, or None. Runs none of the user's code."""
    code, (name, *attributes) = function.__code__, path
    found = None
    if name in code.co_freevars and function.__closure__:
        with contextlib.suppress(ValueError):  # not assigned yet
            found = function.__closure__[code.co_freevars.index(name)].cell_contents
    elif code.co_argcount and name == code.co_varnames[0]:
        found = owner
    elif name not in code.co_varnames + code.co_cellvars:
        found = function.__globals__.get(name)
    for attribute in attributes:
        holder, found = found, inspect.getattr_static(found, attribute, None)
        if found is None and _is_module(holder):
            found = vars(holder).get("_modules", {}).get(attribute)
        if isinstance(found, staticmethod | classmethod):
            found = found.__func__
        elif isinstance(found, FunctionType) and not isinstance(holder, type | ModuleType):
            if attribute == "forward" and _is_module(holder):
                return None
            if inspect.getattr_static(type(holder), attribute, None) is found:
                found = MethodType(found, holder)
    return found


def _is_module(value: Any) -> bool:
    return any(kind.__name__ == "Module" and kind.__module__.startswith("torch.") for kind in type(value).__mro__)


def _is_the_users(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    return not (file.startswith(_NOT_THE_USERS) or "site-packages" in file or "dist-packages" in file)


def _layers(function: Any, owner: Any) -> list[tuple[FunctionType, Any]]:
    """The Python functions that a call passes through, outermost first, each with its `self`."""
    layers: list[tuple[FunctionType, Any]] = []
    for _ in range(32):
        if isinstance(function, MethodType):
            function, owner = function.__func__, function.__self__
        elif isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, FunctionType):
            layers.append((function, owner))
            function = vars(function).get("__wrapped__")
        elif not callable(function) or isinstance(function, type) or _is_module(function):
            break
        elif (wrapped := inspect.getattr_static(function, "__wrapped__", None)) is not None:
            function = wrapped
        else:
            function, owner = inspect.getattr_static(type(function), "__call__", None), function
            if not isinstance(function, FunctionType):
                break
    return [layer for layer in layers[:-1] if _is_the_users(layer[0])] + layers[-1:]


def _follow(layers: list[tuple[FunctionType, Any]], outer: bool, callers: tuple[CodeType, ...]) -> Iterator[_Deed]:
    for function, owner in layers:
        yield from _deeds(function, owner, function.__code__, {}, outer, callers)


def _deeds(
    function: FunctionType,
    owner: Any,
    code: CodeType,
    variables: dict[str, Value],
    outer: bool,
    callers: tuple[CodeType, ...],
) -> Iterator[_Deed]:
    if code in callers or len(callers) > _DEPTH:
        return
    callers = (*callers, code)
    for action in actions_of(code, variables, outer):
        target = action.target
        if action.kind != "call":
            if target.outer and target.path[-1] != "grad":
                verb = "assigns" if action.kind == "assign" else "changes"
                yield _Deed("store", f"{verb} `{'.'.join(target.path)}`", action.looped)
            continue
        passes_outer = any(argument.outer for argument in action.arguments)
        inner: list[_Deed] = []
        for value in (target, *action.arguments):
            if value.code:
                inner += _deeds(function, owner, value.code, dict(variables), passes_outer, callers)
        found = resolve(function, owner, target.path) if target.root else None
        layers = [layer for layer in _layers(found, None) if _is_the_users(layer[0])]
        inner += _follow(layers, passes_outer or any(layer[1] is not None for layer in layers), callers)
        yield from (_Deed(deed.kind, deed.what, action.looped) for deed in inner)
        receiver = resolve(function, owner, target.path[:-1]) if target.root and target.path[1:] else None
        if kind := _kind(action, receiver, followed=bool(layers)):
            yield _Deed(kind, f"calls `{'.'.join(target.path).lstrip('.')}`", action.looped)


def _kind(call: Action, receiver: Any, followed: bool) -> str | None:
    *holders, name = call.target.path
    if name in calls.BACKWARDS:
        return "backward"
    if followed:
        return None
    if name == "step" and holders:
        steps_weights = inspect.getattr_static(receiver, "param_groups", None) is not None
        if steps_weights or calls.OPTIMIZERS.search(holders[-1]):
            return "update"
    if name in ("next", "__next__"):
        source = call.target if holders else next(iter(call.arguments), Value())
        return "fetch" if source.outer and source.path[-1] not in _FRESH_ITERATORS else None
    if not call.target.outer or call.target.path[0] in calls.LIBRARIES:
        return None
    if call.discarded and calls.LOGS.fullmatch(name):
        return "log"
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    collects = name in calls.COLLECTS and (call.discarded or name != "add")
    return "store" if holders and (in_place or collects or (name == "step" and call.discarded)) else None
