"""The peaks of the weights that no optimizer trains, which under LoRA are most of a model."""

import math

from torch import Tensor

from amp_guard import measure
from amp_guard.checks.detectors import is_floating
from amp_guard.core.view import StepView
from amp_guard.hooks.optimizers import parameters_of
from amp_guard.measure import Scan
from amp_guard.spikes.state_log import Corruption
from amp_guard.spikes.thresholds import THRESHOLDS
from amp_guard.vocabulary.numbers import figure


class FrozenWeights:
    """Keeps a rare scan of the frozen weights, against which damage is checked."""

    def __init__(self) -> None:
        self._step = -math.inf
        self._ids: list[int] = []
        self._scan: Scan | None = None

    def note_calm_step(self, view: StepView) -> None:
        if view.number - self._step >= THRESHOLDS.frozen_scan_steps:
            weights = _frozen(view)
            self._step, self._ids = view.number, list(map(id, weights))
            self._scan = measure.scan_peaks(weights) if weights else None

    def blown_up(self, view: StepView) -> list[Corruption]:
        """Return those that have grown grossly. A loop may write them, as it does a teacher's."""
        if self._scan is None:
            return []
        before = dict(zip(self._ids, self._scan.peaks, strict=True))
        weights = [weight for weight in _frozen(view) if id(weight) in before]
        largest = max(self._scan.peak, measure.scan_peaks(view.trainable()).peak)
        found = []
        for key, peak in zip(map(id, weights), measure.scan_peaks(weights).peaks, strict=True):
            if peak > THRESHOLDS.weight_jump * largest:
                went = f"from {figure(before[key])} at step {self._step:,} to {figure(peak)}"
                evidence = f"it is frozen, and its peak went {went}"
                found.append(Corruption(key, evidence, peak, view.number, is_frozen=True))
        return found


def _frozen(view: StepView) -> list[Tensor]:
    trained = set(map(id, parameters_of(view.optimizers)))
    weights = {id(p): p for model in view.models for p in model.parameters()}
    fixed = (w for key, w in weights.items() if not (w.requires_grad or key in trained))
    return list(filter(is_floating, fixed))
