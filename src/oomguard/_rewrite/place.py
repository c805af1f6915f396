"""A position in a function or script, and what the code around it says about the names there."""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace
from functools import cached_property

from . import calls
from .flow import Definition, Flow, Function, Loop, Scope, blocks_of, declared_in, free_reads, parameters_of, walk


@dataclass(frozen=True)
class Place:
    scope: Scope
    site: Scope | Loop  # the loop or function whose body is one step
    block: list[ast.stmt]
    index: int = 0

    def enter(self, block: list[ast.stmt]) -> Place:
        return replace(self, block=block, index=0)

    def skip(self, count: int) -> Place:
        return replace(self, index=self.index + count)

    @cached_property
    def parents(self) -> list[ast.AST]:
        """The statements around this place, from the innermost out to the scope."""
        owners = {s: node for node in [self.scope, *walk(*self.scope.body)] for b in blocks_of(node) for s in b}
        found = [owners[self.block[0]]]
        while found[-1] is not self.scope:
            parent = found[-1]
            assert isinstance(parent, ast.stmt)
            found.append(owners[parent])
        return found

    @cached_property
    def parameters(self) -> set[str]:
        return set(parameters_of(self.scope)) - {"self", "cls"}

    @cached_property
    def declared(self) -> set[str]:
        return declared_in(self.scope.body)

    @cached_property
    def bound(self) -> frozenset[str]:
        return Flow(self.scope.body, parameters_of(self.scope)).before[self.block[self.index]]

    @cached_property
    def targets(self) -> set[str]:
        return Flow([self.site.target]).written if isinstance(self.site, ast.For) else set()

    @cached_property
    def varying(self) -> set[str]:
        """The names that may hold other data at each step. Counters are left out."""
        loops = [parent for parent in self.parents if isinstance(parent, Loop)]
        outermost = loops[-1:] or self.scope.body
        counters: set[ast.AST] = set()
        for node in walk(*outermost):
            if isinstance(node, ast.AugAssign):
                counters.add(node.target)
            elif isinstance(node, ast.For) and isinstance(node.iter, ast.Call):
                if calls.name_of(node.iter) in ("range", "trange"):
                    counters.add(node.target)
                elif calls.name_of(node.iter) == "enumerate" and isinstance(node.target, ast.Tuple):
                    counters.add(node.target.elts[0])
        stores = [node for node in walk(*outermost) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        return {node.id for node in stores if node not in counters} | (set() if loops else self.parameters)

    @cached_property
    def _closures(self) -> list[tuple[str, set[str]]]:
        definitions = [node for node in walk(*self.scope.body) if isinstance(node, Definition)]
        return [(getattr(node, "name", ""), {read.id for read in free_reads(node)}) for node in definitions]

    @cached_property
    def captured(self) -> set[str]:
        """The names that functions and classes defined in this scope read, at times that we can't tell."""
        return set().union(*(names for _, names in self._closures))

    def read_through(self, called: set[str]) -> set[str]:
        return set().union(*(names for name, names in self._closures if name in called))

    def reads_after(self, statements: list[ast.stmt]) -> list[ast.Name]:
        """Every read that may see a value as these statements left it, the next iteration's included."""
        reads: list[ast.Name] = []
        child: ast.AST = statements[-1]
        for parent in self.parents:
            for block in blocks_of(parent):
                if isinstance(child, ast.stmt) and child in block:
                    reads += Flow(block[block.index(child) + 1 :]).exposed
                elif not isinstance(parent, ast.If):
                    reads += Flow(block).exposed
            if isinstance(parent, Loop):
                reads += Flow([parent.target if isinstance(parent, ast.For) else parent.test, *parent.body]).exposed
            child = parent
        return list(dict.fromkeys(reads))

    def sometimes_written(self, statements: list[ast.stmt]) -> set[str]:
        """The names that these statements may assign at one step and leave alone at the next."""
        moving = Flow([self.site]).written | self.varying if not isinstance(self.site, Function) else set()
        found: set[str] = set()
        for node in walk(*statements):
            if isinstance(node, ast.If):
                fixed = not any(isinstance(part, ast.Call | ast.BinOp) for part in ast.walk(node.test))
                if not fixed or Flow([node.test]).needs & moving:
                    found |= (flow := Flow([node])).written - flow.bound
            elif isinstance(node, ast.stmt) and blocks_of(node) and not isinstance(node, ast.With):
                found |= Flow([node]).written
        return found
