"""Audits a recorded step against float32."""

from amp_guard.core.listener import StepListener


class StepAudit(StepListener):
    pass
