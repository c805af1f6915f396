"""Source as lines that remember where they came from."""

from __future__ import annotations

import ast
import io
import re
import tokenize
from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Line:
    text: str  # with its line ending
    origin: int
    in_string: bool = False  # it starts inside a string, so its indentation is data

    @property
    def indent(self) -> str:
        return self.text[: len(self.text) - len(self.text.lstrip(" \t"))]

    @property
    def ending(self) -> str:
        return self.text[len(self.text.rstrip("\r\n")) :]

    def split_at(self, column: int) -> tuple[str, str]:
        """The syntax tree counts columns in UTF-8 bytes."""
        encoded = self.text.encode()
        return encoded[:column].decode(errors="replace"), encoded[column:].decode(errors="replace")


def split(source: str) -> list[Line]:
    texts = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", source)  # `splitlines` would break at form feeds too
    inside: set[int] = set()
    opened: list[int] = []
    for token in tokenize.generate_tokens(io.StringIO(source, newline=None).readline):
        kind = tokenize.tok_name[token.type]
        if kind.endswith("STRING_START") or kind == "STRING":
            opened.append(token.start[0])
        if kind.endswith("STRING_END") or kind == "STRING":
            inside.update(range(opened.pop() + 1, token.end[0] + 1))
    return [Line(text, number, number in inside) for number, text in enumerate(texts, 1)]


def join(lines: Iterable[Line]) -> str:
    return "".join(line.text for line in lines)


def parse(lines: Iterable[Line]) -> ast.Module:
    return ast.parse(io.StringIO(join(lines), newline=None).read())


def first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def last_line(node: ast.stmt) -> int:
    return node.end_lineno or node.lineno


def indented(lines: Iterable[Line], base: str, extra: str) -> list[Line]:
    """`extra` goes after the block's own indentation, which keeps tabs and spaces in a consistent order."""
    return [
        replace(line, text=base + extra + line.text[len(base) :])
        if line.text.startswith(base) and line.text.strip() and not line.in_string
        else line
        for line in lines
    ]


def unfold(lines: list[Line], statement: ast.stmt, indent: str, newline: str) -> bool:
    """Give a statement that follows a `;` or a `:` a line of its own. False if it has one."""
    line = lines[statement.lineno - 1]
    before, rest = line.split_at(statement.col_offset)
    if not before.strip():
        return False
    head = replace(line, text=before.rstrip().removesuffix(";").rstrip() + newline)
    lines[statement.lineno - 1 : statement.lineno] = [head, Line(indent + rest, line.origin)]
    return True


def located(lines: list[Line], original: list[Line]) -> ast.Module:
    """The tree of `lines` with the positions of `original`, so that tracebacks point into the file as it is."""

    def shift(line: Line) -> int | None:
        source = original[line.origin - 1]
        return len(source.indent) - len(line.indent) if source.text.strip() == line.text.strip() else None

    tree, shifts = parse(lines), [shift(line) for line in lines]
    for node in ast.walk(tree):
        position = vars(node)
        if position.get("end_lineno") is None:
            continue
        first, last = min(position["lineno"], len(lines)) - 1, min(position["end_lineno"], len(lines)) - 1
        start, end = lines[first].origin, lines[last].origin
        left, right = shifts[first], shifts[last]
        columns = (-1, -1)  # unknown: a traceback then shows the line without carets
        if left is not None and right is not None:
            moved = (position["col_offset"] + left, position["end_col_offset"] + right)
            columns = moved if min(moved) >= 0 and (start, moved[0]) <= (end, moved[1]) else columns
        position.update(lineno=start, end_lineno=max(start, end), col_offset=columns[0], end_col_offset=columns[1])
    return tree
