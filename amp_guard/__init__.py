"""A numerics guard for PyTorch mixed-precision training."""

from amp_guard.vocabulary.errors import NumericsError
from amp_guard.vocabulary.options import GuardConfig
from amp_guard.vocabulary.records import Incident

__all__ = ["GuardConfig", "Incident", "NumericsError"]
