"""Tell running out of memory from other errors."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Oom:
    """What an error says about memory. Holds no exception, since a traceback pins tensors."""

    text: str
    certain: bool = True  # False where the same text also has other causes
    on_host: bool = False
    requested: int | None = None  # bytes
    fragmented: bool = False  # the request would have fitted in memory that was reserved but unused


def classify(error: BaseException) -> Oom | None:
    return Oom(str(error)) if isinstance(error, torch.OutOfMemoryError) else None


def is_oom(exception: BaseException) -> bool:
    oom = classify(exception)
    return oom is not None and oom.certain
