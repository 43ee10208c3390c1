"""Repairs."""

from amp_guard.core.listener import StepListener


class Recovery(StepListener):
    pass
