"""Follows a training step, decides what to do about a failure, and does it."""

from amp_guard.core.guard import Guard

__all__ = ["Guard"]
