"""What each statement of a step reads and changes, and whether it could be run twice."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from . import calls
from .calls import ANY, Path, path_of
from .flow import Definition, Flow, Loop, walk
from .habits import Reach

Helpers = Callable[[Path], Reach]  # what the user's own function of this name does

_SOURCES = re.compile(r"buffer|memory|replay|dataset|loader|queue", re.IGNORECASE)
_RANKS = re.compile(r"accelerator|dist|fabric|^self$|^xm$|^hvd$|utils|misc")


@dataclass(eq=False)
class Facts:
    node: ast.stmt
    flow: Flow
    reads: set[Path] = field(default_factory=set)
    sees: set[Path] = field(default_factory=set)  # what shares memory with the names that it reads
    mutates: set[Path] = field(default_factory=set)  # changed in place
    switches: set[Path] = field(default_factory=set)  # put in a mode: `model.eval()`
    resets: set[Path] = field(default_factory=set)  # emptied: `features.clear()`
    unknown: list[ast.Call] = field(default_factory=list)
    # In the order of the source: what is switched or emptied (True), and what an unknown call is given (False).
    history: list[tuple[bool, set[Path]]] = field(default_factory=list)
    effect: str | None = None  # why it must run exactly once
    blocker: str | None = None  # why it can be neither repeated nor moved
    setter: bool = False  # it changes outer state, to the same end however often it runs
    ordered: bool = False  # it draws random numbers or reads a clock
    fetches: bool = False
    edits_batch: bool = False  # its only effect is on the keys of the batch, which each attempt gets afresh

    @property
    def changes(self) -> set[Path]:
        return {(name,) for name in self.flow.written} | self.mutates | self.switches | self.resets


def touches(some: Iterable[Path], others: Iterable[Path]) -> bool:
    others = list(others)
    return any(calls.overlap(one, other) for one in some for other in others)


def shares(node: ast.AST) -> set[Path]:
    """The objects whose memory the value of this expression may share."""
    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and path_of(node)[0] != ANY:
        return {path_of(node)}
    if isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        return shares(node.value)
    if isinstance(node, ast.Call):
        name = calls.name_of(node)
        if not (name in calls.VIEWS or name.endswith("_") or "unwrap" in name or name.startswith("get_")):
            return set()
        if isinstance(node.func, ast.Attribute) and path_of(node.func)[0] not in calls.LIBRARIES:
            return shares(node.func.value).union(*map(shares, node.args if "unwrap" in name else ()))
        return set() if name.startswith("get_") else set().union(*map(shares, node.args))
    if isinstance(node, ast.IfExp):
        return shares(node.body) | shares(node.orelse)
    if isinstance(node, ast.Tuple | ast.BoolOp):
        return set().union(*map(shares, ast.iter_child_nodes(node)))
    return set()


def gather(statements: list[ast.stmt], declared: set[str], batches: set[str], helpers: Helpers) -> list[Facts]:
    """The facts of each statement, where whatever the statements did not make themselves is outer state."""
    reader = _Reader(statements, declared, batches, helpers)
    return [reader.read(statement) for statement in statements]


class _Reader:
    def __init__(self, statements: list[ast.stmt], declared: set[str], batches: set[str], helpers: Helpers) -> None:
        self.exposed = set(Flow(statements).exposed)
        self.declared, self.batches, self.helpers = declared, batches, helpers
        self.views: dict[str, set[Path]] = {}
        self.borrowed: set[str] = set()  # local names for outer objects

    def read(self, statement: ast.stmt) -> Facts:
        facts = self.facts = Facts(statement, Flow([statement]))
        self.effects: list[tuple[str, bool]] = []
        facts.reads = {path for path in _reads(statement) if path[0] in facts.flow.needs}
        facts.sees = {view for path in facts.reads for view in self.views.get(path[0], ())}
        discarded = {node.value for node in walk(statement) if isinstance(node, ast.Expr)}
        for node in walk(statement):
            if isinstance(node, ast.Call):
                self._call(node, node in discarded)
            elif isinstance(node, ast.stmt):
                self._statement(node)
            elif isinstance(node, ast.Yield | ast.YieldFrom | ast.Await):
                facts.blocker = "suspends the function"
        if _jumps(statement):
            facts.blocker = "may leave the step early"
        for name in sorted(facts.flow.written & self.declared):
            self._effect(f"assigns the outer name `{name}`")
        if self.effects:
            facts.effect = min(self.effects, key=lambda effect: effect[1])[0]
            facts.edits_batch = all(on_batch for _, on_batch in self.effects)
        return facts

    def _effect(self, what: str, on_batch: bool = False) -> None:
        self.effects.append((what, on_batch))

    def _is_outer(self, node: ast.AST) -> bool:
        roots = {path[0] for path in shares(node)}
        names = [inner for inner in ast.walk(node) if isinstance(inner, ast.Name) and inner.id in roots]
        return any(name in self.exposed or name.id in self.borrowed | self.declared for name in names)

    def _mutate(self, node: ast.expr, on_batch: bool = False) -> None:
        paths = shares(node)
        self.facts.mutates |= paths.union(*(self.views.get(path[0], ()) for path in paths))
        if self._is_outer(node):
            self._effect(f"changes `{ast.unparse(node)}`", on_batch)

    def _is_batch(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id in self.batches

    def _statement(self, node: ast.stmt) -> None:
        if isinstance(node, ast.Global | ast.Nonlocal):
            self.facts.blocker = "declares outer names"
        elif isinstance(node, ast.AugAssign):
            self._mutate(node.target)
        elif isinstance(node, ast.For):
            self._assign(node.target, node.iter, surely=False)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target, node.value, surely=node is self.facts.node)
        elif isinstance(node, ast.Delete):
            for target in node.targets:
                self._assign(target, ast.Constant(None), surely=False)

    def _assign(self, target: ast.expr, value: ast.expr, surely: bool) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
            for index, part in enumerate(target.elts):
                self._assign(part, value.elts[index] if paired and isinstance(value, ast.Tuple) else value, surely)
        elif isinstance(target, ast.Name):
            if calls.builds_model(target.id, value):
                self._effect(f"builds `{target.id}`")
            views, outer = shares(value), self._is_outer(value)
            views = views.union(*(self.views.get(path[0], ()) for path in views))
            self.views[target.id] = views if surely else views | self.views.get(target.id, set())
            if outer:
                self.borrowed.add(target.id)
            elif surely:
                self.borrowed.discard(target.id)
        elif isinstance(target, ast.Attribute) and target.attr == "grad" and ast.unparse(value) == "None":
            self.facts.setter = True
        elif isinstance(target, ast.Attribute | ast.Subscript):
            keyed = isinstance(target, ast.Subscript) and path_of(target)[-1] != ANY
            self._mutate(target, on_batch=keyed and self._is_batch(target.value))
            if ast.unparse(value) in ("[]", "{}"):
                self.facts.resets.add(path_of(target))

    def _call(self, call: ast.Call, discarded: bool) -> None:
        facts, path, name = self.facts, path_of(call.func), calls.name_of(call)
        receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
        subject = receiver if receiver and path[0] not in calls.LIBRARIES else next(iter(call.args), None)
        owner, shown = ".".join(path[:-1]), f"`{ast.unparse(call.func)}`"
        reach = self.helpers(path)
        facts.ordered |= bool(calls.ORDERED.search(".".join(path)))
        for keyword in call.keywords:
            if keyword.arg == "out" or (keyword.arg == "inplace" and call.args):
                self._mutate(keyword.value if keyword.arg == "out" else call.args[0])
        if calls.is_backward(call):
            if any(
                k.arg in ("retain_graph", "create_graph") and ast.unparse(k.value) != "False" for k in call.keywords
            ):
                facts.blocker = "keeps the graph for later"
        elif name in calls.HOOKS or name in calls.ENTER_ONCE:
            facts.blocker = f"calls {shown}"
        elif name in calls.REPEATABLE:
            facts.setter = True
        elif reach.fetch or _fetches(call) or (name in ("sample", "get") and _SOURCES.search(owner)):
            facts.fetches = facts.ordered = True
            self._effect(f"fetches data with {shown}")
        elif discarded and calls.LOGS.fullmatch(name):
            self._effect(f"logs with {shown}")
        elif calls.COLLECTIVES.fullmatch(name) and (_RANKS.search(owner) or name not in ("gather", "reduce")):
            if discarded and call.args:
                self._mutate(call.args[0])
            self._effect(f"calls the collective {shown}")
        elif discarded and (calls.SWITCHES.fullmatch(name) or calls.RESETS.fullmatch(name)) and not reach.store:
            if subject is None or self._is_outer(subject):
                facts.setter = True
                (facts.resets if calls.RESETS.fullmatch(name) else facts.switches).update(shares(subject or call))
                facts.history.append((True, shares(subject or call)))
            else:
                self._mutate(subject)
        elif subject and name.endswith("_") and not name.endswith("__"):
            self._mutate(subject)
        elif receiver and name in calls.COLLECTS and (discarded or name != "add"):
            self._mutate(receiver, on_batch=self._is_batch(receiver))
        elif discarded and receiver and path[0] not in (ANY, *calls.LIBRARIES) and not self._is_outer(receiver):
            facts.unknown.append(call)
            self._mutate(receiver)
        elif discarded or reach.store or name == "step" or not calls.is_plain(call):
            facts.unknown.append(call)
            facts.history.append((False, set(_reads(call))))
            if reach.store:
                self._effect(f"calls {shown}, which {reach.store}")
            elif discarded or name == "step" or calls.METRICS.search(name):
                self._effect(f"calls {shown} for its effect")


def _fetches(call: ast.Call) -> bool:
    if isinstance(call.func, ast.Name) and call.func.id == "next" and call.args:
        source = call.args[0]
        if isinstance(source, ast.Call):  # `next(model.parameters())` uses nothing up, but `next(iter(loader))` may
            return calls.name_of(source) not in calls.VIEWS and "loader" in ast.unparse(source).lower()
        return not isinstance(source, ast.GeneratorExp)
    return bool(calls.FETCHES.fullmatch(calls.name_of(call)))


def _reads(node: ast.AST) -> Iterable[Path]:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        # A method may read all of its object, but `accelerator.backward(loss)` and `self.log(...)` feed no loss.
        aloof = node.args and (calls.is_backward(node) or calls.LOGS.fullmatch(node.func.attr))
        parts = [*([] if aloof and path_of(node.func)[0] != ANY else [node.func.value]), *calls.arguments_of(node)]
    elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and path_of(node)[0] != ANY:
        yield path_of(node)
        parts = [inner.slice for inner in ast.walk(node) if isinstance(inner, ast.Subscript)]
    else:
        parts = list(ast.iter_child_nodes(node))  # type: ignore[arg-type]
    for part in parts:
        yield from _reads(part)


def _jumps(node: ast.AST, in_loop: bool = False) -> bool:
    if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not in_loop):
        return True
    inner = () if isinstance(node, Definition) else ast.iter_child_nodes(node)
    return any(_jumps(child, in_loop or isinstance(node, Loop)) for child in inner)
