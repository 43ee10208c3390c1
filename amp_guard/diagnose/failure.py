"""A harm as the scans found it, before anything is known of its cause."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from amp_guard.diagnose.diagnosis import Diagnosis, FailureKind
from amp_guard.experiments import Wanted
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.compat import StorageKey, storage_key
from amp_guard.trace.events import Taint
from amp_guard.vocabulary.records import Hit


@dataclass(eq=False)
class BadTensor:
    """One non-finite tensor."""

    label: str
    """Its name, or with a `holder`, what follows the holder's name: `.grad`."""
    tensor: torch.Tensor | None
    wanted: Wanted | None = None
    """How to find it in a replay."""
    holder: torch.Tensor | None = None
    """The parameter or buffer that it is, or belongs to."""
    before: torch.Tensor | None = None
    """A buffer's values before the step."""
    key: Hashable = None
    """Under which the run remembers it."""
    shares: tuple[float, float] | None = None
    """Of an output: the shares of its values that are NaN, and that are +inf."""
    value: object = None
    """A hyperparameter's value, or an output's peak."""
    storage: StorageKey | None = None
    """Where it lives, or lived."""
    taint: Taint | None = None
    deliberate: bool = False
    """Set by the diagnoser."""

    def __post_init__(self) -> None:
        if self.tensor is not None:
            self.storage = storage_key(self.tensor)


@dataclass(eq=False)
class Failure:
    """The non-finite tensors that one check found, or a watchpoint that fired."""

    kind: FailureKind
    step: int
    site: Site
    """Where it was noticed."""
    bad_tensors: list[BadTensor]
    loss_scale: float | None = None
    stale: bool = False
    """The gradients were non-finite before this step's backward began."""
    infinite_norm_at: Site | None = None
    """The gradients were clipped here by a norm that was infinite."""
    clipped: bool = False
    """Clipping by value has since hidden the infinities."""
    loss_is_finite: bool = False
    """The step had a loss, and it was."""
    is_final: bool = False
    """A trainer has been handed the output, so the loop can no longer deal with it."""
    optimizer: Optimizer | None = None
    had_state: bool = True
    old_state: BadTensor | None = None
    """Optimizer state of a harmed parameter that was non-finite before the update."""
    late: bool = False
    """It is judged a step after it happened, so the gradients that did it are gone."""
    unread_since: int | None = None
    """The first of the bounded updates after which the weights were not read."""
    hit: Hit | None = None
    diagnosis: Diagnosis | None = None
    """Where it had to be made before the ranks could agree."""

    @property
    def harmed(self) -> list[BadTensor]:
        """The bad tensors that are not deliberate."""
        return [each for each in self.bad_tensors if not each.deliberate]

    @property
    def wanted(self) -> list[Wanted]:
        """How a replay finds the harmed tensors."""
        return [each.wanted for each in self.harmed if each.wanted is not None]

    @property
    def may_be_dropped(self) -> bool:
        """An output is harm only where no backward follows, so there is no step to drop."""
        late = (FailureKind.UPDATE, FailureKind.OUTPUT, FailureKind.LEFTOVER, FailureKind.ERROR)
        return self.kind not in late and not self.stale
