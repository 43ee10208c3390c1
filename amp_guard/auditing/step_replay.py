"""Replays the step of a real run, for the audits of its ops and of its gradients."""

import math
from collections.abc import Iterable

from torch import Tensor

from amp_guard.auditing import sampling
from amp_guard.auditing.runs import Outcome, Watcher, entered
from amp_guard.core.view import StepView
from amp_guard.experiments import Variant
from amp_guard.measure import hidden
from amp_guard.replay.recording import GradientOf


class StepReplay:
    def __init__(self, view: StepView) -> None:
        self.runner, self._losses = view.runner(), view.losses

    def run(self, variant: Variant, weights: list[Tensor], watchers: Iterable[Watcher]) -> Outcome:
        """Raises `ReplayError` if the step cannot be run."""
        losses, weights = self._losses, weights if variant.backward else []
        wanted = [*(check.wanted for check in losses), *map(GradientOf, weights)]
        values = self.runner.run(variant, wanted, inside=entered(watchers))
        with hidden():
            loss = sum(float(each) for each in values[: len(losses)] if each is not None)
        gradients = dict(zip(weights, values[len(losses) :], strict=True))
        return Outcome(loss, sampling.sketches(gradients))

    def real_loss_unlike(self, loss: float) -> float | None:
        """Return the step's own loss, if a replay that gave `loss` cannot be the same step."""
        if not all(check.scan.ready for check in self._losses):
            return None
        real = sum(check.scan.value for check in self._losses)
        return None if math.isclose(real, loss, rel_tol=0.02, abs_tol=1e-6) else real
