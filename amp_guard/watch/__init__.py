"""Watchpoints: conditions on a run's tensors that show trouble before the first NaN."""

from amp_guard.watch.watcher import Watcher
from amp_guard.watch.wording import describe

__all__ = ["Watcher", "describe"]
