"""Tries the causes of a suspect step: the weights, the precision, the rate and the batch."""

from amp_guard.diagnose.diagnosis import Cause, Diagnosis
from amp_guard.spikes.bad_batch import find_bad_batch
from amp_guard.spikes.damage import find_damage
from amp_guard.spikes.precision import find_imprecise_loss
from amp_guard.spikes.rates import find_rate_jump
from amp_guard.spikes.suspect import SuspectStep
from amp_guard.spikes.thresholds import THRESHOLDS


def diagnose_spike(step: SuspectStep) -> Diagnosis | None:
    """Return the first cause whose test shows harm."""
    found = None
    for test in (find_damage, find_imprecise_loss, find_rate_jump, find_bad_batch):
        with step.if_it_can_be_replayed():
            found = found or test(step)
    if found is None or not _is_certain(found, step):
        return None
    if step.left_out is not None:
        return found.adding(notes=[f"some experiments were left out: {step.left_out}"])
    return found


def _is_certain(found: Diagnosis, step: SuspectStep) -> bool:
    """Return False for a worse loss in the first window, where a healthy run may overshoot far."""
    cause, rates = found.cause, step.track.log.rates
    if step.track.baseline.level is not None or cause is Cause.BAD_STATE:
        return True
    if cause is Cause.LEARNING_RATE and found.ruined and (rise := step.rate_rise()):
        # A warm-up from almost zero begins with such a jump.
        is_later = bool(rates) and rise.step - rates[0][0] >= 2 * len(step.tracks)
        return is_later and rise.harmful_share == THRESHOLDS.harmful
    return bool(found.samples) if cause is Cause.BAD_INPUT else not found.ruined
