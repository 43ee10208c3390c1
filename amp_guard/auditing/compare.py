"""Sets a run under autocast against the float32 one, and keeps only the differences."""

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass, field

from amp_guard.auditing import sampling
from amp_guard.auditing.formats import MASK
from amp_guard.auditing.recorder import Border, ModuleCall, Pass, Snapshot
from amp_guard.auditing.subject import Subject


@dataclass(slots=True)
class Stretch:
    """A module's own code between two borders, and the tensors that it hands across the second."""

    call: ModuleCall | None
    leaving: bool
    owner: ModuleCall | None

    error: float | None = None
    """The worst among the tensors."""
    error_before: float = 0.0
    """The worst among what `owner` has been handed so far, by its caller and its children."""
    spoilt: bool = False
    """A tensor holds NaN or +inf, and in float32 does not."""
    hands_narrow: bool = False
    """A tensor has a narrow dtype."""

    narrow: bool = False
    """An op put out a narrow dtype."""
    peak: float = 0.0
    """The largest finite value among those outputs."""
    op: str = ""
    """The first op that overflowed, or else the one that reached `peak`."""
    overflowed: bool = False
    true_peak: float = 0.0
    """In float32, the largest value that `owner` took in or computed."""
    product: tuple[float, str] = (0.0, "")
    """In float32, the peak and the name of the largest product that autocast narrows here."""


@dataclass
class PrecisionComparison:
    """One batch."""

    stretches: list[Stretch]
    loss: float | None
    true_loss: float
    output_size: float
    """The root mean square of the model's outputs, whose rounding the loss cannot escape."""
    failure: tuple[ModuleCall | None, str] | None
    gradient_errors: dict[str, float] = field(default_factory=dict)
    gradient_error: float | None = None
    """Over all weights; inf if any gradient is not finite."""
    gradient_peak: float = 0.0
    """The largest finite narrow value in backward, loss scale included."""
    backward_fault: tuple[ModuleCall | None, str] | None = None
    """The first op in backward with a narrow output that is not finite."""


def compare(subject: Subject, exact: Pass, low: Pass) -> PrecisionComparison:
    result = PrecisionComparison(
        _stretches(exact, low), low.loss, exact.loss or 0.0, _output_size(exact), low.failure
    )
    for name, module in subject.modules.items():
        error = sampling.joint_error(low.sketches, exact.sketches, module.parameters(recurse=False))
        if error is not None:
            result.gradient_errors[name] = error
    result.gradient_error = sampling.joint_error(low.sketches, exact.sketches, subject.weights)
    result.gradient_peak = max((op.peak for op in low.backward_ops), default=0.0)
    if op := next((op for op in low.backward_ops if not op.scan.finite), None):
        index = bisect.bisect_right([border.next_node for border in low.borders], op.node or 0)
        result.backward_fault = (low.borders[min(index, len(low.borders) - 1)].owner, op.name)
    return result


def narrow_modules(runs: list[PrecisionComparison]) -> set[str]:
    """The modules whose own code computes in a narrow dtype."""
    return {s.owner.name for run in runs for s in run.stretches if s.owner and s.narrow}


def _stretches(exact: Pass, low: Pass) -> list[Stretch]:
    twins = {(border.call, border.leaving): border for border in exact.borders}
    true_peaks: dict[ModuleCall | None, float] = defaultdict(float)
    for border in exact.borders:
        peaks = [op.peak for op in border.ops]
        true_peaks[border.owner] = max([true_peaks[border.owner], *peaks])
        if not border.leaving:
            inputs = [shot.stats.max or 0.0 for shot in border.tensors]
            true_peaks[border.call] = max(inputs, default=0.0)

    stretches = []
    handed: dict[ModuleCall | None, float] = defaultdict(float)
    for border in low.borders:
        stretch = Stretch(border.call, border.leaving, border.owner)
        stretch.true_peak, stretch.error_before = true_peaks[border.owner], handed[border.owner]
        stretch.hands_narrow = any(snapshot.narrow for snapshot in border.tensors)
        if narrow := [op for op in border.ops if op.narrow]:
            stretch.narrow = True
            stretch.peak, stretch.op = max((op.peak, op.name) for op in narrow)
            if first := next((op for op in narrow if op.overflowed), None):
                stretch.overflowed, stretch.op = True, first.name
        # A run that branches on its values, as a mixture of experts does, may have no twin.
        if twin := twins.get((border.call, border.leaving)):
            stretch.product = _largest_product(twin, border)
            _compare_tensors(stretch, twin.tensors, border.tensors)
        receiver = border.call.caller if border.leaving and border.call else border.call
        handed[receiver] = max(handed[receiver], stretch.error or 0.0)
        stretches.append(stretch)
    return stretches


def _largest_product(exact: Border, low: Border) -> tuple[float, str]:
    true, ran = ([op for op in border.ops if op.product] for border in (exact, low))
    pairs = zip(true, ran, strict=True) if len(true) == len(ran) else ()
    return max(((op.peak, op.name) for op, twin in pairs if twin.narrow), default=(0.0, ""))


def _compare_tensors(stretch: Stretch, exact: list[Snapshot], low: list[Snapshot]) -> None:
    errors: list[float | None] = []
    for true, ran in zip(exact, low, strict=False):
        if true.shape != ran.shape:
            continue
        before, after = true.stats, ran.stats
        if after.num_nan > before.num_nan or (after.num_pos_inf and not before.num_pos_inf):
            stretch.spoilt = True
        masked = before.num_neg_inf or (before.min or 0.0) <= MASK
        if stretch.spoilt or (after.num_neg_inf and not masked):
            errors.append(math.inf)
        else:
            errors.append(sampling.relative_error(*sampling.without_masks(ran.sample, true.sample)))
    stretch.error = max((error for error in errors if error is not None), default=None)


def _output_size(exact: Pass) -> float:
    outermost = [b for b in exact.borders if b.leaving and b.call and b.call.caller is None]
    sizes = [0.0]
    for snapshot in outermost[-1].tensors if outermost else ():
        values, _ = sampling.without_masks(snapshot.sample, snapshot.sample)
        sizes.append(sampling.norm(values) / math.sqrt(max(len(values), 1)))
    return max(sizes)
