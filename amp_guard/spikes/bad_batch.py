"""Tests whether a batch with a huge gradient would harm the run, and finds its rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from amp_guard import measure
from amp_guard.diagnose.diagnosis import Cause, Diagnosis, StepPhase
from amp_guard.experiments import ReplayError
from amp_guard.replay.calls import Slot
from amp_guard.samples.naming import loaded_of, name_rows
from amp_guard.samples.rows import RowFinder, Symptom
from amp_guard.samples.trial import Trial
from amp_guard.spikes import trial_update
from amp_guard.spikes.precision import Size, find_imprecision
from amp_guard.spikes.rates import find_rate_climb
from amp_guard.spikes.suspect import SuspectStep, Weights
from amp_guard.spikes.thresholds import THRESHOLDS
from amp_guard.spikes.verdicts import Change, spike
from amp_guard.vocabulary.numbers import figure
from amp_guard.vocabulary.records import Sample


@dataclass
class _Effect:
    """What the pending update would do. None is what was not tried, or showed nothing."""

    norm: float
    """Of the gradients as the optimizer will get them."""
    momentum_steps: int = 0
    """Updates with no gradient that followed it in the trial."""
    change: Change | None = None
    moment_growth: float | None = None
    weight_peaks: tuple[float, float] | None = None
    overshoots: bool = False
    """It makes its own batch worse too."""


def find_bad_batch(step: SuspectStep) -> Diagnosis | None:
    if not step.reading.has_huge_gradient or step.track.is_damaged:
        return None
    if (effect := _harmful_effect(step)) is None:
        return None
    samples: list[Sample] = []
    with step.if_it_can_be_replayed():
        found, samples = _source_of_gradient(step)
        if found is not None:
            return found
    is_long = effect.momentum_steps == THRESHOLDS.momentum_steps_with_bad_rows
    if samples or (not is_long and (effect.overshoots or _is_harm(effect, step, has_rows=False))):
        return find_rate_climb(step) or _diagnosis(step, effect, samples)
    return None


def _harmful_effect(step: SuspectStep) -> _Effect | None:
    """Return what the update would do, if that is harm for a batch with bad rows."""
    gradients = (p.grad for p in step.parameters if p.grad is not None)
    effect = _Effect(measure.scan_norms(gradients).total_squares ** 0.5 / step.pending_scale)
    lengths: tuple[int, ...] = (0,)
    if effect.norm > THRESHOLDS.dominant_norm * step.baseline.highest_norm:
        # Momentum goes on applying a gradient that outweighs all the others.
        lengths = THRESHOLDS.momentum_steps, THRESHOLDS.momentum_steps_with_bad_rows
        effect.moment_growth = _moment_growth(step)
    probes, bar = step.track.probes, step.baseline.bar
    for length in lengths:
        effect.momentum_steps, weights = length, None  # One copy at a time.
        with step.if_it_can_be_replayed():
            if probes and not step.runner.obstacle:
                weights = step.updated_weights(momentum_steps=length)
                effect.weight_peaks = _weight_peak_jump(step, weights)
                effect.change = step.change_on_probes(probes, bar(THRESHOLDS.harmful), weights)
        if _is_harm(effect, step, has_rows=True):
            if weights and effect.change and effect.change.rise > bar(THRESHOLDS.severe):
                effect.overshoots = bool(step.harm_to_own_batch(weights, THRESHOLDS.severe))
            return effect
    return None


def _is_harm(effect: _Effect, step: SuspectStep, *, has_rows: bool) -> bool:
    """Judge an update. Where no rows stand out the limits are higher, as it may be a new task."""
    if has_rows:
        jump, share = THRESHOLDS.weight_jump, THRESHOLDS.harmful
        norm, growth = THRESHOLDS.untried_norm_with_bad_rows, THRESHOLDS.moment_growth_with_bad_rows
    else:
        jump, share = THRESHOLDS.absurd_weight_jump, THRESHOLDS.ruinous
        norm, growth = THRESHOLDS.untried_norm, THRESHOLDS.moment_growth
    if (peaks := effect.weight_peaks) and peaks[1] > jump * peaks[0]:
        return True
    if effect.change is not None and effect.change.rise > _bar(step, share):
        return True
    if not _has_absurd_loss(step):
        return False
    if effect.change is None and effect.moment_growth is None:
        return effect.norm > norm * step.baseline.highest_norm
    return (effect.moment_growth or 0) > growth


def _has_absurd_loss(step: SuspectStep) -> bool:
    """A huge gradient that slows the optimizer is no harm by itself: a rare reward has one."""
    usual = max(abs(step.baseline.level or 0.0), abs(step.track.baseline.start or 0.0))
    if usual < THRESHOLDS.sparse_level:
        return abs(step.reading.loss) > THRESHOLDS.absurd_sparse_loss
    return abs(step.reading.loss) > THRESHOLDS.absurd_loss * max(usual, 1.0)


def _bar(step: SuspectStep, share: float) -> float:
    """Return the rise of the usual batches' loss that is harm.

    Where those have almost no loss, as between rare rewards, a share of it is no measure. A batch
    that may be what the run learns from must then cost them more than it has at stake itself.
    """
    bar = step.baseline.bar(share)
    return bar if _has_absurd_loss(step) else max(bar, min(abs(step.reading.loss), 1.0))


def _moment_growth(step: SuspectStep) -> float | None:
    if (update := step.update) is None:
        return None
    # A scaler may have left the gradients of the other optimizers scaled.
    optimizers = [update.optimizer, *(update.partners if step.view.scale is None else ())]
    growths = (trial_update.moment_growth(each, step.pending_scale) for each in optimizers)
    return max(filter(None, growths), default=None)


def _weight_peak_jump(step: SuspectStep, weights: Weights) -> tuple[float, float] | None:
    """Return the largest weight before and after the update, if it has jumped.

    The loss may not show that, because a normalisation layer hides the scale.
    """
    old, new = measure.scan_peaks(step.parameters).peak, measure.scan_peaks(weights.values()).peak
    return (old, new) if new > THRESHOLDS.weight_jump * old > 0 else None


def _source_of_gradient(step: SuspectStep) -> tuple[Diagnosis | None, list[Sample]]:
    """Return a fault of precision, or the rows at fault."""
    reading, baseline, parts = step.reading, step.baseline, step.micro_batches
    if not parts:
        return None, []
    level = (baseline.level or 0.0) / len(parts)
    spread = max(abs(baseline.level or 0.0), baseline.noise) / len(parts)
    losses = [batch.value for batch in parts]
    # The loss finds the rows at a third of the cost, if it shows them.
    if (ratio := (max(losses) - level) / (spread or math.inf)) > THRESHOLDS.loss_shows_rows:
        limit = level + spread * max(THRESHOLDS.bad_row_loss, ratio ** (1 / 3))
        return None, _samples(step, step.loss, losses, limit)
    norms = list(map(step.gradient_norm, parts))
    if (worst := max(norms)) < THRESHOLDS.own_norm_share * reading.norm / len(parts):
        return None, []  # It comes from another rank.
    batch, size = parts[norms.index(worst)], step.gradient_norm
    if found := find_imprecision(step, batch, size, worst, baseline.norm, "gradient norm"):
        return found, []
    return None, _samples(step, size, norms, math.sqrt(min(worst, reading.norm) * baseline.norm))


@dataclass(eq=False, kw_only=True)
class _SizeTrial(Trial):
    """A micro-batch that fails if its loss, or its gradient's norm, is over a limit."""

    size: partial[float]
    limit: float

    def reproduce(self, watched: list[Slot]) -> tuple[bool, dict[int, Tensor]]:
        return True, self.values({}, watched, evaluating=False)

    def fails(self, replaced: Mapping[int, Tensor]) -> bool:
        return self.size(replaced=replaced, at_models=self.at_models) > self.limit


