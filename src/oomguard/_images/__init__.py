"""The `resolution` rung's work on a batch."""

from oomguard._images.items import CannotShrink
from oomguard._images.resize import shrink

__all__ = ["CannotShrink", "shrink"]
