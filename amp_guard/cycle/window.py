"""All that is gathered between one update and the next."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from amp_guard.cycle.checks import Check, LossCheck
from amp_guard.cycle.gradients import Gradients
from amp_guard.cycle.holdings import Holdings, holdings_of
from amp_guard.cycle.probes import Probes
from amp_guard.cycle.run import Run
from amp_guard.cycle.state_checks import Baseline, HoldingsCheck, WrittenCheck
from amp_guard.diagnose.failure import Diagnosis
from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import NOWHERE, Site
from amp_guard.hooks.model_tree import walk
from amp_guard.measure import Scan
from amp_guard.replay.player import OldBuffer
from amp_guard.vocabulary.records import Incident, StepRecord


class Sentinel(NamedTuple):
    """One parameter as the last backward left it. It shows what has happened out of sight."""

    parameter: torch.Tensor
    version: int
    gradient_version: int


@dataclass(eq=False)
class Window:
    models: dict[nn.Module, None] = field(default_factory=dict)
    trained: bool = False
    """A model in training has decided whose run this is."""
    holdings: dict[nn.Module, tuple[Holdings, Run]] = field(default_factory=dict)
    written: dict[int, torch.Tensor] = field(default_factory=dict)
    """Parameters that the loop has written."""
    waiting: list[Check] = field(default_factory=list)
    losses: list[LossCheck] = field(default_factory=list)
    gradients: Gradients = field(default_factory=Gradients)
    probes: Probes = field(default_factory=Probes)

    backwards: int = 0
    site: Site = NOWHERE
    """Of the last backward or model call."""
    sentinel: Sentinel | None = None
    zeroed: bool = False
    updated_by_hand: bool = False
    scale: torch.Tensor | None = None
    scale_scan: Scan | None = None

    watched: tuple[list[str], list[torch.Tensor]] | None = None
    """The parameters that the watchpoints saw before the update."""

    early: Diagnosis | None = None
    """Found under `strict`, and waiting for the other ranks."""
    incident: Incident | None = None
    dropped: bool = False
    grad_norm: float | None = None
    grad_peak: float | None = None
    overflowed: bool = False
    _holdings_checks: list[HoldingsCheck] = field(default_factory=list)

    def hold(self, model: nn.Module, run: Run, *, every_buffer: bool, late: bool = False) -> None:
        """Copy a model's buffers before it first runs. `late`: it has run already."""
        if model in self.holdings:
            return
        holdings = holdings_of(model)
        if late:
            holdings.find(model)
        else:
            holdings.take(model, every_buffer=every_buffer)
        self.holdings[model] = holdings, run
        if holdings.places and model not in run.baselined:
            run.baselined.add(model)
            self.waiting.insert(0, Baseline(HoldingsCheck(run, holdings, NOWHERE)))

    def state_checks(self, run: Run, site: Site) -> list[Check]:
        held = [(holdings, own) for holdings, own in self.holdings.values() if holdings.places]
        self._holdings_checks = [HoldingsCheck(own, holdings, site) for holdings, own in held]
        written = [WrittenCheck(run, list(self.written.values()), site)] if self.written else []
        self.written = {}
        return [*self._holdings_checks, *written]

    def old_buffers(self) -> list[OldBuffer]:
        return [old for holdings, _ in self.holdings.values() for old in holdings.old]

    @property
    def restorable(self) -> bool:
        return all(holdings.complete for holdings, _ in self.holdings.values())

    def restore(self) -> None:
        # A part of a model may have been held before the whole was: the earlier copy wins.
        for holdings, _ in reversed(self.holdings.values()):
            holdings.restore()
        for check in self._holdings_checks:
            check.forget()

    def parameters(self) -> list[torch.Tensor]:
        parts = (part for model in self.models for part in walk(model))
        found = (p for part in parts for p in part._parameters.values() if p is not None)
        return list({id(p): p for p in found if p.is_leaf}.values())

    def forget_backward(self) -> None:
        """The gradients so far are gone, and the step starts over."""
        self.waiting = [check for check in self.waiting if check not in self.losses]
        self.losses, self.gradients, self.backwards = [], Gradients(), 0
        self.zeroed, self.sentinel = False, None

    def post_sentinel(self, candidates: Iterable[torch.Tensor]) -> None:
        self.zeroed, self.sentinel = False, None
        for parameter in candidates:
            if parameter.grad is not None:
                versions = compat.version(parameter), compat.version(parameter.grad)
                self.sentinel = Sentinel(parameter, *versions)
                return

    @property
    def updated_unseen(self) -> bool:
        sentinel = self.sentinel
        return sentinel is not None and compat.version(sentinel.parameter) != sentinel.version

    @property
    def abandoned(self) -> bool:
        """The gradients have been cleared, with no update that the guard saw."""
        if self.sentinel is None:
            return False
        gradient = self.sentinel.parameter.grad
        if gradient is None:
            return True
        return self.zeroed and compat.version(gradient) != self.sentinel.gradient_version

    @property
    def loss_scale(self) -> float | None:
        return None if self.scale_scan is None else float(self.scale_scan.peaks[0])

    def record(self, step: int) -> StepRecord:
        """Call only when the scans have been read back."""
        return StepRecord(
            step,
            loss=sum(loss.value for loss in self.losses) if self.losses else None,
            loss_scale=self.loss_scale,
            grad_norm=self.grad_norm,
            grad_peak=self.grad_peak,
            output_peak=self.probes.largest,
            skipped=self.overflowed or self.dropped,
        )
