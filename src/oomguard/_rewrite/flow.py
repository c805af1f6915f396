"""Which names a run of statements reads, binds and leaves bound."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.While
Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef


def walk(*nodes: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, in source order and without entering the definitions that it meets."""
    for node in nodes:
        yield node
        if not isinstance(node, Definition):
            yield from walk(*ast.iter_child_nodes(node))


def blocks_of(node: ast.AST) -> list[list[ast.stmt]]:
    parts = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    found = [getattr(part, field, None) for part in parts for field in ("body", "orelse", "finalbody")]
    return [block for block in found if isinstance(block, list) and block]


def parameters_of(node: ast.AST) -> list[str]:
    if not isinstance(node, Function | ast.Lambda):
        return []
    given = node.args
    return [a.arg for a in (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg) if a]


def declared_in(statements: Sequence[ast.AST]) -> set[str]:
    return {name for node in walk(*statements) if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}


def free_reads(definition: Definition) -> list[ast.Name]:
    """Where a function, lambda or class reads names from around it."""
    body = definition.body if isinstance(definition.body, list) else [definition.body]
    inside = Flow(body, parameters_of(definition))
    own = set() if isinstance(definition, ast.ClassDef) else inside.written - declared_in(body)
    return [node for node in inside.exposed if node.id not in own]


class Flow:
    """Follows the statements in the order in which they run."""

    def __init__(self, statements: Sequence[ast.AST], bound: Iterable[str] = ()) -> None:
        self.bound = set(bound)  # bound on every path so far
        self.before: dict[ast.AST, frozenset[str]] = {}  # the same, as each statement starts
        self.exposed: list[ast.Name] = []  # reads that may see a value from before the statements
        self.written: set[str] = set()
        self.carried: set[str] = set()  # written after such a read, so that a second run would start differently
        self._seen: set[str] = set()  # the names of such reads on this path
        self._loops = 0
        self._left = False  # this path has returned, raised or jumped
        self._visit(*statements)

    @property
    def needs(self) -> set[str]:
        return {node.id for node in self.exposed}

    def _read(self, node: ast.Name) -> None:
        if node.id not in self.bound:
            self.exposed.append(node)
            self._seen.add(node.id)

    def _write(self, name: str, surely: bool = True) -> None:
        self.written.add(name)
        if name in self._seen:
            self.carried.add(name)
        if surely:
            self.bound.add(name)

    def _either(self, *paths: Sequence[ast.AST]) -> None:
        start, left, ends = self.bound, self._left, []
        seen = set(self._seen)
        for path in paths:
            self.bound, self._left = set(start), False
            # Outside a loop, one branch never writes what another has read.
            others, self._seen = self._seen, set(self._seen if self._loops else seen)
            self._visit(*path)
            self._seen |= others
            if not self._left:
                ends.append(self.bound)
        self.bound, self._left = (set.intersection(*ends), left) if ends else (start, True)

    def _forget_deleted(self, node: ast.AST) -> None:
        self.bound -= {n.id for n in walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Del)}

    def _visit(self, *nodes: ast.AST | None) -> None:
        for node in nodes:
            if isinstance(node, ast.stmt):
                self.before[node] = frozenset(self.bound)
                self._statement(node)
            elif node is not None:
                self._part(node)

    def _statement(self, node: ast.stmt) -> None:
        if isinstance(node, ast.Assign):
            self._visit(node.value, *node.targets)
        elif isinstance(node, ast.AnnAssign):
            self._visit(node.value, node.target if node.value else None)
        elif isinstance(node, ast.AugAssign):
            if isinstance(node.target, ast.Name):
                self._read(node.target)
            self._visit(node.value, node.target)
        elif isinstance(node, ast.If):
            self._visit(node.test)
            self._either(node.body, node.orelse)
        elif isinstance(node, ast.For | ast.AsyncFor | ast.While):
            self._visit(node.test if isinstance(node, ast.While) else node.iter)
            self._forget_deleted(node)
            self._loops += 1
            self._either(node.body if isinstance(node, ast.While) else [node.target, *node.body], node.orelse, [])
            self._loops -= 1
        elif isinstance(node, ast.Match):
            self._visit(node.subject)
            self._either(*([case] for case in node.cases), [])
        elif isinstance(node, ast.With) and any("suppress" in ast.unparse(item) for item in node.items):
            self._visit(*node.items)
            self._either(node.body, [])
        elif hasattr(node, "handlers"):  # `try`, with `except` or `except*`
            body, handlers, orelse, final = (getattr(node, f) for f in ("body", "handlers", "orelse", "finalbody"))
            self._forget_deleted(node)
            self._either(final, [])
            self._either([*body, *orelse], *([handler] for handler in handlers))
            self._visit(*final)
        elif isinstance(node, Function | ast.ClassDef):
            self._visit(*node.decorator_list, *(node.bases if isinstance(node, ast.ClassDef) else [node.args]))
            self._write(node.name)
            for read in free_reads(node):
                self._read(read)
        else:
            self._visit(*ast.iter_child_nodes(node))
            self._left |= isinstance(node, ast.Return | ast.Raise | ast.Break | ast.Continue)

    def _part(self, node: ast.AST) -> None:
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Store):
                self._read(node)
            if not isinstance(node.ctx, ast.Load):
                self._write(node.id)
            if isinstance(node.ctx, ast.Del):
                self.bound.discard(node.id)
        elif isinstance(node, ast.NamedExpr):
            self._visit(node.value)
            self._write(node.target.id, surely=False)
        elif isinstance(node, ast.Lambda):
            self._visit(node.args)
            for read in free_reads(node):
                self._read(read)
        elif isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
            inside = Flow([*(part for g in node.generators for part in (g.iter, g.target, *g.ifs)), *results])
            for read in inside.exposed:
                self._read(read)
            for name in inside.written - inside.bound:  # by `:=`
                self._write(name, surely=False)
        elif isinstance(node, ast.alias):
            self._write(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.ExceptHandler | ast.MatchAs | ast.MatchStar) and node.name:
            self._write(node.name)
            self._visit(*ast.iter_child_nodes(node))
            if isinstance(node, ast.ExceptHandler):
                self.bound.discard(node.name)
        else:
            self._visit(*ast.iter_child_nodes(node))
