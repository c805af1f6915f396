"""Find the training step in source code and cut it into the part to repeat and the rest. Imports no torch."""

from .function import Declined, Rewritten, rewrite_function
from .habits import Habits, scan
from .project import rewrite_project
from .script import Script, rewrite_script

__all__ = ["Declined", "Habits", "Rewritten", "Script", "rewrite_function", "rewrite_project", "rewrite_script", "scan"]
