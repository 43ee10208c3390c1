"""The one owner of a run's state: steps, the scaler, skipping, and agreement among ranks."""

from amp_guard.cycle.guard import Guard

__all__ = ["Guard"]
