"""One optimizer's steps: which of them are suspect, and the probes on which they are tried."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any, NamedTuple

from amp_guard.spikes.baseline import Baseline
from amp_guard.spikes.frozen import FrozenWeights
from amp_guard.spikes.micro_batches import Probe
from amp_guard.spikes.state_log import StateLog
from amp_guard.spikes.thresholds import THRESHOLDS
from amp_guard.vocabulary.records import HISTORY


class Reading(NamedTuple):
    """One step's numbers, and what is suspect in them."""

    step: int
    loss: float
    norm: float
    rates: list[float]
    excess: float = 0.0
    """How far the loss is above its level, if that is suspect."""
    has_huge_gradient: bool = False
    earlier_rates: list[float] | None = None
    """The rates of a few updates ago, if one has jumped since."""
    has_weight_jump: bool = False

    @property
    def is_suspect(self) -> bool:
        return bool(
            self.excess or self.has_huge_gradient or self.earlier_rates or self.has_weight_jump
        )


@dataclass
class Trouble:
    """The probes have got worse, for no reason that is known yet."""

    step: int
    rise: float
    jumped_at: int | None
    """A step just before it at which the gradient jumped."""
    is_measured: bool = False
    """A probe has shown it. Without one, a high loss may as well be the batch's doing."""

    @property
    def onset(self) -> int:
        return self.jumped_at or self.step - 1


