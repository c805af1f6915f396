"""The update: finish it whole after an OOM, and keep the optimizer's state in less device memory."""

from oomguard._optim.adapter import Adapter
from oomguard._optim.damage import HalfUpdate
from oomguard._optim.intercept import protect_updates
from oomguard._optim.state import Storage

__all__ = ["Adapter", "HalfUpdate", "Storage", "protect_updates"]
