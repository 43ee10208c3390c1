"""Faults that ruin a run with no NaN."""

from amp_guard.core.listener import StepListener


class Alerts(StepListener):
    pass
