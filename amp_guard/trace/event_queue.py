"""Events that wait, in order, for their scans to be read back."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from amp_guard import measure
from amp_guard.measure import Scan
from amp_guard.trace.events import Operand, OpEvent

_LONGEST = 200_000

Action = Callable[[OpEvent], object]
Scans = list[tuple[Scan, list[Operand]]]


class _Queued(NamedTuple):
    action: Action
    event: OpEvent
    scans: Scans
    describes_finite: bool
    """Its operands get their statistics even if all are finite."""


class EventQueue(list[_Queued]):
    may_defer = True

    def defers(self, tensors: list[torch.Tensor]) -> bool:
        return self.may_defer and (bool(self) or any(map(measure.is_deferred, tensors)))

    def add(self, action: Action, event: OpEvent, scans: Scans, describes_finite: bool) -> None:
        self.append(_Queued(action, event, scans, describes_finite))
        if len(self) > _LONGEST:
            self.resolve()

    def submit(
        self, action: Action, event: OpEvent, operands: list[Operand], tensors: list[torch.Tensor]
    ) -> None:
        """Scan the operands' tensors, and act at once if that takes no wait."""
        defers = self.defers(tensors)
        self.add(action, event, [(measure.scan_stats(tensors), operands)] if tensors else [], True)
        if not defers:
            self.resolve()

    def pending(self) -> list[Scan]:
        return [scan for queued in self for scan, _ in queued.scans]

    def resolve(self) -> None:
        measure.read_back(self.pending())
        queue, self[:] = list(self), []
        for action, event, scans, describes_finite in queue:
            if describes_finite or not all(scan.finite for scan, _ in scans):
                for scan, scanned in scans:
                    for index, operand in enumerate(scanned):
                        operand.stats = scan.stats(index)
            action(event)
