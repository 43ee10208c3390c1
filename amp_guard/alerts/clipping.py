"""Finds gradients that are clipped while they carry the loss scale, by a bound that does not."""

import math
from numbers import Real
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from torch import Tensor

from amp_guard.alerts.kinds import AlertKind
from amp_guard.alerts.loop_code import last_gradient_edit
from amp_guard.core.view import StepView, UpdateView
from amp_guard.diagnose.diagnosis import Diagnosis, StepPhase
from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import Site
from amp_guard.measure.gradients import GradScan
from amp_guard.vocabulary.numbers import figure

_LEAST_SCALE = 8
_LEAST_CUT = 4
"""The factor by which clipping must shrink the gradients' norm."""
_UPDATES = 3
"""How many in a row the same bound must cut."""
_LARGEST_BOUND = 0.01
"""In true units. A larger bound does no harm, whether or not it was meant to carry the scale."""
_LARGEST_BOUND_OF_A_READER = 0.001
"""The same for a loop that calls `get_scale()`, and so may have multiplied its bound by that."""
_TOLERANCE = 1e-4
"""The relative difference that rounding and clipping's epsilon make to a bound."""
_LONGEST_PAUSE = 20
"""Steps for which an optimizer's next update is waited for."""
_UNSCALE_FIRST = [
    "unscale the gradients first:",
    "  scaler.unscale_(optimizer)",
    "with accumulation, do both once, after the last backward. In Lightning, give the Trainer "
    "gradient_clip_val, or clip in on_before_optimizer_step",
]
_NO_HOOK = ["remove the hook, and clip after scaler.unscale_(optimizer)"]


class Clip(NamedTuple):
    """A call of torch's clipping. Its bound is NaN if it was given as a tensor."""

    step: int
    bound: float
    site: Site
    parameters: frozenset[int] | None = None
    """The ids of those that were clipped, where they are known."""


class _Cut(NamedTuple):
    """What was done to one update's scaled gradients."""

    bounds: tuple[float, ...]
    """The sizes that they were left with, any of which may be the bound, the likeliest first."""
    site: Site
    factor: float | None
    """How many times smaller they became. None if a hook cut them before the guard saw them."""
    is_clipping: bool = True
    """If not, the loop may only have divided them by a constant."""


class ScaledClipping:
    """Alerts when the same small bound cuts an optimizer's scaled gradients again and again."""

    def __init__(self) -> None:
        self._clip: Clip | None = None
        self._streaks: dict[int, tuple[int, list[_Cut]]] = {}
        """By the optimizer's id: the cuts of its last updates in a row, with the last's step."""

    def is_open(self, step: int) -> bool:
        """Return whether the next step has to be looked at too."""
        return any(step - last < _LONGEST_PAUSE for last, _ in self._streaks.values())

    def note(self, view: StepView, parameters: list[Tensor], bound: object, site: Site) -> None:
        if are_scaled(view):
            view.request_gradient_rescan()  # To see by how much they are cut.
        if not isinstance(bound, Real):
            # Reading a tensor would be a wait, so its value is told from the gradients.
            self._clip = Clip(view.number, math.nan, site)
            return
        earlier, ids = self.last_call(view), frozenset(map(id, parameters))
        if earlier is not None and earlier.bound == bound:
            ids |= earlier.parameters or frozenset()
        self._clip = Clip(view.number, float(bound), site, ids)

    def last_call(self, view: StepView) -> Clip | None:
        """Return this step's last call of torch's clipping."""
        return self._clip if self._clip and self._clip.step == view.number else None

    def before_update(self, view: StepView, update: UpdateView | None) -> None:
        if update is None or update.gradients is None or view.skipped:
            return
        if any(each.diagnosis.cause is AlertKind.WRONG_LOSS_SCALE for each in view.alerts.values()):
            return  # The loop has taken the scale out itself, which looks like a cut.
        scale, key = update.gradients.loss_scale or 1.0, id(update.optimizer)
        _, cuts = self._streaks.pop(key, (0, []))
        if update.gradients.scaling is None or scale < _LEAST_SCALE:
            return
        largest = _LARGEST_BOUND_OF_A_READER if view.recording.reads_scale else _LARGEST_BOUND
        largest *= scale * (1 - _TOLERANCE)
        cut = _measure(view, update, self.last_call(view), scale, largest)
        if cut is None or not 0 < min(cut.bounds) < largest:
            return
        cuts.append(cut)
        if (bound := _common_bound(cuts)) is None or bound >= largest:
            return
        if len(cuts) < _UPDATES:
            self._streaks[key] = view.number, cuts
        elif _are_clips(cuts):
            _report(bound, cut, scale, view)


