"""Run a rewritten script as Python would have run the original."""

from __future__ import annotations

import builtins
import contextlib
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import NoReturn

from . import _runs
from ._guard import Guard
from ._report import log
from ._rewrite import Script
from .testing import limit_memory

_PACKAGE = os.path.dirname(__file__) + os.sep


@dataclass(frozen=True)
class Options:
    ladder: str | list[str] | None
    memory: str | None
    report: Path | None


def run(
    script: Script,
    modules: list[Script],
    argv: list[str],
    notes: list[str],
    options: Options,
    reject: Callable[[str], NoReturn],
) -> int:
    """Takes over the process: `sys.argv`, `sys.path[0]` and `__main__` stay the script's, for its exit handlers."""
    first_rank = os.environ.get("RANK", "0") == "0"
    report = options.report.absolute() if options.report and first_rank else None  # the script may change directory
    with contextlib.ExitStack() as stack:
        try:
            guard = Guard() if options.ladder is None else Guard(ladder=options.ladder)
            limit = limit_memory(options.memory) if options.memory is not None else contextlib.nullcontext()
            if report:
                report.parent.mkdir(parents=True, exist_ok=True)
                report.write_text("")  # better to fail now than after a week
            stack.callback(_finish, guard, report, first_rank)
            stack.enter_context(limit)
        except (ValueError, OSError) as error:
            reject(str(error))
        for note in notes if first_rank else ():
            log(logging.INFO if any(file.edited.steps for file in (script, *modules)) else logging.WARNING, note)
        if first_rank and script.spawns:
            log(logging.WARNING, "Processes that the script spawns are not guarded. `oomguard patch` covers them.")
        _runs.watch_script(guard, script.flags.union(*(module.flags for module in modules)))
        if modules:
            sys.meta_path.insert(0, _Finder(modules, guard))
            stack.callback(sys.meta_path.remove, sys.meta_path[0])
        try:
            exec(script.compile(), vars(_become_main(script, argv, guard)))
        except SystemExit:
            raise
        except BaseException as error:
            error.__traceback__ = _without_our_frames(error.__traceback__)
            sys.excepthook(type(error), error, error.__traceback__)
            _runs.rescue(guard, error)
            if not isinstance(error, KeyboardInterrupt):
                return 1
            sys.excepthook = lambda *_: None  # it is printed; Python now ends by the signal, as shells expect
            raise
    return 0


def _become_main(script: Script, argv: list[str], guard: Guard) -> ModuleType:
    main = ModuleType("__main__")
    # With no `__spec__`, workers that are spawned import the file by its path.
    loader = SourceFileLoader("__main__", script.filename)
    vars(main).update(__file__=script.filename, __cached__=None, __loader__=loader, __builtins__=builtins)
    vars(main)[script.edited.guard] = guard
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:  # multiprocessing's name for it, in what workers send back
        sys.modules["__mp_main__"] = main
    sys.argv[:] = argv
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path[0] = os.path.dirname(os.path.realpath(script.filename))
    return main


def _finish(guard: Guard, report: Path | None, first_rank: bool) -> None:
    with contextlib.closing(guard):
        if first_rank and guard.events:
            log(logging.INFO, guard.summary().removeprefix("oomguard: "))
        if report:
            report.write_text(json.dumps(_runs.report(guard), indent=2) + "\n")


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    """Ours stay only at the very end, where they are what raised."""
    entries = []
    while trace:
        entries.append(trace)
        trace = trace.tb_next
    kept, raised_here = None, True
    for entry in reversed(entries[1:]):
        ours = entry.tb_frame.f_code.co_filename.startswith(_PACKAGE)
        raised_here &= ours
        if raised_here or not ours:
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept


class _Finder:
    """Has the script's own modules imported in their rewritten form."""

    def __init__(self, modules: list[Script], guard: Guard) -> None:
        self.modules = {os.path.realpath(module.filename): module for module in modules}
        self.names = {
            Path(file).parent.name if file.endswith("__init__.py") else Path(file).stem for file in self.modules
        }
        self.guard = guard

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name.rpartition(".")[2] in self.names else None
        script = self.modules.get(os.path.realpath(spec.origin)) if spec and spec.origin else None
        if spec is None or script is None:
            return None
        spec.loader = _Loader(name, script, self.guard)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, script: Script, guard: Guard) -> None:
        super().__init__(name, script.filename)
        self.script, self.guard = script, guard

    def exec_module(self, module: ModuleType) -> None:
        vars(module)[self.script.edited.guard] = self.guard
        exec(self.script.compile(), vars(module))  # never cached: a plain run must not find this bytecode