class Track:
    """Owns one optimizer's baseline, log and probes, and decides which steps are tried."""

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self.baseline = Baseline() if state is None else Baseline.from_state(state["baseline"])
        self.log = StateLog() if state is None else StateLog.from_state(state["log"])
        self.frozen = FrozenWeights()
        self.probes: list[Probe] = []
        self.new_data_probe: Probe | None = None
        """The first of the present run of high losses, if the weights were good then. While it
        gets no worse, the data have changed, and the other probes are only being forgotten."""
        self.lowest = 0, math.inf
        """The step and the value of the loss's lowest level."""
        self.streak = 0
        """Steps in a row with a high loss, before this one."""
        self.trouble: Trouble | None = None
        self.needs_new_values = False
        """The probes' losses are of weights that have been rolled back."""
        self._jumped_at: int | None = None
        self._quiet_until = self._since_probe = 0
        self._first_window: list[Reading] = []
        self._allowance = float(THRESHOLDS.allowance)
        self._tried: tuple[int, float, float] = 0, 0.0, 0.0
        """Until a step, the largest excess and norm that have been found harmless."""

    def state_dict(self) -> dict[str, Any]:
        return {"baseline": asdict(self.baseline), "log": self.log.state_dict()}

    def read(self, step: int, loss: float, norm: float, rates: list[float]) -> Reading:
        baseline = self.baseline.usual()
        if baseline.level is None:
            return Reading(step, loss, norm, rates)
        earlier = self.log.earlier_rates(rates)
        if earlier and self.baseline.level is None:
            is_warm_up = max(rates) <= THRESHOLDS.warm_up_rate_jump * max(self.log.rates[-1][1])
            earlier = None if is_warm_up else earlier
        signs = baseline.is_huge(norm), earlier, self.log.has_weight_jump()
        return Reading(step, loss, norm, rates, baseline.excess(loss), *signs)

    def is_worth_trying(self, reading: Reading) -> bool:
        if not reading.is_suspect or reading.step < self._quiet_until:
            return False
        until, excess, norm = self._tried
        excess, norm = THRESHOLDS.larger_bump * excess, THRESHOLDS.larger_bump * norm
        is_larger = reading.excess > excess or (reading.has_huge_gradient and reading.norm > norm)
        if is_larger or reading.has_weight_jump or reading.step >= until:
            return True
        if reading.earlier_rates or (self.streak and self.streak & (self.streak + 1) == 0):
            return self._allowance > 0
        return not self.streak and self._allowance > THRESHOLDS.allowance / 2

    def note_harmless(self, reading: Reading, replays: int) -> None:
        until, excess, norm = self._tried
        if reading.step >= until:
            until, excess, norm = reading.step + HISTORY, 0.0, 0.0
        self._tried = until, max(excess, reading.excess), max(norm, reading.norm)
        self._allowance = max(self._allowance - replays, -THRESHOLDS.allowance)

    @property
    def is_damaged(self) -> bool:
        """Whether the weights are harmed, so that a step's batch and rate are not to blame."""
        return self.trouble is not None and (self.trouble.is_measured or self.streak > 0)

    def note_trouble(self, step: int, rise: float, is_measured: bool) -> Trouble:
        if self.trouble is None:
            earliest = step - THRESHOLDS.steps_after_norm_jump
            is_recent = self._jumped_at is not None and self._jumped_at >= earliest
            self.trouble = Trouble(step, rise, self._jumped_at if is_recent else None)
        self.trouble.is_measured |= is_measured
        return self.trouble

    def keep_quiet(self, step: int, *, quiet: bool = True) -> None:
        """Try no steps for a while, because what follows from an incident is no news."""
        self._quiet_until = step + THRESHOLDS.quiet_steps if quiet else 0

    def learn(self, reading: Reading, weights_are_good: bool | None) -> bool:
        """Take in a step that goes ahead, and return whether its batch should become a probe."""
        baseline, step = self.baseline, reading.step
        if reading.norm > THRESHOLDS.norm_over_median * baseline.norm > 0:
            self._jumped_at = step
        if baseline.level is None:
            self._first_window.append(reading)
        baseline.learn(reading.loss, reading.norm)
        if baseline.level is not None and baseline.level < self.lowest[1]:
            self.lowest = step, baseline.level
        regained = self._allowance + 1 / THRESHOLDS.steps_per_replay
        self._allowance = min(regained, THRESHOLDS.allowance)
        self._since_probe += 1
        self.streak = self.streak + 1 if reading.excess else 0
        if not self.streak:
            self.new_data_probe = None
        is_due = self._since_probe >= THRESHOLDS.probe_steps or not self.probes
        if not (is_due or self.streak or self.trouble or self._quiet_until or weights_are_good):
            return False
        is_raised = baseline.level is not None and (
            median(baseline.losses) - baseline.level > baseline.bar(THRESHOLDS.slight)
        )
        is_stale = is_raised and self._since_probe > HISTORY
        is_lasting = self.trouble and step - self.trouble.step >= THRESHOLDS.unexplained_steps
        if self.new_data_probe is not None and self.streak >= THRESHOLDS.new_level_steps:
            self.start_anew(last=THRESHOLDS.new_level_steps - 1)
        elif step == self._quiet_until or is_stale or is_lasting:
            self.start_anew()
        elif is_raised and weights_are_good:
            baseline.accept(THRESHOLDS.window)
            return not reading.has_huge_gradient
        elif is_raised or reading.is_suspect:
            return False
        elif self.trouble is None or step - self.trouble.step >= THRESHOLDS.probe_steps:
            self.trouble = None
            if self._quiet_until - step < THRESHOLDS.quiet_steps - THRESHOLDS.probe_steps:
                self._quiet_until = 0
        return (is_due or not self.probes) and not (self.trouble or self._quiet_until)

    def start_anew(self, last: int = THRESHOLDS.window) -> None:
        """Accept a higher loss that is the run's own doing, or that has been reported."""
        self.baseline.accept(last)
        self.probes, self.new_data_probe, self.trouble = [], None, None
        self.streak = self._quiet_until = 0

    def add_probe(self, probe: Probe | None) -> None:
        self._since_probe = 0
        if probe is not None:
            self.probes = probes = [*self.probes[1 - THRESHOLDS.probes :], probe]
            while len(probes) > 1 and _bytes(probes) > THRESHOLDS.probe_bytes:
                del probes[0]

    def roll_back(self, step: int) -> None:
        self.log.forget(step)
        if self._first_window and step < self._first_window[-1].step:
            # The damage may have been taken for what is usual.
            self._first_window = [each for each in self._first_window if each.step <= step]
            self.baseline = Baseline()
            for each in self._first_window:
                self.baseline.learn(each.loss, each.norm)
        self.new_data_probe = self.trouble = self._jumped_at = None
        self.streak = self._quiet_until = 0
        self._tried, self._allowance = (0, 0.0, 0.0), max(self._allowance, THRESHOLDS.allowance / 2)
        self.needs_new_values = True


def _bytes(probes: list[Probe]) -> int:
    return sum({key: size for probe in probes for key, size in probe.storages.items()}.values())