def are_scaled(view: StepView) -> bool:
    """Return whether some gradients carried a loss scale when they were first scanned."""
    return any(map(attrgetter("scaled"), view.gradients.scans))


def _common_bound(cuts: list[_Cut]) -> float | None:
    """Return the size that has stayed the same."""
    for sizes in zip(*(cut.bounds for cut in cuts), strict=False):
        if math.isclose(min(sizes), max(sizes), rel_tol=_TOLERANCE):
            return sizes[-1]
    return None


def _are_clips(cuts: list[_Cut]) -> bool:
    """Return whether the gradients differed before the cuts, or these are known to be clips."""
    factors = [cut.factor or 1.0 for cut in cuts]
    return cuts[-1].is_clipping or max(factors) > min(factors) * (1 + 10 * _TOLERANCE)


def _measure(
    view: StepView, update: UpdateView, clip: Clip | None, scale: float, largest: float
) -> _Cut | None:
    """Return how this update's scaled gradients were cut, from scans that have been read."""
    check = update.gradients
    if check is None or not (peak := check.sizes()[1]):
        return None
    to_scaled = scale / check.pending_scale
    ids = set(map(id, update.parameters))
    if are_scaled(view) and clip and clip.parameters:
        sizes, factor = _sizes_left(view, check.rescan, ids & clip.parameters, to_scaled)
        if factor >= _LEAST_CUT and sizes[0] <= clip.bound * 1.01:
            return _Cut((clip.bound,), clip.site, factor)
    elif are_scaled(view) and view.gradients.edited:
        sizes, factor = _sizes_left(view, check.rescan, ids, to_scaled)
        if factor >= _LEAST_CUT and (edit := last_gradient_edit(view.recording) or clip):
            return _Cut(sizes, edit.site, factor, clip is not None or view.gradients.clamped)
    if peak * scale < largest and (site := _clamping_hook(view)):
        return _Cut((peak * scale,), site, None)
    return None


def _sizes_left(
    view: StepView, now: GradScan | None, ids: set[int], to_scaled: float
) -> tuple[tuple[float, ...], float]:
    """Return the scaled peak, largest norm and whole norm, and the factor by which that fell."""
    before: dict[int, float] = {}
    for each in (each for each in view.gradients.scans if each.scaled):
        before.update(zip(map(id, each.parameters), each.scan.squares, strict=True))
    if now is None:
        return (), 0.0
    rows = [n for n, p in enumerate(now.parameters) if id(p) in ids and id(p) in before]
    squares, peak = now.scan.squares[rows], float(now.scan.peaks[rows].max(initial=0))
    norm, largest = math.sqrt(squares.sum()), math.sqrt(squares.max(initial=0))
    earlier = math.sqrt(sum(before[id(now.parameters[row])] for row in rows))
    sizes = peak * to_scaled, largest * to_scaled, norm * to_scaled
    return sizes, earlier / sizes[-1] if norm else 0.0


def _clamping_hook(view: StepView) -> Site | None:
    """Return the site of a hook on parameters whose gradients all stop at the same peak."""
    for each in view.gradients.scans:
        at_the_peak = np.flatnonzero(each.scan.peaks == each.scan.peak)
        hooks = [compat.gradient_hooks(each.parameters[index]) for index in at_the_peak]
        if len(hooks) > 1 and all(hooks) and (code := getattr(hooks[0][-1], "__code__", None)):
            return Site([(code, 0)], [])
    return None


def _report(bound: float, cut: _Cut, scale: float, view: StepView) -> None:
    explanation = [
        f"the gradients still carried the loss scale of {figure(scale)}, so the bound on the true "
        f"gradients is {figure(bound / scale)}"
    ]
    if cut.factor is not None:
        explanation.append(f"clipping made them {figure(cut.factor)} times smaller")
    found = Diagnosis(
        AlertKind.CLIPPED_WHILE_SCALED,
        StepPhase.OPTIMIZER,
        title="gradients clipped while still scaled",
        loss_scale=scale,
        event=f"the bound is {figure(bound)}",
        explanation=explanation,
        advice=_NO_HOOK if cut.factor is None else _UNSCALE_FIRST,
    )
    view.alert(found, cut.site)
