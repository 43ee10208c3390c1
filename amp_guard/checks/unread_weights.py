"""Weights that no scan has read since their last update, because that update was bounded."""

import weakref
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from amp_guard.checks.detectors import Check
from amp_guard.checks.optimizer_plan import OptimizerPlan, UpdateCheck
from amp_guard.checks.run import Run
from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import Site
from amp_guard.measure.plan import scan_plan

_MOST_OPTIMIZERS = 64


@dataclass(slots=True)
class _Entry:
    optimizer: weakref.ref[Optimizer]
    parameters: list[compat.TensorRef]
    """A function may return the model and let its optimizer go."""
    run: Run
    first_step: int
    last_step: int
    site: Site


class UnreadWeights:
    """Owns the list of them. They are read before a checkpoint, and as a block ends."""

    def __init__(self) -> None:
        self._entries: dict[OptimizerPlan, _Entry] = {}

    def add(
        self,
        plan: OptimizerPlan,
        optimizer: Optimizer,
        parameters: list[Tensor],
        run: Run,
        site: Site,
    ) -> list[Check]:
        """Note a bounded update. Returns checks if a loop makes one optimizer after another."""
        if (entry := self._entries.get(plan)) is not None:
            entry.last_step, entry.site = run.step, site
            return []
        checks = self.take_checks() if len(self._entries) >= _MOST_OPTIMIZERS else []
        references = list(map(compat.TensorRef, parameters))
        self._entries[plan] = _Entry(
            weakref.ref(optimizer), references, run, run.step, run.step, site
        )
        return checks

    def remove(self, plan: OptimizerPlan) -> int | None:
        """They have been scanned. Returns the first step that had not been, if there was one."""
        entry = self._entries.pop(plan, None)
        return None if entry is None else entry.first_step

    def take_checks(self) -> list[Check]:
        entries, self._entries = self._entries, {}
        return list(map(_check, entries.values()))


def _check(entry: _Entry) -> UpdateCheck:
    weights = [weight for weight in map(compat.revive, entry.parameters) if weight is not None]
    scan, ids = scan_plan("unread", *map(id, weights[:1])).peaks(weights), list(map(id, weights))
    optimizer = entry.optimizer()
    check = UpdateCheck(entry.run, optimizer, ids, None, scan, entry.site, step=entry.last_step)
    check.late, check.unread_since, check.references = True, entry.first_step, entry.parameters
    return check
