"""Judges a run under autocast: what went wrong, and in whose code.

Rounding alone can move one tensor a long way, as when a top-k picks another entry. So a finite
error counts only if the loss or the gradients suffer. A value that is too large counts unless
its module is seen to absorb the overflow.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from amp_guard.auditing.compare import PrecisionComparison, Stretch, narrow_modules
from amp_guard.auditing.formats import Format
from amp_guard.auditing.recorder import ModuleCall
from amp_guard.auditing.reference import Reference, is_kept
from amp_guard.vocabulary.numbers import figure

# All are relative errors against float32.
_LOSS_TOLERANCE = 0.01  # or four of the dtype's epsilons, if that is more
_SLIGHT_JUMP = 0.01
_SMALL_JUMP = 0.05
_LARGE_JUMP = 0.25
_HARM = 0.1
_MODULE_HARM = 0.5
# A jump is also this many times the error that the module was handed.
_GROWTH = 4
# Beyond this a value is `finfo.max`, put there on purpose.
_SENTINEL = 1e37


@dataclass(frozen=True)
class PrecisionFault:
    kind: str
    call: ModuleCall | None
    """Whose own code is to blame; None for the loss function's, or where that is not known."""
    message: str
    peak: float | None = None
    """The value that does not fit. With it, the blame is certain."""


def jumped(stretch: Stretch, least: float = _SMALL_JUMP) -> bool:
    return (stretch.error or 0.0) > max(least, _GROWTH * stretch.error_before)


def unharmed(runs: list[PrecisionComparison]) -> set[str]:
    """The modules that compute in a narrow dtype, and hand on nothing wrong."""
    stretches = [(s.owner.name, s) for run in runs for s in run.stretches if s.owner]
    harmed = {name for name, s in stretches if s.spoilt or jumped(s, _SLIGHT_JUMP)}
    harmed |= {name for name, s in stretches if s.error == math.inf}
    harmed |= {run.failure[0].name for run in runs if run.failure and run.failure[0]}
    return narrow_modules(runs) - harmed


