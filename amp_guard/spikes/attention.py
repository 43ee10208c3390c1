"""The largest attention logit of each module, followed over the run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from amp_guard.core.view import StepView
from amp_guard.diagnose.diagnosis import Cause, Diagnosis, StepPhase
from amp_guard.measure import Scan
from amp_guard.spikes.thresholds import THRESHOLDS
from amp_guard.spikes.verdicts import damaged, spike
from amp_guard.vocabulary.numbers import figure

_MOST_SAMPLES = 64


class LogitSample(NamedTuple):
    """The peaks of one step. On a GPU they come back with the next step's numbers."""

    step: int
    rate: float
    modules: list[str]
    scan: Scan


class Growth(NamedTuple):
    """How one module's largest logit has grown."""

    module: str
    points: list[tuple[int, float]]
    """The step and the peak: at its lowest, when it was last not high, and now."""

    @property
    def peak(self) -> float:
        return self.points[-1][1]

    def __str__(self) -> str:
        points = ", ".join(f"{figure(peak)} at step {step:,}" for step, peak in self.points)
        return f"the largest attention logit in {self.module or 'the model'} has grown: {points}"

    def diagnosis(self, view: StepView) -> Diagnosis:
        onset = self.points[-2][0]
        found = spike(view, StepPhase.FORWARD, Cause.ATTENTION_LOGITS, str(self), incurable=True)
        note = f"the logits were last measured to be ordinary at step {onset:,}"
        advice = (
            "normalise the queries and keys (QK-norm), or lower the learning rate; skipping steps "
            "does not stop this"
        )
        found = found.replace(module=self.module or None, onset_notes=[note], advice=[advice])
        return damaged(found, None, onset)


@dataclass
class AttentionLog:
    """The sampled peaks. A pretrained model may have huge logits for good: only growth counts."""

    due: int = 0
    lowest: dict[str, tuple[int, float]] = field(default_factory=dict)
    samples: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    rate: float = 0.0
    """The learning rate at the last sample."""
    is_climbing: bool = False
    reported: float = 0.0
    """The peak at the last incident."""

    def is_due(self, step: int, rate: float) -> bool:
        """Return whether to sample this step. A higher rate drives logits up, so it is sooner."""
        waited = step - self.samples[-1][0] if self.samples else 0
        is_driven = rate > THRESHOLDS.logit_rate_rise * self.rate and bool(self.lowest)
        return step >= self.due or (is_driven and waited >= THRESHOLDS.logit_steps_unsettled)

    def add(self, sample: LogitSample) -> None:
        step, self.rate, names, scan = sample
        peaks = {name: peak for name, peak in zip(names, scan.peaks.tolist(), strict=True) if peak}
        self.samples = [*(s for s in self.samples[-_MOST_SAMPLES:] if s[0] < step), (step, peaks)]
        for name, peak in peaks.items():
            if name not in self.lowest or peak < self.lowest[name][1]:
                self.lowest[name] = step, peak
        self.is_climbing = self._is_climbing()
        self.due = step + self._wait()

    def _wait(self) -> int:
        # In one long wait logits can go from ordinary to ruinous, and spoil every snapshot.
        if not self.lowest:
            return THRESHOLDS.logit_steps_without_attention
        if self.is_climbing:
            return THRESHOLDS.logit_steps_climbing
        peaks = [max(each.values(), default=0.0) for _, each in self.samples[-2:]]
        is_settled = len(peaks) == 2 and peaks[1] <= THRESHOLDS.settled_logits * peaks[0]
        return THRESHOLDS.logit_steps_settled if is_settled else THRESHOLDS.logit_steps_unsettled

    def growth(self) -> Growth | None:
        """Return that of the module with the highest logits, among those that have grown."""
        step, peaks = self.samples[-1] if self.samples else (0, {})
        high, factor = THRESHOLDS.high_logit, THRESHOLDS.logit_growth
        limits = {name: max(high, factor * self.lowest[name][1]) for name in peaks}
        grown = [name for name in peaks if peaks[name] >= limits[name]]
        if not grown:
            return None
        name = max(grown, key=peaks.__getitem__)
        series = [(at, each[name]) for at, each in self.samples if name in each]
        fine = [point for point in series if point[1] < limits[name]][-1:]
        # Not sorted by step, since a resumed plain loop counts from 0 again.
        points = dict.fromkeys([self.lowest[name], *fine, (step, peaks[name])])
        return Growth(name, list(points))

    def is_dangerous(self, growth: Growth) -> bool:
        if len(self.samples) < 3:
            return False
        series = [peaks.get(growth.module, 0.0) for _, peaks in self.samples]
        least = max(THRESHOLDS.dangerous_logit, THRESHOLDS.logit_growth * self.reported, *series)
        return growth.peak >= least and series[-2] >= THRESHOLDS.previous_logit

    def _is_climbing(self) -> bool:
        if (growth := self.growth()) is None:
            return False
        step = self.samples[-1][0] - THRESHOLDS.logit_steps_settled
        earlier = [peaks.get(growth.module, 0) for at, peaks in self.samples if at <= step]
        return growth.peak > THRESHOLDS.climbing_logits * (earlier[-1] if earlier else 0)

    def forget(self, since: int) -> None:
        self.samples = [sample for sample in self.samples if sample[0] < since]
        self.is_climbing, self.reported = False, 0.0

    def note_reported(self) -> None:
        self.reported = max(self.samples[-1][1].values())

    def state_dict(self) -> dict[str, Any]:
        lowest = {name: list(point) for name, point in self.lowest.items()}
        samples = [[step, dict(peaks)] for step, peaks in self.samples[-3:]]
        return {"lowest": lowest, "samples": samples, "reported": self.reported}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "AttentionLog":
        lowest = {name: (step, peak) for name, (step, peak) in state["lowest"].items()}
        samples = [(step, dict(peaks)) for step, peaks in state["samples"]]
        return cls(0, lowest, samples, reported=state["reported"])
