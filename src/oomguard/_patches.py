"""Patches that can be undone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Undo = Callable[[], None]

_MISSING = object()


def patch(owner: Any, name: str, replacement: Any) -> Undo:
    """Set an attribute on a module or class, and return the call that puts back what was there."""
    before = vars(owner).get(name, _MISSING)
    setattr(owner, name, replacement)
    return lambda: delattr(owner, name) if before is _MISSING else setattr(owner, name, before)


def shadow(instance: Any, name: str, replacement: Any) -> Undo:
    """Like `patch` for one object, going round the `__setattr__` of modules and their proxies."""
    attributes = vars(instance)
    before = attributes.get(name, _MISSING)
    attributes[name] = replacement

    def undo() -> None:
        if attributes.get(name) is not replacement:
            return  # someone else has replaced it since, and theirs stands
        if before is _MISSING:
            del attributes[name]
        else:
            attributes[name] = before

    return undo


def undo_all(undos: list[Undo]) -> None:
    while undos:
        undos.pop()()
