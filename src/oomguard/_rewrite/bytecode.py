"""Read the calls, stores and loops out of a code object, on any supported Python."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import CodeType

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD")
_NO_RESULT = (
    "POP_",
    "JUMP",
    "END_",
    "NOP",
    "RESUME",
    "KW_NAMES",
    "EXTENDED_ARG",
    "SETUP_FINALLY",
    "DELETE_",
    "MAKE_CELL",
)
_CALLS = ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX")
_VIEWS = ("parameters", "named_parameters", "buffers", "modules", "values", "items", "get", "setdefault", "detach")


@dataclass(frozen=True)
class Value:
    """What is known of a value on the stack or in a variable."""

    path: tuple[str, ...] = ("",)  # how it was reached; the result of a call starts with "name()"
    root: str = ""  # where the path starts: "global", "cell", "parameter", or "" for what the function made
    outer: bool = False  # it outlives the call
    code: CodeType | None = None  # of a function defined here


@dataclass(frozen=True)
class Action:
    kind: str  # "call", "assign" (a name) or "store" (into an object)
    target: Value
    looped: bool
    arguments: tuple[Value, ...] = ()
    discarded: bool = False  # a call whose result is not used


_NULL = Value(("<null>",))


def loops_of(code: CodeType) -> list[range]:
    """The offsets that each `for` or `while` statement covers."""
    instructions = list(dis.get_instructions(code))
    index = {instruction.offset: position for position, instruction in enumerate(instructions)}
    handlers = getattr(dis.Bytecode(code), "exception_entries", ())  # jumps, before Python 3.11

    def reaches(start: int, goal: int) -> bool:
        seen, pending = set(), [start]
        while pending:
            position = pending.pop()
            if position not in seen and position < len(instructions):
                seen.add(position)
                step = instructions[position]
                pending += [index[step.argval]] if step.opcode in _JUMPS else []
                pending += [index[entry.target] for entry in handlers if entry.start <= step.offset < entry.end]
                pending += [] if step.opname.startswith(_ENDS) else [position + 1]
        return goal in seen

    ends: dict[int, int] = {}
    for position, jump in enumerate(instructions):
        # Exception handlers jump backwards too, but nothing leads from their target to them.
        backwards = jump.opcode in _JUMPS and jump.argval <= jump.offset and "NO_INTERRUPT" not in jump.opname
        if backwards and reaches(index[jump.argval], position):
            ends[jump.argval] = jump.offset
    loops = [range(start, end + 1) for start, end in sorted(ends.items())]
    inlined = set()  # Python 3.12 puts comprehensions in line; the argument tells how many loops one has
    for step in instructions:
        if step.opname in ("LIST_APPEND", "SET_ADD", "MAP_ADD") and step.argval > 1:
            inlined.update([loop for loop in loops if step.offset in loop][1 - step.argval :])
    return [loop for loop in loops if loop not in inlined]


def actions_of(code: CodeType, variables: dict[str, Value], outer_arguments: bool) -> Iterator[Action]:
    """What the code does, in order. `variables` holds those of an enclosing function, and is kept up to date."""
    count = code.co_argcount + code.co_kwonlyargcount
    variables.update({name: Value((name,), "parameter", outer_arguments) for name in code.co_varnames[:count]})
    if code.co_flags & inspect.CO_VARARGS:
        variables[code.co_varnames[count]] = Value((code.co_varnames[count],), outer=outer_arguments)
    foreign = {name for name in code.co_freevars if name not in variables}
    variables.update({name: Value((name,), "cell", True) for name in foreign})
    loops, instructions = loops_of(code), list(dis.get_instructions(code))
    stack: list[Value] = []
    at_target: dict[int, list[Value]] = {}

    def pop(count: int) -> list[Value]:
        # An exception handler starts on a stack that we have not followed.
        return [stack.pop() if stack else Value() for _ in range(count)][::-1]

    for position, step in enumerate(instructions):
        if position and instructions[position - 1].opname.startswith(_ENDS):
            stack[:] = at_target.get(step.offset, [])
        op, looped = step.opname, any(step.offset in loop for loop in loops)
        effect = dis.stack_effect(step.opcode, step.arg, jump=False)
        if step.opcode in _JUMPS:
            depth = len(stack) + dis.stack_effect(step.opcode, step.arg, jump=True)
            at_target[step.argval] = [*stack, Value()][: max(depth, 0)]

        if "_FAST" in op or op in ("LOAD_DEREF", "STORE_DEREF"):
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)  # 3.13 fuses two into one
            verbs = [word for word in op.split("_") if word in ("LOAD", "STORE")]
            for verb, name in zip(verbs, names, strict=False):
                if verb == "LOAD":
                    stack.append(variables.get(name, Value((name,))))
                elif name in foreign:
                    pop(1)
                    yield Action("assign", variables[name], looped)
                else:
                    value = pop(1)[0]
                    variables[name] = value if value.path != ("",) else replace(value, path=(name,))
        elif op in ("LOAD_GLOBAL", "LOAD_NAME"):
            stack += [Value((step.argval,), "global", True), _NULL][:effect]
        elif op in ("LOAD_ATTR", "LOAD_METHOD"):
            owner = pop(1)[0]
            stack += [replace(owner, path=(*owner.path, step.argval), code=None), _NULL][: effect + 1]
        elif op == "PUSH_NULL":
            stack.append(_NULL)
        elif op == "LOAD_CONST":
            stack.append(Value(code=step.argval if isinstance(step.argval, CodeType) else None))
        elif op in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
            stack.append(next((value for value in reversed(pop(1 - effect)) if value.code), Value()))
        elif op in _CALLS:
            plain = op == "CALL"  # Python 3.11 books its arguments to PRECALL
            taken = [value for value in pop(step.argval + 2 if plain else 1 - effect) if value is not _NULL]
            callee, *arguments = taken or [Value()]
            discarded = instructions[position + 1].opname == "POP_TOP"
            yield Action("call", callee, looped, tuple(arguments), discarded)
            stack.append(Value((f"{callee.path[-1]}()",), outer=callee.outer and callee.path[-1] in _VIEWS))
        elif op == "STORE_GLOBAL":
            pop(1)
            yield Action("assign", Value((step.argval,), "global", True), looped)
        elif op == "STORE_ATTR":
            owner = pop(2)[1]
            yield Action("store", replace(owner, path=(*owner.path, step.argval)), looped)
        elif op in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"):
            yield Action("store", pop(-effect)[op.startswith("STORE")], looped)
        elif op in ("BINARY_SUBSCR", "BINARY_SLICE", "GET_ITER", "UNPACK_SEQUENCE", "FOR_ITER"):
            whole = pop(max(1 - effect, 1))[0]
            stack += [Value(whole.path, outer=whole.outer)] * max(1 + effect, 1)
        elif op in ("COPY", "DUP_TOP", "DUP_TOP_TWO"):
            top = pop(step.argval if op == "COPY" else effect)
            stack += [*top, *top[:effect]]
        elif op == "SWAP":
            top = pop(step.argval)
            stack += [top[-1], *top[1:-1], top[0]]
        elif op in ("ROT_TWO", "ROT_THREE", "ROT_FOUR"):
            top = pop(("TWO", "THREE", "FOUR").index(op[4:]) + 2)
            stack += [top[-1], *top[:-1]]
        elif op.startswith("INPLACE_") or (op == "BINARY_OP" and step.argrepr.endswith("=")):
            stack.append(pop(2)[0])
        elif op != "PRECALL":
            if effect > 0:
                stack += [Value()] * effect
            elif op.startswith(_NO_RESULT):
                pop(-effect)
            else:
                pop(1 - effect)
                stack.append(Value())