class FaultFinder:
    def __init__(self, reference: Reference, format: Format, margin: float) -> None:
        self._reference = reference
        self._format = format
        self.roof = format.max / margin
        self.absorbing: set[str] = set()
        """Modules whose results do not suffer from an overflow inside, as when a tanh follows."""
        self._jumps: set[tuple[ModuleCall | None, bool]] = set()

    def all(
        self, run: PrecisionComparison, keep: Collection[str], scale: float
    ) -> list[PrecisionFault]:
        harmed = (run.gradient_error or 0.0) > _HARM or self._worst_gradient(run) > _MODULE_HARM
        return self.forward(run, keep, harmed) or list(self._backward(run, scale, harmed))

    def forward(
        self, run: PrecisionComparison, keep: Collection[str], harmed: bool = False
    ) -> list[PrecisionFault]:
        """Return the faults of the forward pass. `harmed` says that the gradients are far off."""
        loss_off = self._loss_is_off(run)
        overflows = {s.owner: s.op for s in reversed(run.stretches) if s.overflowed}
        faults = []
        for stretch in run.stretches:
            fault = None if is_kept(stretch.owner, keep) else self._range_fault(stretch, overflows)
            # After the first fault the values say nothing of the code that they pass through.
            if fault := fault or self._error_fault(stretch, harmed, loss_off):
                faults.append(fault)
                break
        if not faults and run.failure:
            faults.append(PrecisionFault("exception", *run.failure))
        if not faults and loss_off:
            message = f"the loss is {run.loss:.5g}, and {run.true_loss:.5g} in float32"
            faults.append(PrecisionFault("loss_error", None, message))
        # But float32 knows every product that is too large, which saves a run for each.
        for stretch in run.stretches:
            peak, op = stretch.product
            if self.roof < peak < _SENTINEL and not is_kept(stretch.owner, keep):
                faults.append(self._too_large(stretch.owner, op, peak))
        return faults

    def _range_fault(
        self, stretch: Stretch, overflows: dict[ModuleCall | None, str]
    ) -> PrecisionFault | None:
        owner, (peak, op) = stretch.owner, stretch.product
        if self.roof < peak < _SENTINEL:
            return self._too_large(owner, op, peak)
        if owner is not None and owner.name in self.absorbing:
            return None
        tight = stretch.overflowed or stretch.peak > self.roof
        if not (tight and self.roof < stretch.true_peak < _SENTINEL):
            return None
        if owner in overflows:
            return self._too_large(owner, overflows[owner], stretch.true_peak)
        return self._too_large(owner, stretch.op, stretch.peak)

    def _too_large(self, call: ModuleCall | None, op: str, peak: float) -> PrecisionFault:
        name, limit = self._format.name, self._format.max
        reaches = f"{_spoken(op)} reaches {figure(peak)}"
        if peak > limit:
            return PrecisionFault(
                "overflow", call, f"{reaches}; {name} ends at {figure(limit)}", peak
            )
        return PrecisionFault(
            "headroom", call, f"{reaches}, {peak / limit:.0%} of {name}'s limit", peak
        )

    def _error_fault(self, stretch: Stretch, harmed: bool, loss_off: bool) -> PrecisionFault | None:
        what = "the loss" if stretch.call is None else "its output"
        if stretch.call is not None and not stretch.leaving:
            what = f"what it hands to {stretch.call.name or 'the model'}"
        if stretch.spoilt or (stretch.error == math.inf and (harmed or loss_off)):
            return PrecisionFault(
                "non_finite", stretch.owner, f"{what} is not finite, unlike in float32"
            )
        place = (stretch.call, stretch.leaving)
        # A fix must bring a jump well down, not to just under the line.
        found = (loss_off or place in self._jumps) and jumped(stretch)
        if stretch.call is None or not (found or (harmed and jumped(stretch, _LARGE_JUMP))):
            return None
        self._jumps.add(place)
        message = (
            f"the error jumps from {stretch.error_before:.2%} to {stretch.error:.0%} in {what}"
        )
        return PrecisionFault("error_jump", stretch.owner, message)

    def _loss_is_off(self, run: PrecisionComparison) -> bool:
        if run.loss is None or not math.isfinite(run.loss):
            return True
        eps = self._format.eps
        # The second term is for a loss near zero, such as a mean of signed values.
        allowed = max(max(_LOSS_TOLERANCE, 4 * eps) * abs(run.true_loss), eps / 2 * run.output_size)
        return abs(run.loss - run.true_loss) > allowed

    def _backward(
        self, run: PrecisionComparison, scale: float, harmed: bool
    ) -> Iterator[PrecisionFault]:
        at = f"at a loss scale of {figure(scale)}"
        if run.backward_fault and harmed:
            call, op = run.backward_fault
            yield PrecisionFault(
                "gradient_overflow", call, f"in backward, {_spoken(op)} is not finite {at}"
            )
        elif run.gradient_error == math.inf:
            yield PrecisionFault("gradient_overflow", None, f"the gradients are not finite {at}")
        elif self._worst_gradient(run) > _HARM:
            calls = {s.owner.name: s.owner for s in run.stretches if s.owner and s.narrow}
            for name, call in calls.items():
                if self.underflow([name], scale) > _SMALL_JUMP:
                    message = f"its gradients underflow {at}, and others leave no room for more"
                    yield PrecisionFault("gradient_underflow", call, message)

    def _worst_gradient(self, run: PrecisionComparison) -> float:
        errors = (e for name, e in run.gradient_errors.items() if self._reference.trains(name))
        return max(errors, default=0.0)

    def underflow(self, names: Iterable[str], scale: float) -> float:
        """The worst error that underflow is expected to give these modules' gradients."""
        tallies = [tally for name in names for tally in self._reference.gradients_of(name)]
        return max((self._format.underflow_error(t.histogram, scale) for t in tallies), default=0.0)


def _spoken(op: str) -> str:
    return "a cast" if op == "to_copy" else op
