"""Figures of each top-level block, for a trainer's loggers."""

from amp_guard.core.listener import StepListener


class BlockSeries(StepListener):
    pass
