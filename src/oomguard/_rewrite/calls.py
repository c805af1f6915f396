"""What a call is taken to do, going by its name. A name that is not here is unknown, and gets the careful treatment."""

from __future__ import annotations

import ast
import re

Path = tuple[str, ...]  # `self.stats["loss"]` is ("self", "stats", "loss")
ANY = "*"  # stands for an index that is computed, or for an object that has no name


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


BACKWARDS = _words("backward manual_backward")
BUILTINS = _words(
    "abs all any bool dict divmod enumerate float format getattr hasattr int isinstance iter len list map max min next "
    "pow range rearrange repr reversed round set slice sorted str sum super tuple type zip deepcopy Variable"
)
LIBRARIES = _words("torch F nn np numpy math itertools einops random time")
# These may return their receiver or argument, or something that shares its memory.
VIEWS = _words(
    "to cuda cpu float half double bfloat16 long int bool type type_as contiguous detach view view_as reshape flatten "
    "squeeze unsqueeze permute transpose t expand expand_as narrow chunk split unbind numpy from_numpy as_tensor get "
    "pop items values keys parameters named_parameters buffers modules children getattr enumerate zip reversed "
    "rearrange Variable"
)
METHODS = VIEWS | _words(
    "item tolist size dim numel clone copy mean sum std var norm min max argmax argmin topk abs exp sqrt pow square "
    "add sub mul div clamp round eq ne gt ge lt le any all isnan isfinite softmax log_softmax sigmoid repeat "
    "repeat_interleave masked_fill flip new_zeros new_ones format join startswith endswith scale get_last_lr "
    "autocast unwrap_model add_noise"
)
COLLECTS = _words("append appendleft extend insert update add setdefault put pop popleft popitem remove discard push")
HOOKS = _words("retain_grad register_hook register_forward_hook register_full_backward_hook scale_loss")
ENTER_ONCE = _words("accumulate no_sync no_backward_sync")

LOGS = re.compile(
    r"p?print\w*|log_(?!softmax|prob|sigmoid|normal|snr)\w+|log|debug|info|warn(ing)?|error|exit|write\w*"
    r"|add_(scalars?|images?|histogram|text)|set_(postfix|description)\w*"
)
COLLECTIVES = re.compile(r"(all_?)?(gather|reduce)(_for_metrics|_object|_into_tensor|_tensor|_dict|_mean)?|barrier")
FETCHES = re.compile(r"_*(next|(pre)?fetch\w*|(get|next|load|sample|make|read|draw)_?\w*(batch|data))_*", re.IGNORECASE)
SWITCHES = re.compile(r"train|eval|requires_grad_|(set|enable|disable)_\w+")
RESETS = re.compile(r"clear|reset(_\w+)?")
REPEATABLE = _words("zero_grad register_to_config empty_cache synchronize free_memory collect")
# Moving one of these past another changes what both return.
ORDERED = re.compile(r"rand|normal|uniform|bernoulli|multinomial|dropout|gumbel|poisson|^time\.|perf_counter")
METRICS = re.compile(r"metric|meter(?<!parameter)|_acc(uracy)?$", re.IGNORECASE)
MODELS = re.compile(r"model|net|module|coder|transformer|optim|^opt$|^self$|forward", re.IGNORECASE)
OPTIMIZERS = re.compile(r"optim|(^|_)opt(_|$|[A-Z])|scaler")
PREVIEWS = re.compile(r"(^|_)(valid|eval|test|sampl|generate|infer|predict|pipe(line)?$|estimate_loss|save_image)")


def path_of(node: ast.AST) -> Path:
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute):
        return (*path_of(node.value), node.attr)
    if isinstance(node, ast.Subscript):
        key = node.slice.value if isinstance(node.slice, ast.Constant) else None
        return (*path_of(node.value), key if isinstance(key, str) else ANY)
    return (ANY,)


def overlap(one: Path, other: Path) -> bool:
    """Whether one of the two may be, or be a part of, the other."""
    return one[0] == other[0] and all(a == b or ANY in (a, b) for a, b in zip(one, other, strict=False))


def name_of(call: ast.Call) -> str:
    return path_of(call.func)[-1]


def calls_in(*nodes: ast.AST) -> list[ast.Call]:
    return [inner for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Call)]


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def is_backward(call: ast.Call) -> bool:
    return name_of(call) in BACKWARDS


def is_update(call: ast.Call) -> bool:
    *receiver, name = path_of(call.func)
    return name == "step" and any(OPTIMIZERS.search(part) for part in receiver[-2:])


def builds_model(name: str, value: ast.expr) -> bool:
    """Whether assigning `value` to `name` makes new weights or a new optimizer."""
    is_state = re.search(r"(model|net|module|coder|optimizer)$|^opt$", name, re.IGNORECASE)
    return bool(is_state) and any(name_of(call)[0].isupper() for call in calls_in(value))


def is_plain(call: ast.Call) -> bool:
    """Whether the call only computes a value, and runs no model."""
    path = path_of(call.func)
    if len(path) == 1:
        return path[0] in BUILTINS or path[0].endswith(("Error", "Exception"))
    return path[0] in LIBRARIES or path[-1] in METHODS or (path[-1] in ("log", "gather") and path[0] == ANY)


def computes(node: ast.AST) -> bool:
    """Whether this node may be a part of a forward pass."""
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, (ast.MatMult, ast.Pow))
    if not isinstance(node, ast.Call) or is_backward(node):
        return False
    *receiver, name = path_of(node.func)
    if {"F", "functional"} & set(receiver) or name in ("matmul", "mm", "bmm", "einsum", "checkpoint"):
        return True
    known = name in REPEATABLE or name in COLLECTS or name in ENTER_ONCE or name.endswith("_")
    return not (known or is_plain(node) or any(kind.fullmatch(name) for kind in (LOGS, FETCHES, SWITCHES, RESETS)))
