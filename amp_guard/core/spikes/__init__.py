"""Finite harm."""

from amp_guard.core.listener import StepListener


class Spikes(StepListener):
    pass