def _samples(step: SuspectStep, size: Size, sizes: list[float], limit: float) -> list[Sample]:
    trials = [
        _SizeTrial(step.runner, batch.calls, size=partial(size, batch), limit=limit)
        if each > limit
        else None
        for batch, each in zip(step.micro_batches, sizes, strict=True)
    ]
    batches = step.view.batches()
    finder = RowFinder(Symptom(), step.runner, list(map(loaded_of, batches)))
    if not (rows := finder.find_in(trials)) and finder.given_up is not None:
        raise ReplayError(finder.given_up)
    return name_rows(rows, batches, step.view.recording).samples


def _diagnosis(step: SuspectStep, effect: _Effect, samples: list[Sample]) -> Diagnosis:
    view, reading, baseline = step.view, step.reading, step.baseline
    said = [
        f"this batch has a gradient norm of {figure(reading.norm)} and a loss of "
        f"{figure(reading.loss)}, where {figure(baseline.norm)} and "
        f"{figure(baseline.level or 0)} are usual"
    ]
    is_worse = effect.change and not effect.change.rise < baseline.bar(THRESHOLDS.harmful)
    if is_worse:
        steps = effect.momentum_steps
        more = f", with {steps} more on no gradient," if steps else ""
        said.append(f"made on a copy, its update{more} takes {effect.change}")
    if (growth := effect.moment_growth or 0) > THRESHOLDS.moment_growth_with_bad_rows:
        said.append(
            f"it would multiply the median tensor's second moments by {figure(growth)}, which "
            "shrinks the updates that follow"
        )
    if jump := effect.weight_peaks:
        said.append(f"it would take the largest weight from {figure(jump[0])} to {figure(jump[1])}")
    what = "these samples" if len(samples) > 1 else "this sample" if samples else "this batch"
    advice = [f"look at the values and labels of {what}"]
    if not view.gradients.is_clipped:
        advice.append("clipping the gradient's norm limits what one batch can do")
    found = spike(view, StepPhase.INPUT, Cause.BAD_INPUT, *said, samples=samples, advice=advice)
    if samples and (batches := view.batches()):
        first = batches[min(samples[0].micro_batch, len(batches) - 1)]
        found = found.replace(epoch=first.epoch, batch_index=first.batch_index)
    return found if is_worse or jump or samples else found.replace(found_by="scan")
