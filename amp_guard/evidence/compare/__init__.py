"""Pairs the level-3 logs of a float32 run and a low-precision one, and marks where they part."""

from amp_guard.evidence.compare.comparison import Comparison, compare_logs

__all__ = ["Comparison", "compare_logs"]
