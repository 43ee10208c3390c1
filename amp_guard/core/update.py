"""One call of an optimizer's or a scaler's `step`, while it runs."""

import math
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_guard import measure
from amp_guard.core.distributed import Ranks
from amp_guard.core.gradients import GradientCheck
from amp_guard.core.optimizer_plan import UpdateCheck, parameters_of
from amp_guard.core.registry import record_of
from amp_guard.core.run_state import RunState
from amp_guard.hooks import call_sites, compat
from amp_guard.hooks.call_sites import Site


class Update:
    """Owns the gradients that are hidden from the optimizer, and puts them back."""

    token: Any = None
    """That of the monitor's phase, while an optimizer runs its own code."""
    closures = 0
    ranks: Ranks | None = None
    gradients: GradientCheck | None = None

    def __init__(self, optimizer: Optimizer, frame: FrameType | None) -> None:
        """`frame` is that of the optimizer's `step`. If that raises, no hook says so."""
        self.optimizer, self.frame, self.site = optimizer, frame, call_sites.here(4)
        self.parameters = parameters_of([optimizer])
        self.record = record_of(optimizer)
        self.had_state = bool(getattr(optimizer, "state", None))
        self._hidden: list[tuple[Tensor, Tensor]] = []

    @property
    def has_raised(self) -> bool:
        return self.frame is not None and not compat.is_on_stack(self.frame)

    def hide_gradients(self, optimizer: Optimizer) -> None:
        """An optimizer passes over a parameter with no gradient; with zeros it would decay it."""
        for parameter in parameters_of([optimizer]):
            if parameter.grad is not None:
                self._hidden.append((parameter, parameter.grad))
                parameter.grad = None

    def put_back_gradients(self) -> None:
        """As zeros, because the loop may read them, or may add to them."""
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient.detach().zero_()

    def check(self, run: RunState) -> UpdateCheck:
        """Of what the update has written."""
        peak = self.gradients.applied_peak() if self.gradients else None
        check = self.record.optimizer_plan.check(
            run, self.optimizer, self.parameters, self.site, peak
        )
        check.had_state = self.had_state
        return check


def check_by_hand(run: RunState, parameters: list[Tensor], site: Site) -> UpdateCheck:
    """Of an update that the loop made itself."""
    check = UpdateCheck(
        run, None, list(map(id, parameters)), [], measure.scan_peaks(parameters), site
    )
    check.parameters = parameters
    return check


def spoil_gradients(parameters: list[Tensor], *, scaled: bool) -> None:
    """The update lies beyond the block, and maybe beyond any: leave it nothing to apply."""
    for parameter in parameters:
        if not scaled:
            parameter.grad = None
        elif parameter.grad is not None and parameter.grad.layout is torch.strided:
            # A scaler refuses to step without gradients, and skips a step with these.
            parameter.grad.detach().fill_(math.inf)
