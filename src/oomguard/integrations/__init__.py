"""One line for transformers' Trainer and one for Lightning. Neither library is imported until its line runs."""

from oomguard.integrations._lightning import OomGuardCallback
from oomguard.integrations._trainer import guard_trainer

__all__ = ["OomGuardCallback", "guard_trainer"]
