"""A run's counters and history. They belong to its model, weakly, and outlive blocks."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from torch import nn
from torch.optim import Optimizer

from amp_guard.vocabulary.names import FLOAT16_MAX
from amp_guard.vocabulary.records import Incident, StepRecord
from amp_guard.vocabulary.watchpoints import Watch
from amp_guard.watch import Watcher

HISTORY = 200
COUNTERS = ("skipped_steps", "dropped_steps", "dropped_in_a_row", "incidents", "excused", "dumps")

_births = itertools.count()


class PeakHistory:
    """Each module's peak over the last steps, in four bytes a module and step."""

    def __init__(self) -> None:
        self._columns: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self._width = 0
        self._rows: deque[tuple[int, np.ndarray]] = deque(maxlen=HISTORY)

    def add(self, step: int, peaks: Mapping[nn.Module, float]) -> None:
        columns = [self._column(module) for module in peaks]
        row = np.full(self._width, np.nan, np.float32)
        with np.errstate(over="ignore"):
            row[columns] = list(peaks.values())
        self._rows.append((step, row))

    def of(self, module: nn.Module) -> dict[int, float]:
        column = self._columns.get(module, self._width)
        known = ((step, float(row[column])) for step, row in self._rows if column < len(row))
        return {step: peak for step, peak in known if not math.isnan(peak)}

    def _column(self, module: nn.Module) -> int:
        column = self._columns.setdefault(module, self._width)
        self._width = max(self._width, column + 1)
        return column


@dataclass(eq=False)
class Run:
    """It must hold no model, optimizer or tensor, or they would never be freed."""

    step: int = 0
    skipped_steps: int = 0
    """By the scaler or by the guard."""
    dropped_steps: int = 0
    """By the guard."""
    dropped_in_a_row: int = 0
    incidents: int = 0
    excused: int = 0
    """Faults that the op and module lists passed over."""
    dumps: int = 0

    history: deque[StepRecord] = field(default_factory=lambda: deque(maxlen=HISTORY))
    peaks: PeakHistory = field(default_factory=PeakHistory)
    largest_output: float | None = None

    seen: dict[object, Incident] = field(default_factory=dict)
    """The latest incident of each fault."""
    said: set[Hashable] = field(default_factory=set)
    """Watchpoint hits that have been logged."""
    latest: Incident | None = None
    """Of the present streak of harmful steps."""
    streak: int = 0
    ruined: bool = False
    trace_until: int = 0
    """Ops are traced live before this step, to catch a fault that a replay missed."""
    live_traces: int = 0

    known: dict[Hashable, int] = field(default_factory=dict)
    """How bad each non-finite parameter, buffer and optimizer state already is."""
    meant: set[Hashable] = field(default_factory=set)
    """Those of them whose infinities have turned out to be deliberate."""
    written_before: set[int] = field(default_factory=set)
    baselined: WeakSet[Any] = field(default_factory=WeakSet)

    models: WeakKeyDictionary[nn.Module, None] = field(default_factory=WeakKeyDictionary)
    claimed: bool = False
    """A model has been trained in it, so that the next new one starts a run of its own."""
    optimizers: WeakKeyDictionary[Optimizer, WeakSet[Optimizer]] = field(
        default_factory=WeakKeyDictionary
    )
    """For each, the others that step on the same backward pass."""
    overflowed: bool = False
    """The scaler skipped the last step."""
    dropping: bool = False
    """A block found harm and ended before the update, which is still to be dropped."""
    hidden_updates: bool = False
    ranks_met: bool = False
    birth: int = field(default_factory=_births.__next__)
    _watchers: dict[tuple[Watch, ...], Watcher] = field(default_factory=dict)

    def watcher(self, watches: tuple[Watch, ...]) -> Watcher:
        if watches not in self._watchers:
            self._watchers[watches] = Watcher(watches)
        return self._watchers[watches]

    def metrics(self) -> dict[str, float]:
        """Only what has been measured."""
        values: dict[str, float | None] = {
            "skipped_steps": self.skipped_steps,
            "dropped_steps": self.dropped_steps,
            "incidents": self.incidents,
            "excused_faults": self.excused,
        }
        if self.history:
            last = self.history[-1]
            values |= {"loss_scale": last.loss_scale, "grad_norm": last.grad_norm}
        if self.largest_output:
            values["float16_headroom"] = FLOAT16_MAX / self.largest_output
        return {name: value for name, value in values.items() if value is not None}


runs: WeakKeyDictionary[nn.Module | Optimizer, Run] = WeakKeyDictionary()


def run_of(owner: nn.Module | Optimizer) -> Run:
    if owner not in runs:
        runs[owner] = Run()
    return runs[owner]
