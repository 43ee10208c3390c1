"""A run's counters and history, which outlive blocks."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer

from amp_guard.checks.fingerprint import Fingerprint
from amp_guard.diagnose.diagnosis import Harm, Reported
from amp_guard.diagnose.peak_history import PeakHistory
from amp_guard.evidence.incidents import count_repeat
from amp_guard.measure.gradients import GradScan
from amp_guard.trace.exports import Streaks
from amp_guard.vocabulary.names import FLOAT16_MAX
from amp_guard.vocabulary.notices import warn_once
from amp_guard.vocabulary.records import HISTORY, Incident, StepRecord
from amp_guard.vocabulary.watchpoints import Watch
from amp_guard.watch import Watcher

COUNTERS = ("skipped_steps", "dropped_steps", "dropped_in_a_row", "incidents", "excused", "dumps")

_MOST_FAULTS, _MOST_ALERTS = 1000, 100
_LIVE_STEPS, _MOST_LIVE_TRACES = 20, 3
# A scaler that starts far too high skips about 20 steps.
_STALLED = 50

_serials = itertools.count()
Listener = TypeVar("Listener")


@dataclass(eq=False)
class RunState:
    """Only its own methods change the counters and the streak.

    It holds models and optimizers weakly and no tensor, or they would never be freed.
    """

    step: int = 0
    skipped_steps: int = 0
    """By the scaler or by the guard."""
    skipped_in_a_row: int = 0
    dropped_steps: int = 0
    """By the guard."""
    dropped_in_a_row: int = 0
    """For a non-finite value: what `skip_bad_steps` limits."""
    incidents: int = 0
    excused: int = 0
    """Faults that the op and module lists passed over."""
    dumps: int = 0
    watch_hits: int = 0

    history: deque[tuple[Any, ...]] = field(default_factory=lambda: deque(maxlen=HISTORY))
    """The fields of a `StepRecord` for each step. Making the records takes ten times as long."""
    gradient_scans: dict[int, tuple[int, Any]] = field(default_factory=dict)
    """The last steps' numbers and scans, which have each tensor's norm, by `step % HISTORY`."""
    peaks: PeakHistory = field(default_factory=PeakHistory)
    first_peaks: dict[int, float] = field(default_factory=dict)
    """Of each weight, by its id, before its first update."""
    largest_output: float | None = None
    layer_metrics: dict[str, float] = field(default_factory=dict)

    seen: dict[object, Reported] = field(default_factory=dict)
    """The latest incident of each fault."""
    alerts: dict[Hashable, Reported] = field(default_factory=dict)
    """By kind and place."""
    held_alert: Incident | None = None
    """To be raised when the ranks next agree."""
    listed_samples: set[Hashable] = field(default_factory=set)
    logged_hits: set[Hashable] = field(default_factory=set)
    latest: Reported | None = None
    """Of the present streak of harmful steps."""
    streak: int = 0
    ruined: int = 0
    """If the weights or the state are damaged, a count of the non-finite tensors."""
    trace_until: int = 0
    """Ops are traced live before this step, to catch a fault that a replay missed."""
    live_traces: int = 0

    known_bad: dict[Hashable, int] = field(default_factory=dict)
    """How bad each non-finite parameter and optimizer state already is."""
    deliberate: set[Hashable] = field(default_factory=set)
    """Tensors whose infinities have turned out to be meant."""
    meant_outputs: dict[Hashable, tuple[float, float]] = field(default_factory=dict)
    """For each output, the shares of NaN and of +inf that have turned out to be meant."""
    export_streaks: Streaks = field(default_factory=dict)
    written_by_loop: set[int] = field(default_factory=set)
    fingerprint: Fingerprint | None = None
    """From the end of the last block, until the next one has compared it."""

    models: WeakKeyDictionary[nn.Module, None] = field(default_factory=WeakKeyDictionary)
    optimizers: WeakSet[Optimizer] = field(default_factory=WeakSet)
    has_trained: bool = False
    """The next new model then starts a run of its own."""
    overflowed: bool = False
    """The scaler skipped the last step."""
    drop_next_update: bool = False
    """A block dropped its step, and ended before the update."""
    hidden_updates: bool = False
    groups_met: set[Hashable] = field(default_factory=set)
    serial: int = field(default_factory=_serials.__next__)
    _watchers: dict[tuple[Watch, ...], Watcher] = field(default_factory=dict)
    _listeners: dict[type, Any] = field(default_factory=dict)

    def state_dict(self) -> dict[str, int]:
        return {name: int(getattr(self, name)) for name in COUNTERS}

    def load_state_dict(self, counters: Mapping[str, int]) -> None:
        vars(self).update(counters)

    def commit(
        self, record: tuple[Any, ...], scans: Sequence[GradScan], dropped: bool, harmful: bool
    ) -> None:
        """Note that a checked step has ended. `record` has the fields of its `StepRecord`."""
        self.history.append(record)
        if scans:
            self.gradient_scans[self.step % HISTORY] = self.step, scans[0].scan
        skipped = record[-1]
        self.overflowed = skipped and not dropped
        if skipped:
            self.count_skip(dropped=dropped)
        else:
            self.skipped_in_a_row = 0
        if self.latest is not None and not harmful:
            self.end_streak()
        if not (harmful or skipped):
            self.dropped_in_a_row = 0

    def count_skip(self, *, dropped: bool) -> None:
        self.skipped_steps += 1
        self.dropped_steps += dropped
        self.skipped_in_a_row += 1
        # An alert comes sooner, but alerts can be off.
        if self.skipped_in_a_row == _STALLED:
            by = "the guard" if dropped else "the scaler"
            warn_once(
                f"the last {_STALLED} steps, up to step {self.step:,}, were all skipped, the last "
                f"one by {by}. The model is not being trained."
            )

    def note_training(self, model: nn.Module | None) -> None:
        self.has_trained = True
        if model is not None:
            self.models[model] = None

    def count_updates(self, count: int) -> None:
        self.step += count

    def take_steps(self) -> int:
        """Return the count of steps, for the run that this one is merged into."""
        steps, self.step = self.step, 0
        return steps

    def count_drop(self) -> None:
        self.dropped_in_a_row += 1

    def count_hits(self, count: int) -> None:
        self.watch_hits += count

    def add_layer_metrics(self, figures: Mapping[str, float]) -> None:
        self.layer_metrics.update(figures)

    def count_dump(self) -> None:
        self.dumps += 1

    def leave_unfinished(self, *, dropped: bool, abandoned: bool) -> None:
        """A block has ended between a backward and its update."""
        if dropped:
            self.drop_next_update = not abandoned
        elif not self.optimizers:
            self.dropped_in_a_row = 0

    def take_drop(self) -> bool:
        """Whether the update that is beginning was dropped by an earlier block."""
        dropped, self.drop_next_update = self.drop_next_update, False
        return dropped

    def note_write(self, parameter: object) -> None:
        self.written_by_loop.add(id(parameter))

    def note_exit(self) -> None:
        """No recorder will see the loop's writes for a while."""
        self.fingerprint = Fingerprint(self.models, self.optimizers)

    def take_outside_writes(self) -> tuple[list[Tensor], list[Optimizer]]:
        """Return the weights that were written, and the optimizers that were loaded, since then."""
        before, self.fingerprint = self.fingerprint, None
        if before is None:
            return [], []
        return before.written(self.models, self.optimizers), before.loaded(self.optimizers)

    def note_hidden_update(self) -> None:
        self.hidden_updates = True
        warn_once(
            "the weights are updated where the guard cannot see it, as by a custom kernel. "
            "Gradients are judged after each backward, and no step can be dropped."
        )

    def add_peaks(self, peaks: Mapping[nn.Module, float], largest: float | None) -> None:
        self.peaks.add(self.step, peaks)
        self.largest_output = largest

    def add_incident(self, reported: Reported) -> None:
        signature = reported.diagnosis.signature
        earlier = self.seen.get(signature)
        self.incidents += 1
        if earlier is not None or len(self.seen) < _MOST_FAULTS:
            self.seen[signature] = reported
        if reported.diagnosis.harm is not Harm.STRICT:
            self.streak = self.streak + 1 if earlier and earlier is self.latest else 1
            self.latest, self.ruined = reported, 0

    def add_alert(self, alert: Reported) -> bool:
        """Keep the alert, and return whether it is new."""
        found = alert.diagnosis
        place = found.cause, found.op, (found.file, found.line) if found.file else found.module
        if (earlier := self.alerts.get(place)) is not None:
            count_repeat(earlier.incident)
        elif is_kept := len(self.alerts) < _MOST_ALERTS:
            self.alerts[place] = alert
        return earlier is None and is_kept

    def hold_alert(self, alert: Incident) -> None:
        self.held_alert = self.held_alert or alert

    def take_held_alert(self) -> Incident | None:
        alert, self.held_alert = self.held_alert, None
        return alert

    def add_repeat(self) -> None:
        self.incidents += 1
        self.streak += 1
        if self.latest is not None:
            count_repeat(self.latest.incident)

    def note_damage(self, damage: int) -> None:
        """Less damage than before means that the loop has restored the model."""
        if damage < self.ruined:
            self.end_streak()
        else:
            self.ruined = damage

    def note_meant(self, key: Hashable, shares: tuple[float, float] | None) -> None:
        if shares is None:
            self.deliberate.add(key)
        else:
            nan, inf = map(max, shares, self.meant_outputs.get(key, shares))
            self.meant_outputs[key] = nan, inf

    def excuse(self, op: str | None, module: str | None) -> None:
        self.excused += 1
        where = f" in {module}" if module else ""
        warn_once(
            f"a non-finite value was born in {op}{where}, which the op and module lists skip. "
            "Such values are only counted, as excused_faults in metrics().",
            key=f"excused {self.serial}",
        )

    def end_streak(self) -> None:
        self.latest, self.streak, self.ruined = None, 0, 0

    def start_tracing(self) -> int:
        """For how many steps ops are traced live from now on; 0 if they are not to be again."""
        if self.step < self.trace_until or self.live_traces >= _MOST_LIVE_TRACES:
            return 0
        self.live_traces += 1
        self.trace_until = self.step + 1 + _LIVE_STEPS
        return _LIVE_STEPS

    def stop_tracing(self) -> None:
        self.trace_until = 0

    def watcher(self, watches: tuple[Watch, ...]) -> Watcher:
        if watches not in self._watchers:
            self._watchers[watches] = Watcher(watches)
        return self._watchers[watches]

    def listener(self, kind: type[Listener]) -> Listener:
        if kind not in self._listeners:
            self._listeners[kind] = kind()
        return self._listeners[kind]

    def metrics(self) -> dict[str, float]:
        """Only what has been measured."""
        values: dict[str, float | None] = {
            "skipped_steps": self.skipped_steps,
            "dropped_steps": self.dropped_steps,
            "incidents": self.incidents,
            "excused_faults": self.excused,
            "alerts": len(self.alerts),
            "watch_hits": self.watch_hits,
            **self.layer_metrics,
        }
        if self.history:
            last = StepRecord(*self.history[-1])
            values |= {"loss_scale": last.loss_scale, "grad_norm": last.grad_norm}
        if self.largest_output:
            values["float16_headroom"] = FLOAT16_MAX / self.largest_output
        return {name: value for name, value in values.items() if value is not None}
