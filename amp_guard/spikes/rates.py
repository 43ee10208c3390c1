"""Tests whether the learning rate is what does the harm."""

from statistics import median

from amp_guard.core.view import StepView
from amp_guard.diagnose.diagnosis import Cause, Diagnosis, StepPhase
from amp_guard.spikes.state_log import RateRise
from amp_guard.spikes.suspect import SuspectStep
from amp_guard.spikes.thresholds import THRESHOLDS
from amp_guard.spikes.verdicts import Change, damaged, spike
from amp_guard.vocabulary.numbers import figure


def find_rate_jump(step: SuspectStep) -> Diagnosis | None:
    """Test whether the update does harm at the new rate, and not at the earlier one."""
    track, reading = step.track, step.reading
    rise = track.log.rate_rise(reading.step, (reading.step, reading.rates))
    if not (reading.earlier_rates and rise and step.micro_batches) or track.is_damaged:
        return None
    share = min(rise.harmful_share, THRESHOLDS.total)
    weights, batch = step.updated_weights(), step.micro_batches[0]
    change = step.harm_to_own_batch(weights, share)
    # Where the run's level is near zero, as a policy's is, one batch's loss can be far larger.
    if change is None or change.after - change.before < share * abs(change.before):
        # A large update may suit the batch that it comes from, and no other.
        change = step.change_on_probes(track.probes, step.baseline.bar(share), weights)
        if change is None or change.rise < step.baseline.bar(share):
            return None
        batch = next(p for p in track.probes if p.step == change.step).revived() or batch
    del weights  # One copy at a time.
    control = step.loss(batch, replaced=step.updated_weights(reading.earlier_rates))
    if change._replace(after=control).rise > THRESHOLDS.harm_at_earlier_rate * change.rise:
        return None
    tried = f"made on a copy, the update takes {change}; at the earlier rate, to {figure(control)}"
    advice = f"look at what sets the learning rate at step {rise.step:,}"
    found = _diagnosis(step.view, rise).replace(lasts=True, advice=[advice])
    return found.adding(explanation=[tried])


def find_rate_climb(step: SuspectStep) -> Diagnosis | None:
    """Test for a rate that has made the run worse already, so that any batch does harm."""
    baseline, (onset, lowest) = step.baseline, step.track.lowest
    if baseline.start is None or step.reading.norm > THRESHOLDS.norm_at_any_rate * baseline.norm:
        return None
    recent = median(baseline.losses[-THRESHOLDS.window // 2 :])
    progress = max(baseline.start - lowest, abs(lowest))
    if recent - lowest <= THRESHOLDS.harmful * progress or (rise := step.rate_climb()) is None:
        return None
    said = f"the median loss has risen from {figure(lowest)} at step {onset:,} to {figure(recent)}"
    return rate_damage(step.view, None, rise, onset).adding(explanation=[said])


def rate_damage(
    view: StepView, change: Change | None, rise: RateRise, onset: int | None = None
) -> Diagnosis:
    """Return the diagnosis of harm that a rate has done already.

    `onset` is given if it climbed long before. That is weaker evidence, so a rollback is tried.
    """
    advice = f"lower the schedule's peak: the run was sound at {figure(rise.before)}"
    if rise.is_sudden:
        advice = f"look at what sets the learning rate at step {rise.step:,}"
    incurable = onset is None and not rise.is_sudden
    found = _diagnosis(view, rise).replace(incurable=incurable, advice=[advice])
    return damaged(found, change, rise.step if onset is None else onset)


def _diagnosis(view: StepView, rise: RateRise) -> Diagnosis:
    went, when = ("jumped", "at") if rise.is_sudden else ("has climbed", "since")
    rates = f"from {figure(rise.before)} to {figure(rise.after)}"
    said = f"the learning rate {went} {rates} {when} step {rise.step:,}"
    return spike(view, StepPhase.OPTIMIZER, Cause.LEARNING_RATE, said)
