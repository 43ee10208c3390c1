"""Tests whether the weights are harmed already, and what has harmed them."""

from amp_guard.diagnose.diagnosis import Cause, Diagnosis, StepPhase
from amp_guard.hooks.optimizers import parameters_of
from amp_guard.spikes.precision import find_imprecise_loss
from amp_guard.spikes.rates import rate_damage
from amp_guard.spikes.state_log import Corruption
from amp_guard.spikes.suspect import SuspectStep
from amp_guard.spikes.thresholds import THRESHOLDS
from amp_guard.spikes.track import Trouble
from amp_guard.spikes.verdicts import Change, damaged, spike


def find_damage(step: SuspectStep) -> Diagnosis | None:
    reading, bar = step.reading, step.baseline.bar
    if (change := step.measure_weights()) is None:
        return None
    is_slight = change.rise < bar(THRESHOLDS.harmful) and not reading.has_weight_jump
    written, corrupt, is_worse = _written_weights(step), [], step.weights_are_good is False
    if is_worse or not is_slight:
        corrupt = [each for each in written if not each.is_deliberate]
        corrupt = corrupt or step.track.frozen.blown_up(step.view)
    if is_worse and corrupt:
        return _corruption(step, change, corrupt)  # With a cause at hand, less harm is enough.
    if is_slight:
        # The probes may miss a huge weight, as they may a row of an embedding.
        return _corruption(step, step.own_change, [each for each in written if each.is_blown_up])
    trouble = step.track.note_trouble(reading.step, change.rise, change.step is not None)
    if corrupt := corrupt or _corrupted_state(step, written):
        return _corruption(step, change, corrupt)
    if written and not reading.has_weight_jump:
        step.note_deliberate_write()
        return None
    if _has_new_data(step):
        return None
    return (
        _rate_rise(step, change, trouble)
        or _corruption(step, change, _jumped_weights(step))
        or _divergence(step, change, trouble)
    )


def _written_weights(step: SuspectStep) -> list[Corruption]:
    found = []
    for owner, track in step.tracks.items():
        parameters = parameters_of([owner]) if owner in step.optimizers else step.parameters
        found += track.log.written_weights(step.reading.step, parameters)
    return found


def _jumped_weights(step: SuspectStep) -> list[Corruption]:
    return [each for track in step.tracks.values() for each in track.log.jumped_weights()]


def _corrupted_state(step: SuspectStep, written: list[Corruption]) -> list[Corruption]:
    is_routine = any(track.log.writes_routinely for track in step.tracks.values())
    if written and not (is_routine or step.reading.has_weight_jump):
        return []  # A loop that loads or resets weights does the same to their state.
    records, found = step.view.history(), []
    peaks = {r.step: r.grad_peak for r in records if r.grad_peak is not None and not r.skipped}
    for optimizer in step.optimizers:
        found += step.tracks[optimizer].log.impossible_state(step.reading.step, optimizer, peaks)
    return found


def _has_new_data(step: SuspectStep) -> bool:
    probe = step.track.new_data_probe
    change = None if probe is None else step.change_on_probes([probe], 0)
    return change is not None and change.rise < step.baseline.bar(THRESHOLDS.slight)


def _rate_rise(step: SuspectStep, change: Change, trouble: Trouble) -> Diagnosis | None:
    if (rise := step.rate_rise()) is None:
        return None
    is_shown = rise.record > THRESHOLDS.record_rate or change.step is not None
    is_harm = is_shown and change.rise > step.baseline.bar(rise.harmful_share)
    if is_harm or _is_severe(step, change, trouble):
        return rate_damage(step.view, change, rise)
    return None


def _divergence(step: SuspectStep, change: Change, trouble: Trouble) -> Diagnosis | None:
    is_ruinous = change.rise > step.baseline.bar(THRESHOLDS.ruinous)
    # A loss that the model computes may have gained a term. That is sudden, and gets no worse.
    worsens = is_ruinous and change.rise > THRESHOLDS.worsening * trouble.rise
    has_sign = worsens or step.reading.has_weight_jump or trouble.jumped_at is not None
    if change.step is None or not (has_sign and _is_severe(step, change, trouble)):
        return None
    if (found := find_imprecise_loss(step)) is not None:
        return found
    if (rise := step.rate_climb()) is not None:
        return rate_damage(step.view, change, rise, onset=trouble.onset)
    said = ["no jump was found in the learning rate, a weight or the optimizer's state"]
    if trouble.jumped_at is not None:
        said.insert(0, f"the gradient's norm jumped at step {trouble.jumped_at:,}")
    advice = ["go back to a checkpoint, and try a lower learning rate or tighter clipping"]
    found = spike(step.view, StepPhase.OPTIMIZER, Cause.UNKNOWN, *said, advice=advice)
    return damaged(found, change, trouble.onset)


def _is_severe(step: SuspectStep, change: Change, trouble: Trouble) -> bool:
    lasts = change.step is not None and step.reading.step - trouble.step + 1 >= THRESHOLDS.window
    share = THRESHOLDS.severe if lasts else THRESHOLDS.ruinous
    return step.reading.has_weight_jump or change.rise > step.baseline.bar(share)


def _corruption(step: SuspectStep, change: Change, found: list[Corruption]) -> Diagnosis | None:
    """Return the diagnosis that names these tensors, if there are any."""
    if not found:
        return None
    view, names = step.view, step.view.names()
    held = {id(p): p for p in (*view.trainable(), *parameters_of(step.optimizers))}
    held |= {id(t): t for model in names.models for t in (*model.parameters(), *model.buffers())}
    found = sorted(found, key=lambda each: -each.severity)
    holders = [names.tensor(held[c.holder]) if c.holder in held else "a tensor" for c in found]
    labels = [f"{h}.{c.state}".removesuffix(".") for h, c in zip(holders, found, strict=True)]
    worst, onset = found[0], min(each.onset for each in found)
    diagnosis = spike(view, StepPhase.STATE, Cause.BAD_STATE, f"{labels[0]}: {worst.evidence}")
    modules = [holder.rpartition(".")[0] for holder in holders]
    if len(set(modules)) == 1 or worst.severity > 10 * found[1].severity:
        diagnosis = diagnosis.replace(module=modules[0] or None)
    tensor = held.get(worst.holder)
    advice = [f"look for code that writes {labels[0]}; if there is none, test this device's memory"]
    if worst.state:
        tensor = worst.optimizer.state.get(tensor, {}).get(worst.state)
        advice = [f"look for what reset, cast or loaded the optimizer's {worst.state}"]
        note = f"the state may have been wrong from step {onset:,} on"
        diagnosis = diagnosis.replace(onset_notes=[note])
    if tensor is not None:
        diagnosis = diagnosis.replace(tensors={labels[0]: tensor.detach()})
    if worst.is_frozen and view.config.recover:
        advice.append("load it again: a snapshot does not put a frozen weight back")
    diagnosis = diagnosis.replace(harmed_names=labels, advice=advice, incurable=worst.is_frozen)
    return damaged(diagnosis, change, onset)
