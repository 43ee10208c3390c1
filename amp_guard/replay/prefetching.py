"""Finds the recorded calls that have prepared a batch for a later step."""

from torch import Tensor

from amp_guard.replay.calls import RecordedCall, Slot, ancestors
from amp_guard.trace.nested import tensors_in

# For how many later loads the calls that prepared a batch wait for it to be used.
_MOST_LOADS_AHEAD = 8


def unused_preparation(
    calls: list[RecordedCall], loads: int, alive: dict[Slot, Tensor]
) -> set[RecordedCall]:
    """Return the calls after recent loads that no model has needed, and that can run again."""
    oldest = max(loads - _MOST_LOADS_AHEAD, 1)
    found = {
        call
        for call in calls
        if call.load >= oldest
        and not (call.writes_state or call.gradient_of is not None)
        and not any(tensor.requires_grad for tensor, _ in call.inputs)
    }
    found -= ancestors(calls, {c for c in calls if c.from_model or c.is_backward})
    while found:
        overwritten = {each for c in calls if c not in found for each in c.writes}
        broken = {
            call
            for call in found
            if not overwritten.isdisjoint([call, *call.parents, *call.storages])
            or any(type(each) is RecordedCall and each not in found for each in call.writes)
            or any(
                slot.call not in found and (slot not in alive or alive[slot].requires_grad)
                for slot in tensors_in(call.arguments, Slot)
            )
        }
        if not broken:
            break
        found -= broken
    ends = {slot.call for slot in alive}.union(call for call in found if call.written)
    return ancestors([call for call in calls if call in found], ends & found)
