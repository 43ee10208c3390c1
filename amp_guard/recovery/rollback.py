"""Tests for a weight that needs a rollback, and for state that one cannot mend."""

import math

import torch

from amp_guard import measure
from amp_guard.core.repairer import RepairView
from amp_guard.core.view import StepView
from amp_guard.experiments import ReplayError, Variant, within_memory
from amp_guard.experiments.runner import Gather
from amp_guard.hooks.tensor_parts import holds_floats
from amp_guard.recovery.snapshots import Slot
from amp_guard.spikes.state_log import unmatched_moments
from amp_guard.vocabulary.numbers import figure

# Healthy training does not make the model's largest weight this much larger between snapshots.
_BLOWN_UP = 100
_ADAM_STATE = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}


def _blown_up(slot: Slot) -> tuple[list[tuple[torch.Tensor, float, float]], float]:
    """Return the weights that are blown up, with their peaks then and now, and the limit."""
    peaks = [each for each in slot.snapshot.peaks() if math.isfinite(each[1])]
    limit = _BLOWN_UP * max([1.0, *(before for _, before, _ in peaks)])
    return [each for each in peaks if not each[2] <= limit], limit


def blown_up_weight(slot: Slot, view: StepView) -> str | None:
    """Describe a weight that overflows anything. Neither a skip nor float32 would mend it."""
    for weight, before, now in _blown_up(slot)[0]:
        return (
            f"the peak of {view.names().tensor(weight)} is {figure(now)}, and was "
            f"{figure(before)} before step {slot.snapshot.step:,}"
        )
    return None


def beyond_rollback(slot: Slot, view: RepairView) -> list[str]:
    """Return the names of the weights and buffers that would not be finite after a rollback."""
    after = {id(tensor): [values] for tensor, values in view.copies()}
    after |= {id(tensor): parts for tensor, parts in slot.snapshot.values()}
    models, names = view.names().models, []
    members = {id(t): t for m in models for t in (*m.parameters(), *m.buffers())}.values()
    for tensor in filter(holds_floats, members):
        if not measure.is_finite(tensor) and any(map(_is_spoilt, after.get(id(tensor), [tensor]))):
            names.append(view.names().tensor(tensor))
    return names


def _is_spoilt(tensor: torch.Tensor) -> bool:
    """Masks and running extremes hold infinities on purpose."""
    stats = measure.scan_stats([tensor]).stats(0)
    return bool(stats.num_nan or (stats.num_pos_inf and isinstance(tensor, torch.nn.Parameter)))


def fails_again(slot: Slot, view: RepairView) -> bool:
    """Return whether the step's loss is not finite with the snapshot's weights either."""
    runner, wanted = view.runner(healthy=False), [check.wanted for check in view.losses]
    plain = [(t, p) for t, p in slot.snapshot.values() if type(t) is torch.nn.Parameter and p]
    if runner.obstacle or not wanted or any(True for m in view.models for _ in m.buffers()):
        return False
    try:
        with within_memory():
            weights = {id(weight): parts[0].to(weight.device) for weight, parts in plain}
        losses = runner.run(Variant(backward=False, replaced=weights), wanted)
    except ReplayError:
        return False
    return not all(loss is None or measure.is_finite(loss) for loss in losses)


def damage_of(slot: Slot) -> tuple[set[tuple[int, ...]], float]:
    """Return the shapes of the weights that are blown up, and the peak past which one is."""
    weights, limit = _blown_up(slot)
    return {tuple(weight.shape) for weight, _, _ in weights}, limit / 10


def reset_damaged_moments(view: RepairView, gather: Gather) -> bool:
    """Zero Adam's state if it is damaged on any rank, and return whether it was. All must call.

    Moments that came damaged from a checkpoint are in the first snapshot too.
    """
    optimizers = [each for each in view.optimizers if isinstance(each, torch.optim.Adam)]
    if not any(gather(any(map(unmatched_moments, optimizers)))):
        return False
    with measure.hidden():
        for state in (state for each in optimizers for state in each.state.values()):
            for key in state.keys() & _ADAM_STATE:
                state[key].zero_()
    return True
