"""One module for each rung of the ladder. The planner alone picks among them."""

from oomguard._rungs.accumulate import Accumulate
from oomguard._rungs.checkpoint import Checkpoint
from oomguard._rungs.offload import Offload
from oomguard._rungs.optimizer_state import EightBit, Paged
from oomguard._rungs.resolution import Resolution
from oomguard._rungs.rung import USED_UP, Rung, Situation

__all__ = ["USED_UP", "Accumulate", "Checkpoint", "EightBit", "Offload", "Paged", "Resolution", "Rung", "Situation"]
