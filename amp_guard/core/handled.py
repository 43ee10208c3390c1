"""Tells from what the loop did with a non-finite value whether that value is harm."""

import dataclasses
import math

import numpy as np
from torch import Tensor

from amp_guard import measure
from amp_guard.checks.gradients import claimed
from amp_guard.core.context import Context
from amp_guard.core.step import Step
from amp_guard.diagnose.diagnosis import FailureKind
from amp_guard.diagnose.failure import BadTensor, Failure
from amp_guard.hooks import compat
from amp_guard.measure.gradients import GradScan
from amp_guard.replay.calls import RecordedCall, Slot, Use, ancestors

RESULTS = (FailureKind.OUTPUT, FailureKind.LEFTOVER)
_TRAINING = (FailureKind.LOSS, FailureKind.GRADIENT)


def unhandled(failures: list[Failure], step: Step) -> list[Failure]:
    """Return the failures, less the tensors that the loop threw away, tested or cleaned."""
    refused = _refused_at_block_end(failures, step, "tested")
    kept = []
    for failure in failures:
        if failure.kind in refused:
            continue
        if failure.kind is FailureKind.LOSS and (
            _is_thrown_away(step) or _is_cleaned(step) or _is_scaled_penalty(step)
        ):
            continue
        if failure.kind in RESULTS and not failure.is_final:
            failure.bad_tensors = [b for b in failure.bad_tensors if not _is_handled(b, step)]
            if not failure.bad_tensors:
                continue
        kept.append(failure)
    return kept


def split_exported(
    failures: list[Failure], context: Context
) -> tuple[list[Failure], list[Failure]]:
    """Return the failures that are harm, and those that the loop may have tested in Python.

    The guard sees a value leave torch, and not what Python then does with it. Where the loop
    makes its updates inside its blocks, a block that ends without one shows that it did test.
    """
    step = context.step
    has_skipped_update = bool(context.run.history or step.passed_updates)
    refused = _refused_at_block_end(failures, step, "exported")
    if has_skipped_update and step.is_left_open and step.recording.gradient_uses:
        refused = _TRAINING  # A look at the gradients has stopped the update of their loss too.
    if refused and not has_skipped_update and context.may_skip:
        refused = ()  # An update may follow outside the block, and the user wants it dropped.
    if refused and not _weights_hold_no_nan(step):
        refused = ()
    harm, exported = [], []
    for failure in failures:
        if failure.kind in refused:
            exported.append(failure)
        elif failure.kind in RESULTS and not failure.is_final:
            read = [bad for bad in failure.bad_tensors if (call := maker(bad)) and call.exported]
            if read:
                exported.append(dataclasses.replace(failure, bad_tensors=read))
            if unread := [bad for bad in failure.bad_tensors if bad not in read]:
                harm.append(dataclasses.replace(failure, bad_tensors=unread))
        else:
            harm.append(failure)
    if has_skipped_update:
        exported = [failure for failure in exported if failure.kind is FailureKind.OUTPUT]
    return harm, exported


def of_another_model(failures: list[Failure], own: list[Tensor], step: Step) -> Tensor | None:
    """Return a parameter with a bad gradient, if the fault touches no model that has any of `own`.

    Another optimizer has it, so the loop may yet leave out that optimizer's update.
    """
    if not failures or any(each.kind not in _TRAINING or each.clipped for each in failures):
        return None
    parameters, updated = step.parameters(), set(map(id, own))
    for model in step.models:
        if not updated.isdisjoint(ids := list(map(id, model.parameters()))):
            updated.update(ids)
    bad = GradScan.of_peaks(parameters + own).bad()
    if not (bad and bad.isdisjoint(updated)):
        return None
    others = claimed(parameters, bad)
    return others[0] if len(others) == len(bad) else None


def maker(bad: BadTensor) -> RecordedCall | None:
    """Return the call that made the tensor, if it is still recorded."""
    return bad.wanted.call if isinstance(bad.wanted, Slot) and not bad.wanted.call.dropped else None


def _refused_at_block_end(failures: list[Failure], step: Step, use: Use) -> tuple[FailureKind, ...]:
    """Return the kinds of failure that the loop looked at before it left the block."""
    if not step.is_left_open:
        return ()
    calls = [maker(each.bad_tensors[0]) for each in failures if each.kind is FailureKind.LOSS]
    if calls and all(call and _is_used_loss(call, use) for call in calls):
        return _TRAINING
    return (FailureKind.GRADIENT,) if use in step.recording.gradient_uses else ()


def _is_used_loss(call: RecordedCall, use: Use) -> bool:
    # What the loop looked at may since have been divided by the number of micro-batches.
    sources = [call] if call.is_model else [call, *call.parents]
    return any(getattr(each, use) for each in sources)


def _is_thrown_away(step: Step) -> bool:
    """Gradients that the loop has only moved, as to its master weights, are not."""
    if not (step.abandoned and _weights_hold_no_nan(step)):
        return False
    own = set(map(id, step.parameters()))
    moved = (each.grad for each in step.recording.gradients.values() if id(each) not in own)
    return measure.scan_peaks(each for each in moved if each is not None).finite


def _is_cleaned(step: Step) -> bool:
    """Return whether the loop or a hook has made the gradients finite, and not by clamping them."""
    gradients, parameters = step.gradients, step.parameters()
    if gradients.clamped or gradients.clamped_earlier:
        return False
    before_edits = *gradients.edited_earlier, *(gradients.scans if gradients.edited else ())
    # A hook acts before any scan, so what it was given is not known.
    has_hook = any(map(compat.has_gradient_hook, parameters)) or any(
        call.name == "register_hook" for call in step.recording.calls
    )
    if not (has_hook or any(scan.bad() for scan in before_edits)):
        return False
    now = GradScan.of_peaks(parameters + [p for scan in before_edits for p in scan.parameters])
    return bool(now.parameters) and not now.bad()


def _is_scaled_penalty(step: Step) -> bool:
    """Return whether the loss is bad only through gradients that were taken under the loss scale.

    The scaler skips such a step and lowers its scale, as for any other gradients that overflow.
    """
    call, calls = step.recording.differentiation, step.recording.calls
    if call is None or step.scale is None or not step.differentiated:
        return False
    behind_losses = ancestors(calls, {each for each in calls if each.is_backward})
    alive = step.recording.alive()
    returned = [tensor for tensor, slot in alive if slot.call is call]
    if returned and measure.scan_peaks(returned).finite:
        return False
    forward = [*step.differentiated, *(tensor for tensor, slot in alive if slot.call.is_model)]
    return call in behind_losses and measure.scan_peaks(forward).finite


def _weights_hold_no_nan(step: Step) -> bool:
    """Return whether no update that the guard could not see has applied a NaN."""
    trained = [parameter for parameter in step.parameters() if parameter.requires_grad]
    return not np.isnan(measure.scan_peaks(trained).peaks).any()


def _is_handled(bad: BadTensor, step: Step) -> bool:
    call = maker(bad)
    if call is None:
        return False
    # `torch.distributions` raises an error for a NaN, which the loop has caught.
    if call.tested or (call.validated and bad.value != bad.value):
        return True
    if call.scalars and bad.value == math.inf and measure.scan_peaks(call.scalars).finite:
        return True
    calls = step.recording.calls
    finite = (check.wanted for check in step.losses if check.scan.finite)
    behind_losses = ancestors(calls, {slot.call for slot in finite if isinstance(slot, Slot)})
    # A matcher's costs come from the training forward pass, and reach the loss through Python.
    sources = ancestors(calls, {call}) if call.exported else {call}
    return any(each.from_model or each is call for each in sources & behind_losses)
