"""Finds a change that the loop makes to a 16-bit weight, and that mostly rounds away."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from amp_guard import measure
from amp_guard.alerts import sampling
from amp_guard.alerts.kinds import AlertKind
from amp_guard.alerts.sampling import NARROW, Sample
from amp_guard.core.view import StepView
from amp_guard.diagnose.diagnosis import Diagnosis, StepPhase
from amp_guard.hooks import call_sites, compat
from amp_guard.replay.calls import Slot, ancestors
from amp_guard.trace.nested import map_tensors, tensors_in
from amp_guard.vocabulary.names import dtype_name
from amp_guard_kernels.transfer import widest_float

_ELEMENTS, _MOST_WEIGHTS, _LOST = 256, 16, 0.5
_LARGEST_COPY = 2**25
"""Elements of all operands, for an op that cannot be redone on a sample, such as `addmm_`."""
_NOT_ARITHMETIC = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}
_OVERWRITES = "copy_", "fill_", "zero_"
"""These would be found to lose nothing, and are too common to be worth the copies."""


class LostWrites:
    """Judges the first write to each of a few weights, as when an adapter is merged.

    Updates by hand and moving averages have alerts of their own, which follow them over steps.
    """

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def before_write(self, view: StepView, weight: Tensor) -> None:
        is_new = id(weight) not in self._seen and len(self._seen) < _MOST_WEIGHTS
        if weight.dtype not in NARROW or not is_new or view.recording.writing is None:
            return
        name, args, kwargs = view.recording.writing
        tensors = tensors_in((args, kwargs))
        can_redo = _can_redo(name, tensors) and args and args[0].shape == weight.shape
        if can_redo or view.recording.has_training:  # Initialising or loading it does not count.
            self._seen.add(id(weight))
        if not can_redo or _is_update_or_average(view, weight, tensors[1:]):
            return
        with measure.hidden():
            sample = _redone(name, args, kwargs)
        site, label, dtype = call_sites.here(), view.names().tensor(weight), weight.dtype

        def judge() -> None:
            old, exact, rounded, again = sample.values()
            # A write that only sets values, as `clamp_` does, has no change to lose.
            if not np.array_equal(exact, again):
                with np.errstate(all="ignore"):
                    due = exact - old
                    share = 1 - float((rounded - old) @ due / (due @ due))
                if share > _LOST:
                    view.alert(_diagnosis(label, dtype, share), site)

        sampling.when_read([sample], view, judge)


def _tags(name: str) -> set[torch.Tag]:
    op = getattr(torch.ops.aten, name)
    return {tag for overload in op.overloads() for tag in getattr(op, overload).tags}


def _can_redo(name: str, tensors: list[Tensor]) -> bool:
    """Return whether it is in-place arithmetic on dense tensors, with room for their copies."""
    is_method = name.endswith("_") and hasattr(Tensor, name) and hasattr(torch.ops.aten, name)
    is_dense = all(type(t) in compat.PLAIN_TYPES and t.layout is torch.strided for t in tensors)
    if not (is_method and is_dense) or name in _OVERWRITES or _tags(name) & _NOT_ARITHMETIC:
        return False
    return torch.Tag.pointwise in _tags(name) or sum(map(Tensor.numel, tensors)) <= _LARGEST_COPY


def _redone(name: str, args: Any, kwargs: Any) -> Sample:
    """Do the op on wide copies of its operands, or of samples of them where it is elementwise.

    The result has the old values, the exact new ones, those rounded, and those after a second run.
    """
    target, is_pointwise = args[0], torch.Tag.pointwise in _tags(name)

    def widened(tensor: Tensor) -> Tensor:
        if is_pointwise and tensor.dim():
            tensor = sampling.elements(tensor.expand(target.shape), _ELEMENTS)
        is_float = tensor.is_floating_point()
        return tensor.to(widest_float(target.device), copy=True) if is_float else tensor

    (copy, *operands), kwargs = map_tensors(widened, (args, kwargs))
    old = sampling.elements(copy, _ELEMENTS).clone()
    exact = sampling.elements(getattr(copy, name)(*operands, **kwargs), _ELEMENTS).clone()
    again = getattr(copy, name)(*operands, **kwargs)
    return Sample([old, exact, exact.to(target.dtype), again], _ELEMENTS)


def _is_update_or_average(view: StepView, weight: Tensor, operands: list[Tensor]) -> bool:
    recording = view.recording
    slots = (recording.reference(each) for each in operands)
    calls = ancestors(recording.calls, {slot.call for slot in slots if isinstance(slot, Slot)})
    sources = [*operands, *(tensor for call in calls for tensor, _ in call.inputs)]
    # What the loop has written in this step may be a momentum, or the remainder of a Kahan sum.
    if any(call.gradient_of is not None for call in calls) or any(
        id(each) in recording.gradients or (each is not weight and recording.was_written(each))
        for each in sources
    ):
        return True
    if any(each is weight for model in view.trained_models for each in model.parameters()):
        return bool(view.backwards and not view.optimizers)
    # An average is first scaled, or is made from the weight that it follows, which has its shape.
    return not calls or any(each.shape == weight.shape for each in sources[len(operands) :])


def _diagnosis(name: str, dtype: torch.dtype, share: float) -> Diagnosis:
    return Diagnosis(
        AlertKind.LOST_UPDATES,
        StepPhase.STATE,
        title=f"a write to {name} rounds away in {dtype_name(dtype)}",
        module=name.rpartition(".")[0] or None,
        harmed_names=[name],
        explanation=[
            f"{min(share, 1):.0%} of the change is lost: most values are under half the spacing "
            f"of {dtype_name(dtype)} at the weight's size"
        ],
        advice=["keep this weight in float32, or a float32 sum of what is added beside it"],
    )
